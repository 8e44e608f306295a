"""What a run's `val/drift` means, in words."""

from sft_app.checkpoint.run_folder import METRICS_FILE
from sft_app.evaluation.samples import exported_step
from sft_app.run.drift import DRIFT, HIGH_DRIFT
from sft_app.run.run import Run
from sft_app.storage import read_lines


def final_drift(run: Run) -> float | None:
    """That of the exported step, or the last one before it."""
    lines, step = read_lines(run.spec.config.run_folder / METRICS_FILE), exported_step(run)
    values = [line[DRIFT] for line in lines if DRIFT in line and 0 < line["step"] <= step]
    return values[-1] if values else None


def drift_verdict(run: Run, drift: float) -> str:
    remedy = _remedy(run)
    if drift < HIGH_DRIFT:
        return f"{drift:.2f}: on general prompts, the model is close to its base. For less, train with {remedy}."
    return (
        f"{drift:.2f}: on general prompts, the model is far from its base, and has probably lost abilities. "
        f"If it has to serve more than this task, train again with {remedy}."
    )


def _remedy(run: Run) -> str:
    spec = run.spec
    if not spec.data.chat.is_known_to_model:  # it could not answer the prompts of replay
        return "general text among data.sources, or a lower optimizer.lr"
    if not spec.config.retain.replays:
        return "retain=replay"
    return "more prompts as retain.path and a higher retain.fraction, or a lower optimizer.lr"
