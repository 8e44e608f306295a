"""Scores every sample of a run, and has the model answer the prompts of the worst."""

import gc
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sft_app.audit.conflicts import Conflict, find_conflicts
from sft_app.audit.halfway import load_halfway
from sft_app.audit.signals import BareAnswers, Floats, joined_score, mean_by_sample, training_excess
from sft_app.checkpoint.run_folder import SAMPLES_FILE
from sft_app.config import Config
from sft_app.console import ProgressCallback
from sft_app.data.corpus import Corpus
from sft_app.data.overflow import apply_max_length
from sft_app.data.prepare import PreparedData
from sft_app.distributed.ranks import Ranks
from sft_app.evaluation.answers import Answer, Question, answer_spans, ask
from sft_app.evaluation.losses import checked_layout, for_scoring, scored_packs
from sft_app.model.memory import keep_freed_memory
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.weights.configs import load_model_config
from sft_app.model.weights.saved_model import SavedModel
from sft_app.packing.planning import validation_steps
from sft_app.run.spec import vocabulary_of

T = TypeVar("T")

ANSWERED_ROWS, NEW_TOKENS = 40, 96
_SURPRISING_TOKENS, _SURPRISING_NATS = 5, 2.0
# `audit.top=auto` takes the rows above this score, up to this share of the training rows.
_OUTLIER, _MOST_EXCLUDED = 2.0, 0.05


class SampleLosses(NamedTuple):
    by_answer: dict[int, float]  # summed, by the position of the answer's first token
    surprising: dict[int, float]  # by position: the tokens with the highest losses


@dataclass(frozen=True)
class Audit:
    data: PreparedData
    corpus: Corpus  # the training and the validation samples
    is_trained: NDArray[np.bool_]
    excluded: set[int | None]  # by the run's own `data.exclude`
    scores: Floats
    signs: dict[str, Floats]
    losses: list[SampleLosses]
    answers: dict[int, Answer]  # by sample, for the worst
    conflicts: list[Conflict]

    @property
    def ranked(self) -> list[int]:
        return [int(index) for index in np.argsort(-self.scores, kind="stable")]

    def question(self, index: int) -> Question:
        """The sample's answer with the highest loss, and all that comes before it."""
        tokens, by_answer = self.corpus.tokens(index).tolist(), self.losses[index].by_answer
        start, end = max(answer_spans(self.corpus, index), key=lambda span: by_answer[span[0]])
        images = tuple(image for image in self.corpus.images(index) if image.end <= start)
        return Question(self.corpus.sample_id(index), "", tokens[:start], tokens[start:end], images)

    def chosen(self, top: int | str) -> list[int]:
        """The training samples that `audit.top` stands for."""
        trained = [index for index in self.ranked if self.is_trained[index] and index not in self.excluded]
        if isinstance(top, int):
            return trained[:top]
        return [
            index for index in trained[: max(1, int(_MOST_EXCLUDED * len(trained)))] if self.scores[index] > _OUTLIER
        ]


