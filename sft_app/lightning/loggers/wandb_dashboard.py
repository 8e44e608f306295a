"""The saved W&B workspace: which panels it has, and how it is created."""

from dataclasses import dataclass
from typing import Any

import wandb

from sft_app.config.reporting import LoggerConfig
from sft_app.errors import InputError, RunError
from sft_app.lightning.loggers.base import FILL_HISTOGRAM
from sft_app.lightning.loggers.wandb_run import OFFLINE_MODES, has_key, project_name


@dataclass(frozen=True)
class Chart:
    title: str
    metrics: tuple[str, ...] = ()
    pattern: str | None = None  # for metrics that are named after the user's domains
    x: str = "Step"


# A plain string names a table in the run's summary.
SECTIONS: dict[str, list[Chart | str]] = {
    "Quality": [
        Chart("Loss", ("train/loss", "val/loss")),
        Chart("Loss by tokens", ("train/loss", "val/loss"), x="tokens/total"),
        Chart("Training loss per domain", pattern="^train/loss/.+"),
        Chart("Validation loss per domain", pattern="^val/loss/.+"),
        Chart("Validation token accuracy", ("val/token_accuracy",)),
        Chart("Drift from the base model", ("val/drift",)),
        Chart("Gradient norm, before clipping", ("train/grad_norm",)),
        Chart("Learning rate", ("train/lr",)),
        "generations",
    ],
    "Throughput": [
        Chart("Tokens per second", ("throughput/effective_tokens_per_s", "throughput/supervised_tokens_per_s")),
        Chart("Device seconds per million tokens", ("throughput/device_seconds_per_million_tokens",)),
        Chart("Model FLOPs utilization", ("throughput/mfu",)),
        Chart("Waiting for data", ("throughput/data_wait_fraction",)),
        Chart("Rank imbalance", ("throughput/rank_imbalance",)),
        Chart("Peak memory (GiB)", ("throughput/peak_memory_gib",)),
    ],
    "Packing": [
        Chart("Tokens per step", ("tokens/per_step", "tokens/computed_per_step", "tokens/supervised_per_step")),
        Chart("Fill", ("packing/fill_rate", "packing/fill_rate_min", "packing/micro_batch_fill")),
        Chart("Fill distribution", (FILL_HISTOGRAM,)),
        Chart("Token utilization", ("packing/token_utilization",)),
        Chart("Padding", ("packing/padding_ratio",)),
    ],
    "Data mix": [
        Chart("Share of the tokens so far", pattern="^domain_share/.+"),
        Chart("Tokens lost to the length limit", ("data/dropped_token_ratio", "data/truncated_token_ratio")),
        "mix",
        "profile",
    ],
}


def build_workspace(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2.interface as panels
    import wandb_workspaces.workspaces as workspaces

    def panel(item: Chart | str) -> Any:
        if isinstance(item, str):
            return panels.WeavePanelSummaryTable(table_name=item)
        return panels.LinePlot(title=item.title, x=item.x, y=list(item.metrics), metric_regex=item.pattern)

    sections = [
        workspaces.Section(name=name, panels=[panel(item) for item in items], is_open=True)
        for name, items in SECTIONS.items()
    ]
    return workspaces.Workspace(entity=entity, project=project, name="sft-app", sections=sections)


def create_workspace(options: LoggerConfig) -> str:
    """Save the workspace as a new view of the project, and return its address."""
    try:
        import wandb_workspaces  # noqa: F401
    except ImportError as error:
        raise InputError("dashboard needs one more package: pip install wandb-workspaces") from error
    if wandb.setup().settings.mode in OFFLINE_MODES:
        raise InputError("A workspace is saved on the W&B server, but W&B is set to offline. Unset WANDB_MODE.")
    project = project_name(options)
    try:
        if not has_key():
            raise InputError("No W&B key was found. Run `wandb login`, or set WANDB_API_KEY.")
        entity = options.entity or wandb.setup().settings.entity or wandb.Api().default_entity
        if not entity:
            raise InputError("Your W&B account has no default team. Name one with logger.entity=TEAM")
        return str(build_workspace(entity, project).save().url)
    except InputError:
        raise
    except Exception as error:  # the client raises many unrelated types
        raise RunError(
            f"W&B did not save the workspace: {error}\n"
            f"Check the connection and the key, and that a run has been logged to the project {project}."
        ) from error
