"""Replays a run's real micro-batches through the training path and through the reference model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sft_app.model.checks.compare import judge, make_reference
from sft_app.model.checks.execution import SHARING, Execution
from sft_app.model.checks.probe import CRASH, preserving_state
from sft_app.model.checks.replay import Sample
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.model.packed_lm import PackedLM
from sft_app.notices import Notice
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import lay_out
from sft_app.training.spec import RunSpec
from sft_app.training.startup import decide, enforce_demands, real_tokens
from sft_app.training.tuning import tune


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
    """Every rank replays the same micro-batches, since a sharded model needs them all in each pass."""
    config = spec.config
    execution = decide(spec, model)
    if execution.unexpected:
        # `train` would go on without what failed. This command is the gate, so it looks into the failure instead.
        if model.mode != "packed":
            model.path = model.paths("packed")[-1]
        execution.mode, execution.can_share = "packed", execution.can_share or SHARING in execution.dropped
    else:
        enforce_demands(config, execution)
        if spec.job.limit_gib or spec.settings.compile:
            spec = tune(spec, model, execution, real_tokens(spec), compare=True)
    crashed = any(verdict.checks[0].name == CRASH for verdict in execution.unexpected)
    verdicts = []
    with preserving_state(model):
        for title, arrays, samples in islice(_real_packs(spec, execution), 0 if crashed else config.verify.packs):
            verdicts.append(judge(model, [arrays], make_reference(model, samples, arrays.sample_weights), title))
    settings = {
        "model": config.model.name,
        "mode": execution.mode,
        "attention": model.attention,
        "precision": spec.precision,
        "share_prefixes": execution.can_share,
        "gradient_checkpointing": model.recomputed_layers > 0,
        "compiled": model.path.compiled,
        "lean_layers": model.path.lean,
        "lora": config.lora.enabled,
        "ranks": spec.ranks.world_size,
        "sharded": spec.is_sharded,
    }
    verdicts += execution.unexpected or execution.verdicts
    return Verification(settings, verdicts, execution.notices)


def _real_packs(spec: RunSpec, execution: Execution) -> Iterator[tuple[str, PackArrays, list[Sample]]]:
    corpus = spec.data.train
    options = spec.layout_options(execution.mode, share_prefixes=execution.can_share)
    for number in range(1, spec.plan.total_steps + 1):
        step = spec.plan.step(number)
        micro_batches = [batch for rank in lay_out(step, corpus, options).ranks for batch in rank if len(batch.pieces)]
        # Those with the most samples have the most boundaries to get wrong.
        for count, micro_batch in enumerate(sorted(micro_batches, key=lambda batch: -len(batch.pieces)), 1):
            samples = []
            for piece in micro_batch.pieces:
                index, start = int(step.samples[piece]), int(step.starts[piece])
                span = slice(start, start + int(step.lengths[piece]))
                samples.append(
                    Sample(corpus.sample_id(index), corpus.tokens(index)[span], corpus.loss_mask(index)[span])
                )
            arrays = assemble(micro_batch, step, corpus)
            if len(arrays.target_ids):
                yield f"step {number}, micro-batch {count}", arrays, samples
