"""The README of an export. Exports get published, so local files appear by name, without their folders."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from sft_app.checkpoint.checkpoints import Checkpoint
from sft_app.checkpoint.identity import MODEL_KEYS, sources_in_use
from sft_app.checkpoint.run_folder import METRICS_FILE
from sft_app.config import Config
from sft_app.console import printable
from sft_app.data.selection import describe_stages
from sft_app.notices import Notice, warning
from sft_app.redaction import masked
from sft_app.storage import read_lines
from sft_app.version import __version__


def loss_warnings(config: Config, checkpoint: Checkpoint) -> list[Notice]:
    lines = read_lines(config.run_folder / METRICS_FILE)
    losses = [line["val/loss"] for line in lines if "val/loss" in line and line["step"] <= checkpoint.state.step]
    if len(losses) < 2 or losses[-1] <= losses[0]:
        return []
    text = f"The validation loss rose from {losses[0]:.4f} to {losses[-1]:.4f}: on held-out data, this model is worse."
    return [warning("loss_rose", f"{text} Try a lower optimizer.lr, fewer steps or more data.")]


def model_card(config: Config, checkpoint: Checkpoint, notices: Sequence[Notice]) -> str:
    progress, is_adapter = checkpoint.state, config.lora.enabled and not config.export.merge_lora
    header: dict[str, object] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["sft"],
    }
    if not Path(config.model.name).exists():
        header["base_model"] = config.model.name
    described = {
        name: _public_name(source.path or "Python's standard library", source.revision)
        for name, source in sources_in_use(config).items()
    }
    tokens = {domain: f"{count:,}" for domain, count in progress.domain_tokens.items()}
    settings = {
        "seed": config.seed,
        "lora": checkpoint.identity["lora"],
        **{key: checkpoint.identity[key] for key in MODEL_KEYS[2:] if key in checkpoint.identity},
        **({"model.template_args": config.model.template_args} if config.model.template_args else {}),
        "data.max_length": config.data.max_length,
        "data.train_on": config.data.train_on,
        "batch.tokens_per_step": config.batch.tokens_per_step,
        "packing": config.packing.strategy,
        **checkpoint.settings,
    }
    lines = (line for line in read_lines(config.run_folder / METRICS_FILE) if line["step"] == progress.step)
    results = {key: f"{value:.4f}" for line in lines for key, value in line.items() if key.startswith("val/")}
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_escaped(config.name)}",
        f"{_escaped(_public_name(config.model.name, config.model.revision))}, fine-tuned with sft-app {__version__} "
        f"for {progress.step:,} steps and {progress.tokens:,} tokens.",
        *("**Warning:** " * notice.is_warning + _escaped(notice.text) for notice in notices),
        "## Data",
        _table(("Source", "From"), described),
        *([f"Rows: {describe_stages(checkpoint.rows)}."] if checkpoint.rows else []),
        _table(("Domain", "Tokens trained on"), tokens),
        "## Settings",
        _table(("Setting", "Value"), settings),
    ]
    if results:
        parts += ["## Validation", _table(("Metric", "Value"), results)]
    return "\n\n".join(parts) + "\n"


def _public_name(location: str, revision: str | None) -> str:
    name = Path(location).name if Path(location).is_absolute() else location
    return f"{name} at {revision}" if revision else name


def _table(header: tuple[str, str], rows: Mapping[str, object]) -> str:
    body = [f"| {_escaped(name)} | {_escaped(value)} |" for name, value in rows.items()]
    return "\n".join([f"| {header[0]} | {header[1]} |", "|---|---|", *body])


def _escaped(value: object) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", printable(masked(" ".join(str(value).split()))))
