"""Held-out loss and greedy generations, overall and per domain, for one model or for two side by side."""

import gc
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from sft_app.config import Config
from sft_app.console import ProgressCallback
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData
from sft_app.evaluation.answers import Answer, Question, SavedModel, ask, draw, questions_in, text_of
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.execution import choose_execution
from sft_app.model.memory import keep_freed_memory
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.traits import hidden_size
from sft_app.model.weights.configs import check_before_loading, load_model_config
from sft_app.notices import Notice, texts, warning
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import lay_out
from sft_app.packing.planning import layout_options, validation_steps
from sft_app.storage import finite

# Prefixes are shared within a step, and with no optimizer a step may be large.
_TOKENS_PER_STEP = 2**18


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


@dataclass(frozen=True)
class ModelResult:
    name: str
    overall: Scores
    domains: dict[str, Scores]


@dataclass(frozen=True)
class AnsweredQuestion:
    id: str
    domain: str
    reference: str
    answers: dict[str, Answer]  # by model


@dataclass(frozen=True)
class Evaluation:
    data: str
    seed: int
    precision: str
    max_new_tokens: int
    models: dict[str, ModelResult]
    notices: list[Notice]
    generations: list[AnsweredQuestion]

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        del content["notices"]
        return content | {"notes": texts(self.notices, warnings=False), "warnings": texts(self.notices, warnings=True)}


@dataclass
class _Totals:
    samples: int
    targets: int = 0
    loss: float = 0.0
    correct: int = 0


def evaluate(
    config: Config,
    data: PreparedData,
    corpus: Corpus,
    models: Mapping[str, SavedModel],
    title: str,
    progress: ProgressCallback,
) -> Evaluation:
    options, device = config.evaluate, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = resolve_precision(config.trainer.precision, device.type)
    corpus = corpus.where(np.isin(np.arange(len(corpus)), draw(corpus, options.max_samples, config.seed)))
    questions = questions_in(corpus, range(len(corpus)), data.stop_ids) if options.max_new_tokens else []
    base = next(iter(models.values())).options
    config = _for_scoring(replace(config, model=base))
    longest = min(int(corpus.lengths.max()), config.data.max_length)
    notices = data.notices + check_before_loading(
        config.model, load_model_config(base), longest=longest, device_type=device.type, precision=precision
    )
    if lost := sum(loss.dropped_samples + loss.truncated_samples for loss in data.losses.values()):
        text = f"{lost:,} samples of the data are over data.max_length, and were left out or cut."
        notices.append(warning("over_max_length", text))
    if too_long := sum(len(question.reference) >= options.max_new_tokens for question in questions):
        text = (
            f"{too_long:,} of the {len(questions):,} answers in the data cannot be matched within "
            f"evaluate.max_new_tokens={options.max_new_tokens}."
        )
        notices.append(warning("long_answers", text))
    if device.type == "cpu":
        keep_freed_memory()

    def judge(label: str, saved: SavedModel) -> tuple[ModelResult, list[Answer]]:
        gc.collect()  # lean layers tie a model into cycles, so the one before may still be on the device
        model = saved.load(data, compute_dtype(precision), device)
        # Generation comes first, since PackedLM replaces the model's attention.
        answers = ask(
            model,
            questions,
            data,
            max_new_tokens=options.max_new_tokens,
            batch_size=options.batch_size,
            progress=lambda done: progress(f"Generating ({label})", done, len(questions)),
        )
        packed = PackedLM(model, config.model, precision=precision, device_type=device.type).eval()
        totals = _losses(config, packed, corpus, data, lambda done: progress(f"Loss ({label})", done, len(corpus)))
        return _result(str(saved.adapter or saved.options.name), totals, questions, answers), answers

    judged = {label: judge(label, saved) for label, saved in models.items()}
    generations = [
        AnsweredQuestion(
            question.id,
            question.domain,
            text_of(data.tokenizer, question.reference),
            {label: answers[index] for label, (_, answers) in judged.items()},
        )
        for index, question in enumerate(questions)
    ]
    results = {label: result for label, (result, _) in judged.items()}
    return Evaluation(title, config.seed, precision, options.max_new_tokens, results, notices, generations)


def _for_scoring(config: Config) -> Config:
    """How a run was laid out and sped up does not change a loss, and may not suit this machine."""
    strategy, length = config.packing.strategy, config.data.max_length
    return replace(
        config,
        model=replace(config.model, attention="auto", gradient_checkpointing=False, compile=False),
        packing=replace(config.packing, strategy="bfd" if strategy in ("pad", "bucket") else strategy),
        trainer=replace(config.trainer, context_parallel=1),
        batch=replace(
            config.batch,
            tokens_per_step=max(_TOKENS_PER_STEP, length),
            tokens_per_micro_batch=max(config.tokens_per_micro_batch, length),
        ),
    )


@torch.no_grad()
def _losses(
    config: Config, model: PackedLM, corpus: Corpus, data: PreparedData, progress: Callable[[int], None]
) -> dict[str, _Totals]:
    execution = choose_execution(
        model,
        np.concatenate([corpus.tokens(index) for index in range(min(8, len(corpus)))]),
        longest=min(int(corpus.lengths.max()), config.data.max_length),
        pack_length=config.tokens_per_micro_batch,
        share=config.packing.share_prefixes not in (False, "false"),
    )
    options = layout_options(
        config.planning,
        hidden_size=hidden_size(model.model.config),
        world_size=1,
        mode=execution.mode,
        share_prefixes=execution.can_share,
    )
    model.eval()
    totals, done = {}, 0
    for domain in np.unique(corpus.domain_ids):
        part = corpus.where(corpus.domain_ids == domain)
        total = totals[corpus.domains[domain]] = _Totals(len(part))
        for step in validation_steps(config.planning, part):
            for micro_batch in lay_out(step, part, options).micro_batches:
                arrays = assemble(micro_batch, step, part, data.tokenizer.pad_token_id)
                result: Any = model(PackedBatch.from_arrays(arrays).to(model.model.device), accuracy=True)
                total.targets += len(arrays.target_ids)
                total.loss += float(result.sample_losses.sum())
                total.correct += int(result.correct)
                done += int((step.starts[micro_batch.pieces] == 0).sum())
                progress(done)
    return totals


def _result(name: str, totals: dict[str, _Totals], questions: list[Question], answers: list[Answer]) -> ModelResult:
    by_domain: dict[str, list[Answer]] = {domain: [] for domain in totals}
    for question, answer in zip(questions, answers, strict=True):
        by_domain[question.domain].append(answer)
    domains = {domain: _scores([total], by_domain[domain]) for domain, total in totals.items()}
    return ModelResult(name, _scores(list(totals.values()), answers), domains)


def _scores(totals: list[_Totals], answers: list[Answer]) -> Scores:
    def share(flags: Iterable[bool]) -> float | None:
        return sum(flags) / len(answers) if answers else None

    targets = sum(total.targets for total in totals)
    loss = sum(total.loss for total in totals) / targets
    return Scores(
        samples=sum(total.samples for total in totals),
        supervised_tokens=targets,
        loss=finite(loss),
        perplexity=math.exp(loss) if loss < math.log(np.finfo(float).max) else None,
        token_accuracy=sum(total.correct for total in totals) / targets,
        generations=len(answers),
        exact_match=share(answer.exact for answer in answers),
        stop_rate=share(answer.stopped for answer in answers),
    )
