"""What `train` says in the terminal beside its progress: the plan, each validation, and where the results are."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from sft_app.autotune.hyperparameters import describe_choices
from sft_app.console import say
from sft_app.report.data_summary import show_data_summary, show_mix
from sft_app.report.drift import drift_verdict, final_drift
from sft_app.run.drift import DRIFT
from sft_app.run.run import Run
from sft_app.storage.urls import location

_RESULTS = {"Model": "export", "Report": "report.html", "Metrics": "metrics.jsonl", "Checkpoints": "checkpoints"}


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def show_validation(step: int, metrics: Mapping[str, Any], val_sets: Iterable[str] = ()) -> None:
    when = f"step {step}" if step else "before training"
    for name, prefix in [("validation", "val"), *((name, f"val/{name}") for name in val_sets)]:
        if f"{prefix}/loss" in metrics:
            loss, accuracy = float(metrics[f"{prefix}/loss"]), float(metrics[f"{prefix}/token_accuracy"])
            drift = f", drift {float(metrics[DRIFT]):.2f}" if step and prefix == "val" and DRIFT in metrics else ""
            say(f"{when}: {name} loss {loss:.4f}, token accuracy {accuracy:.1%}{drift}")


def show_results(run: Run) -> None:
    if run.export_dir and (drift := final_drift(run)) is not None:
        say(f"{'Drift':<12}{drift_verdict(run, drift)}")
    for label, name in _RESULTS.items():
        path = run.export_dir if name == "export" else location(run.spec.config.run_dir) / name
        if path is not None and path.exists():
            say(f"{label:<12}{path}")


def show_plan(run: Run) -> None:
    spec, attention = run.spec, run.model.attention
    show_data_summary(spec.data)
    show_mix(spec.plan)
    config, plan, world_size, device = spec.config, spec.plan, spec.ranks.world_size, spec.ranks.device.type
    ranks = f"{world_size} ranks on {device} ({spec.parallelism.name})" if world_size > 1 else device
    if (split := config.trainer.context_parallel) > 1:
        ranks += f", each micro-batch split over {split}"
    ranks += ", offloaded to the host" * config.trainer.cpu_offload
    resumed = f", resuming after step {run.state.step:,}" if run.state.step else ""
    lines = {
        "Model": config.model.name + (f", LoRA of rank {config.lora.rank}" if config.lora.enabled else ""),
        "Plan": f"{plan.total_tokens:,} tokens in {plan.total_steps:,} steps of up to {plan.step_budget:,}{resumed}",
        "Picked": describe_choices(spec.automatic, config, spec.data, plan),
        "Running": f"{ranks}, {spec.precision}, {attention} attention, packing={config.packing.strategy}",
        "Folder": config.run_dir,
    }
    for label, text in lines.items():
        if text:
            say(f"{label:<12}{text}")
