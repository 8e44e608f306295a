"""Names the samples of a loss spike or a skipped step, and ends a run that keeps skipping."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from sft_app.checkpoint.run_folder import SPIKES_FILE
from sft_app.checkpoint.state import TrainingState
from sft_app.data.corpus import Corpus
from sft_app.errors import RunError
from sft_app.notices import Notice, warning
from sft_app.run.results import StepResult
from sft_app.run.spikes import find_spike
from sft_app.storage import append_line, finite

MAX_SKIPPED_IN_A_ROW = 3
_SAMPLES_IN_LINE, _SAMPLES_IN_FILE = 3, 20


def spike_notices(
    corpus: Corpus, state: TrainingState, result: StepResult, run_dir: Path | None, *, is_overflow: bool
) -> list[Notice]:
    """With a `run_dir`, the samples are also listed in its spikes.jsonl."""
    number = result.step.number
    if not result.is_finite:
        broken = np.flatnonzero(~np.isfinite(result.losses)).tolist()
        culprits = broken or np.argsort(-result.losses / np.maximum(result.targets, 1)).tolist()
        if broken:
            headline = f"Skipped step {number}: its loss is not finite, in"
        elif is_overflow:
            headline = f"Skipped step {number} and lowered the loss scale: its gradient overflows fp16. It held"
        else:
            headline = f"Skipped step {number}: its gradient is not finite. It held"
    else:
        domains = [corpus.domains[index] for index in corpus.domain_ids[result.step.samples]]
        culprits = find_spike(state, result.losses, result.targets, domains) if result.targets.any() else []
        if not culprits:
            return []
        headline = f"Loss spike at step {number} (loss {result.loss:.3f}), from"
    samples = [_describe(corpus, result, index) for index in culprits[:_SAMPLES_IN_FILE]]
    kind = "spike" if result.is_finite else "non_finite"
    if run_dir:
        append_line(
            run_dir / SPIKES_FILE, {"step": number, "kind": kind, "loss": finite(result.loss), "samples": samples}
        )
    named = ", ".join(_in_words(sample) for sample in samples[:_SAMPLES_IN_LINE])
    others = len(culprits) - _SAMPLES_IN_LINE
    rest = f" and {others} more, which `trace` lists" if others > 0 else ""
    return [warning(kind, f"{headline} {named}{rest}.")]


def raise_if_too_many_skips(state: TrainingState) -> None:
    if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        raise RunError(
            f"{state.skipped_in_a_row} steps in a row, up to step {state.step}, had a loss or gradient that is "
            f"not finite. None was applied, and the checkpoints are as they were. {SPIKES_FILE} names the "
            "samples. Run the same command with data.exclude=[ids], a lower optimizer.lr, or "
            "trainer.precision=32-true."
        ).as_collective()


def require_finite_stop(state: TrainingState, result: StepResult) -> None:
    if state.stopped_early and (state.skipped_in_a_row or not math.isfinite(result.metrics.get("val/loss", 0))):
        raise RunError(
            f"A callback stopped the run at step {state.step}, whose loss or gradient is not finite. Nothing was "
            "exported, and the checkpoints are as they were. Run the same command with a lower optimizer.lr."
        ).as_collective()


def _describe(corpus: Corpus, result: StepResult, index: int) -> dict[str, Any]:
    origin = corpus.origin(int(result.step.samples[index]))
    loss = finite(float(result.losses[index] / max(result.targets[index], 1)))
    return {"id": origin.id, "file": origin.file, "line": origin.line, "domain": origin.domain, "loss": loss}


def _in_words(sample: dict[str, Any]) -> str:
    loss = "" if sample["loss"] is None else f", loss {sample['loss']:.2f}"
    return f"{sample['id']} ({sample['file']} line {sample['line']}{loss})"
