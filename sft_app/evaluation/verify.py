"""Replays a run's real micro-batches through the training path and through the stock model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sft_app.model.checks.compare import judge, make_reference
from sft_app.model.checks.execution import SHARING
from sft_app.model.checks.probe import CRASH, preserving_state
from sft_app.model.checks.replay import Sample
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import lay_out
from sft_app.packing.planning import layout_options
from sft_app.training.runtime import CheckOutcome, Runtime
from sft_app.training.startup import decide, enforce_demands


@dataclass(frozen=True)
class Verification:
    settings: dict[str, Any]
    verdicts: list[Verdict]
    notes: list[str]
    warnings: list[str]

    @property
    def failure(self) -> Check | None:
        return next((verdict.failure for verdict in self.verdicts if verdict.failure), None)

    def as_dict(self) -> dict[str, Any]:
        return {
            "passed": self.failure is None,
            "failure": self.failure.complaint if self.failure else None,
            **self.settings,
            "notes": self.notes + self.warnings,
            "verdicts": [verdict.as_dict() for verdict in self.verdicts],
        }


def verify(runtime: Runtime) -> Verification:
    """Every rank replays the same micro-batches, since a sharded model needs them all in each pass."""
    config, model = runtime.config, runtime.model
    execution, outcome = decide(runtime)
    if execution.unexpected:
        # `train` would go on without what failed. This command is the gate, so it looks into the failure instead.
        if model.mode != "packed":
            model.path = model.paths("packed")[-1]
        outcome = CheckOutcome("packed", execution.can_share or SHARING in execution.dropped, [], outcome.warnings)
    else:
        enforce_demands(config, execution)
    crashed = any(verdict.checks[0].name == CRASH for verdict in execution.unexpected)
    verdicts = []
    with preserving_state(model):
        for title, arrays, samples in islice(_real_packs(runtime, outcome), 0 if crashed else config.verify.packs):
            verdicts.append(judge(model, [arrays], make_reference(model, samples), title))
    settings = {
        "model": config.model.name,
        "mode": outcome.mode,
        "attention": model.attention,
        "precision": runtime.precision,
        "share_prefixes": outcome.share_prefixes,
        "gradient_checkpointing": config.model.gradient_checkpointing,
        "lean_layers": model.path.lean,
        "lora": config.lora.enabled,
        "ranks": runtime.world_size,
        "sharded": runtime.sharded,
    }
    verdicts += execution.unexpected or execution.verdicts
    return Verification(settings, verdicts, outcome.notes, outcome.warnings)


def _real_packs(runtime: Runtime, outcome: CheckOutcome) -> Iterator[tuple[str, PackArrays, list[Sample]]]:
    corpus = runtime.data.train
    options = layout_options(
        runtime.config, world_size=runtime.world_size, mode=outcome.mode, share_prefixes=outcome.share_prefixes
    )
    for number in range(1, runtime.plan.total_steps + 1):
        step = runtime.plan.step(number)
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
            arrays = assemble(micro_batch, step, corpus, runtime.data.tokenizer.pad_token_id or 0)
            if len(arrays.target_ids):
                yield f"step {number}, micro-batch {count}", arrays, samples
