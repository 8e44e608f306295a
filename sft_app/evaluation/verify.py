"""Replays a run's real micro-batches through the training path and through the reference model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sft_app.model.checks.compare import judge, make_reference
from sft_app.model.checks.path_choice import SHARING, PathChoice
from sft_app.model.checks.probe import CRASH, preserving_state
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.model.packed_lm import PackedLM
from sft_app.notices import Notice
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import lay_out
from sft_app.packing.step import Sample
from sft_app.run.spec import RunSpec
from sft_app.run.startup import choose_forward_path, enforce_demands, real_tokens
from sft_app.run.tuning import tune


@dataclass(frozen=True)
class Verification:
    settings: dict[str, Any]
    verdicts: list[Verdict]
    notices: list[Notice]

    @property
    def failure(self) -> Check | None:
        return next((verdict.failure for verdict in self.verdicts if verdict.failure), None)

    def as_dict(self) -> dict[str, Any]:
        return {
            "passed": self.failure is None,
            "failure": self.failure.complaint if self.failure else None,
            **self.settings,
            "notes": [notice.text for notice in self.notices],
            "verdicts": [verdict.as_dict() for verdict in self.verdicts],
        }


def verify(spec: RunSpec, model: PackedLM) -> Verification:
    """Every rank replays the same micro-batches, since each pass of a sharded model needs all ranks."""
    config = spec.config
    choice = choose_forward_path(spec, model)
    if choice.unexpected:
        # `train` would go on without what failed. `verify` keeps it on, to report the failure.
        if model.mode != "packed":
            model.switch.use(model.switch.paths("packed")[-1])
        choice.mode, choice.can_share = "packed", choice.can_share or SHARING in choice.dropped
    else:
        enforce_demands(config, choice)
        if spec.job.limit_gib or spec.settings.compile or spec.settings.offload_activations:
            spec = tune(spec, model, choice, real_tokens(spec), compare=True)
    crashed = any(verdict.checks[0].name.startswith(CRASH) for verdict in choice.unexpected)
    verdicts = []
    with preserving_state(model):
        for title, arrays, samples in islice(_real_packs(spec, choice), 0 if crashed else config.verify.packs):
            verdicts.append(judge(model, [arrays], make_reference(model, samples, arrays.sample_weights), title))
    settings = {
        "model": config.model.name,
        "mode": choice.mode,
        "attention": model.attention,
        "precision": spec.precision,
        "share_prefixes": choice.can_share,
        "gradient_checkpointing": model.switch.recomputed_layers > 0,
        "compiled": model.path.compiled,
        "lean_layers": model.path.lean,
        "lora": config.lora.enabled,
        "ranks": spec.ranks.world_size,
        "sharded": spec.parallelism.is_sharded,
    }
    verdicts += choice.unexpected or choice.verdicts
    return Verification(settings, verdicts, choice.notices)


def _real_packs(spec: RunSpec, choice: PathChoice) -> Iterator[tuple[str, PackArrays, list[Sample]]]:
    corpus = spec.data.train
    # Each micro-batch has to stand alone. The comparison itself then holds its first prefix.
    options = spec.layout_options(choice.mode, share_prefixes=choice.can_share, can_hold=False)
    for number in range(1, spec.plan.total_steps + 1):
        step = spec.plan.step(number)
        micro_batches = [batch for rank in lay_out(step, corpus, options).ranks for batch in rank if len(batch.pieces)]
        # The micro-batches with the most samples have the most boundaries to get wrong.
        for count, micro_batch in enumerate(sorted(micro_batches, key=lambda batch: -len(batch.pieces)), 1):
            samples = []
            for piece in micro_batch.pieces:
                index, start = int(step.samples[piece]), int(step.starts[piece])
                span = slice(start, start + int(step.lengths[piece]))
                tokens, mask = corpus.tokens(index)[span], corpus.loss_mask(index)[span]
                samples.append(Sample(corpus.sample_id(index), tokens, mask, tuple(corpus.images(index))))
            arrays = assemble(micro_batch, step, corpus)
            if len(arrays.target_ids):
                yield f"step {number}, micro-batch {count}", arrays, samples
