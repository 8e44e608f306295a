"""samples.jsonl: which samples each step held, where each ran, and its loss."""

import math
from typing import Any

from sft_app.checkpoint.run_folder import SAMPLES_FILE
from sft_app.data.corpus import Corpus
from sft_app.packing.layout import StepLayout
from sft_app.packing.plan import Step
from sft_app.run.results import StepResult
from sft_app.run.spec import RunSpec
from sft_app.storage import append_line, finite


def log_samples(spec: RunSpec, result: StepResult) -> None:
    means = [loss / count if count else math.nan for loss, count in zip(result.losses, result.targets, strict=True)]
    record = sample_columns(result.step, result.layout, spec.data.train) | {
        "supervised_tokens": result.targets.tolist(),
        "loss": [finite(float(f"{mean:.7g}")) for mean in means],
    }
    append_line(spec.config.run_folder / SAMPLES_FILE, {"step": result.step.number, "samples": record})


def sample_columns(step: Step, layout: StepLayout, corpus: Corpus) -> dict[str, list[Any]]:
    """Which samples a step holds and where each runs, one list per column."""
    places = {
        int(piece): (rank, index)
        for rank, micro_batches in enumerate(layout.ranks)
        for index, micro_batch in enumerate(micro_batches)
        for piece in micro_batch.pieces
    }
    return {
        "id": [corpus.sample_id(int(sample)) for sample in step.samples],
        "start": step.starts.tolist(),
        "tokens": step.lengths.tolist(),
        "pack": step.packs.tolist(),
        "rank": [places[piece][0] for piece in range(len(places))],
        "micro_batch": [places[piece][1] for piece in range(len(places))],
    }
