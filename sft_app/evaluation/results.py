"""What `evaluate` found, as evaluation.json holds it."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sft_app.evaluation.answers import Answer
from sft_app.evaluation.statistics import Estimate, mean_of, ratio_of
from sft_app.notices import Notice, texts
from sft_app.storage import finite


@dataclass(frozen=True)
class Scores:
    samples: int
    supervised_tokens: int
    loss: float | None  # None if it is not finite
    perplexity: float | None
    token_accuracy: float
    generations: int
    exact_match: float | None  # None without generations
    stop_rate: float | None
    metrics: dict[str, Estimate]  # the loss and every metric, with their intervals


@dataclass(frozen=True)
class ModelResult:
    name: str
    overall: Scores
    domains: dict[str, Scores]
    by_row: dict[str, dict[str, float | None]]  # by metric and row id, for paired tests. `loss` is a row's sum


@dataclass(frozen=True)
class AnsweredQuestion:
    id: str
    domain: str
    reference: str
    answers: dict[str, Answer]  # each model's first answer
    prompt: str


@dataclass(frozen=True)
class Evaluation:
    data: str
    seed: int
    precision: str
    max_new_tokens: int
    sampling: dict[str, float]
    fingerprint: str  # of the rows, as tokens
    models: dict[str, ModelResult]
    notices: list[Notice]
    generations: list[AnsweredQuestion]

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        del content["notices"]
        return content | {"notes": texts(self.notices, warnings=False), "warnings": texts(self.notices, warnings=True)}


@dataclass
class RowResults:
    """One model's results on some of the rows, by id."""

    losses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    targets: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)  # by domain
    answers: dict[str, list[Answer]] = field(default_factory=dict)
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by metric, then by id

    @classmethod
    def merged(cls, parts: Sequence["RowResults"]) -> "RowResults":
        whole = cls()
        for part in parts:
            for name, loss in part.losses.items():
                whole.losses[name] += loss
            whole.targets.update(part.targets)
            whole.correct.update(part.correct)
            whole.answers |= part.answers
            for metric, values in part.scores.items():
                whole.scores.setdefault(metric, {}).update(values)
        return whole

    def summary(self, name: str, domains: Mapping[str, str]) -> ModelResult:
        """The scores overall and for each domain. `domains` maps each sample's id to its domain."""
        members: dict[str, list[str]] = defaultdict(list)
        for sample, domain in domains.items():
            members[domain].append(sample)
        by_domain = {domain: self._scores(ids, self.correct[domain]) for domain, ids in members.items()}
        by_row: dict[str, Any] = {"loss": {sample: finite(loss) for sample, loss in self.losses.items()}, **self.scores}
        return ModelResult(name, self._scores(list(domains), self.correct.total()), by_domain, by_row)

    def _scores(self, samples: list[str], correct: int) -> Scores:
        chosen, targets = set(samples), [self.targets[sample] for sample in samples]
        loss = ratio_of([self.losses[sample] for sample in samples], targets)
        figures = {"loss": loss} if math.isfinite(loss.value) else {}
        for name, values in self.scores.items():
            if scores := [value for key, value in sorted(values.items()) if key.partition("#")[0] in chosen]:
                figures[name] = mean_of(scores)
        exact, stopped = (figures.get(name) for name in ("exact_match", "stop_rate"))
        return Scores(
            samples=len(samples),
            supervised_tokens=sum(targets),
            loss=finite(loss.value),
            perplexity=math.exp(loss.value) if loss.value < math.log(sys.float_info.max) else None,
            token_accuracy=correct / sum(targets),
            generations=exact.count if exact else 0,
            exact_match=exact.value if exact else None,
            stop_rate=stopped.value if stopped else None,
            metrics=figures,
        )
