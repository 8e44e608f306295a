"""Names the samples of a loss spike or a skipped step, and ends a run that keeps skipping."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sft_app.checkpoint.run_folder import SPIKES_FILE
from sft_app.data.corpus import Corpus
from sft_app.errors import RunError
from sft_app.notices import warning
from sft_app.storage import append_line, finite
from sft_app.training.callbacks.base import StepCallback
from sft_app.training.callbacks.spikes import find_spike
from sft_app.training.results import StepResult

if TYPE_CHECKING:
    from sft_app.training.module import SftModule

MAX_SKIPPED_IN_A_ROW = 3
_SAMPLES_IN_LINE, _SAMPLES_IN_FILE = 3, 20


class SpikeWatch(StepCallback):
    """With a `run_dir`, the samples are also listed in its spikes.jsonl."""

    def __init__(self, run_dir: Path | None = None) -> None:
        self._run_dir = run_dir

    def after_update(self, module: "SftModule", result: StepResult) -> None:
        if module.ranks.rank > 0:
            return
        corpus, number = module.spec.data.train, result.step.number
        if not result.is_finite:
            broken = np.flatnonzero(~np.isfinite(result.losses)).tolist()
            culprits = broken or np.argsort(-result.losses / np.maximum(result.targets, 1)).tolist()
            if broken:
                headline = f"Skipped step {number}: its loss is not finite, in"
            elif _is_overflow(module, result):
                headline = f"Skipped step {number} and lowered the loss scale: its gradient overflows fp16. It held"
            else:
                headline = f"Skipped step {number}: its gradient is not finite. It held"
        elif result.targets.any():
            domains = [corpus.domains[index] for index in corpus.domain_ids[result.step.samples]]
            culprits = find_spike(module.state, result.losses, result.targets, domains)
            if not culprits:
                return
            headline = f"Loss spike at step {number} (loss {result.loss:.3f}), from"
        else:
            return
        samples = [_describe(corpus, result, index) for index in culprits[:_SAMPLES_IN_FILE]]
        kind = "spike" if result.is_finite else "non_finite"
        record = {"step": number, "kind": kind, "loss": finite(result.loss), "samples": samples}
        if self._run_dir:
            append_line(self._run_dir / SPIKES_FILE, record)
        named = ", ".join(_in_words(sample) for sample in samples[:_SAMPLES_IN_LINE])
        others = len(culprits) - _SAMPLES_IN_LINE
        rest = f" and {others} more, which `trace` lists" if others > 0 else ""
        module.notify(warning(kind, f"{headline} {named}{rest}."))


class DivergenceStop(StepCallback):
    def after_update(self, module: "SftModule", result: StepResult) -> None:
        state = module.state
        if result.is_finite:
            state.skipped_in_a_row = 0
        elif not _is_overflow(module, result):
            state.skipped_in_a_row += 1

    def after_step(self, module: "SftModule", result: StepResult) -> None:
        state = module.state
        if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{state.skipped_in_a_row} steps in a row, up to step {state.step}, had a loss or gradient that is "
                f"not finite. None was applied, and the checkpoints are as they were. {SPIKES_FILE} names the "
                "samples. Run the same command with data.exclude=[ids], a lower optimizer.lr, or "
                "trainer.precision=32-true."
            ).on_all_ranks()


def _is_overflow(module: "SftModule", result: StepResult) -> bool:
    """In fp16, overflowing is how the loss scale finds its level."""
    return module.scaler.is_enabled() and bool(np.isfinite(result.losses).all()) and module.scaler.get_scale() >= 1


def _describe(corpus: Corpus, result: StepResult, index: int) -> dict[str, Any]:
    origin = corpus.origin(int(result.step.samples[index]))
    loss = finite(float(result.losses[index] / max(result.targets[index], 1)))
    return {"id": origin.id, "file": origin.file, "line": origin.line, "domain": origin.domain, "loss": loss}


def _in_words(sample: dict[str, Any]) -> str:
    loss = "" if sample["loss"] is None else f", loss {sample['loss']:.2f}"
    return f"{sample['id']} ({sample['file']} line {sample['line']}{loss})"
