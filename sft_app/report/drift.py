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
    retain = run.spec.config.retain
    remedy = (
        f"a retain.fraction above {retain.fraction:g}, or a lower optimizer.lr" if retain.replays else "retain=replay"
    )
    if drift < HIGH_DRIFT:
        return f"{drift:.2f}: on general prompts, the model is close to its base. For less, train with {remedy}."
    return (
        f"{drift:.2f}: on general prompts, the model is far from its base, and has probably lost abilities. "
        f"If it has to serve more than this task, train again with {remedy}."
    )