def audit_run(
    config: Config, data: PreparedData, models: Mapping[str, SavedModel], ranks: Ranks, progress: ProgressCallback
) -> Audit:
    """All ranks have to call this. They split the samples, and each gets the whole result."""
    corpus = apply_max_length(data.kept, data.max_length, "truncate")  # some packing strategies keep longer ones
    corpus = corpus.where(corpus.supervised > 0)
    config = for_scoring(replace(config, packing=replace(config.packing, strategy="bfd")), data.max_length)
    precision = resolve_precision(config.trainer.precision, ranks.device.type)
    vocabulary = vocabulary_of(data, load_model_config(config.model))
    if ranks.device.type == "cpu":
        keep_freed_memory()

    def load() -> Any:
        gc.collect()  # patched layers form reference cycles, so the previous model may still be on the device
        return load_halfway(models["base"], models["tuned"], vocabulary, compute_dtype(precision), ranks.device)

    def score() -> tuple[dict[int, SampleLosses], dict[int, float]]:
        where: dict[str, Any] = {"precision": precision, "device_type": ranks.device.type}
        model = PackedLM(load(), config.model, **where, processor=data.processor).eval()
        return _losses(config, model, data, bare, ranks, progress)

    bare = BareAnswers.of(corpus, data.chat, data.max_length)
    shares = ranks.gather(ranks.share_errors(score), long_timeout=True)
    losses, alone = _in_order(share[0] for share in shares), _in_order(share[1] for share in shares)
    samples, starts, ends = bare.spans.T
    with_prompt = np.array([losses[sample].by_answer[start] for sample, start in zip(samples, starts, strict=True)])
    signs = {
        "loss": np.array([sum(one.by_answer.values()) for one in losses]) / corpus.supervised,
        "loss_over_no_prompt": mean_by_sample(samples, with_prompt - alone, ends - starts, len(corpus)),
        "training_loss_over_peers": training_excess(config.run_folder / SAMPLES_FILE, corpus),
    }
    is_trained = np.array([data.train.index_of(corpus.sample_id(n)) is not None for n in range(len(corpus))])
    excluded = {corpus.index_of(name) for name in config.data.exclude}
    scores = joined_score(list(signs.values()), corpus.domain_ids)
    audit = Audit(data, corpus, is_trained, excluded, scores, signs, losses, {}, find_conflicts(corpus))
    answer = partial(_answers, audit, load, config.evaluate.batch_size, progress)
    return replace(audit, answers=ranks.on_rank_zero(answer))


def _in_order(parts: Iterable[dict[int, T]]) -> list[T]:
    joined = dict(ChainMap(*parts))
    return [joined[index] for index in range(len(joined))]


def _losses(
    config: Config, model: PackedLM, data: PreparedData, bare: BareAnswers, ranks: Ranks, progress: ProgressCallback
) -> tuple[dict[int, SampleLosses], dict[int, float]]:
    """This rank's samples, and the summed losses of its bare answers."""
    corpus, losses, alone = bare.corpus, dict[int, SampleLosses](), dict[int, float]()
    options, total = checked_layout(config, model, corpus, data, ranks), len(corpus) + len(bare.spans)

    def advance() -> None:
        progress("Scoring the rows", min(total - 1, (len(losses) + len(alone)) * ranks.world_size), total)

    for arrays, result in scored_packs(model, validation_steps(config.planning, corpus), corpus, options, ranks):
        parts = np.split(result.token_losses.cpu().numpy(), np.flatnonzero(np.diff(arrays.target_samples)) + 1)
        for name, part in zip(arrays.sample_ids, parts, strict=False):  # a held prefix has no sample
            index = corpus.index_of(name)
            assert index is not None
            losses[index] = _sample_losses(corpus, index, part)
        advance()
    for arrays, result in scored_packs(model, bare.steps(), bare, options, ranks):
        alone.update(zip(map(int, arrays.sample_ids), result.sample_losses.tolist(), strict=True))
        advance()
    progress("Scoring the rows", total, total)
    return losses, alone


def _sample_losses(corpus: Corpus, index: int, of_targets: NDArray[np.float32]) -> SampleLosses:
    by_position = np.zeros(corpus.lengths[index])
    by_position[corpus.loss_mask(index)] = of_targets
    worst, *others = np.argsort(-by_position)[:_SURPRISING_TOKENS].tolist()
    surprising = [worst, *(position for position in others if by_position[position] > _SURPRISING_NATS)]
    return SampleLosses(
        {start: float(by_position[start:end].sum()) for start, end in answer_spans(corpus, index)},
        {position: float(by_position[position]) for position in surprising},
    )


def _answers(audit: Audit, load: Callable[[], Any], batch_size: int, progress: ProgressCallback) -> dict[int, Answer]:
    """With the model loaded again, since `PackedLM` has replaced its attention. Raw text has no prompt to answer."""
    questions = {index: audit.question(index) for index in audit.ranked[:ANSWERED_ROWS]}
    if not (questions := {index: one for index, one in questions.items() if len(one.prompt) > 1}):
        return {}
    answers = ask(
        load(),
        list(questions.values()),
        audit.data,
        max_new_tokens=min(NEW_TOKENS, 2 * max(len(one.reference) for one in questions.values())),
        batch_size=batch_size,
        progress=lambda done: progress("Answering the worst rows' prompts", done, len(questions)),
    )
    return dict(zip(questions, answers, strict=True))
