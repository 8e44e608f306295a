"""`COMMAND --help`: the command's main keys, as the schema describes them, and an example."""

import json
import shutil
import textwrap
from dataclasses import fields
from operator import attrgetter

from sft_app.config import Config
from sft_app.config.compose.groups import CHOICE_KEYS, default_choices, shipped_choices

_DATA = "data.path model.name data.columns.prompt data.columns.response data.system data.max_length"
# For each command: its main keys and groups, and the arguments of its example.
USAGE = {
    "train": (
        f"{_DATA} data.val_fraction run_dir optimizer.lr batch.tokens_per_step trainer.epochs trainer.max_steps "
        "trainer.devices lora retain trainer scheduler logger callbacks",
        "data.path=my.jsonl run_dir=runs/first lora=default optimizer.lr=2e-4",
    ),
    "tune": (
        "data.path model.name run_dir optimizer.lr trainer.epochs trainer.max_steps trainer.devices lora",
        "data.path=my.jsonl run_dir=runs/rates",
    ),
    "prepare": (f"{_DATA} data.bad_rows data.cache_dir prepare.weights", "data.path=my.jsonl prepare.weights=true"),
    "preview": (f"{_DATA} data.train_on model.chat_template preview.samples", "data.path=my.csv preview.samples=10"),
    "profile": (
        f"{_DATA} batch.tokens_per_step trainer.devices profile.gpu profile.price_per_hour profile.network_gbps "
        "profile.group_by packing",
        "data.path=my.jsonl profile.gpu=H100 trainer.devices=8",
    ),
    "verify": (
        "data.path model.name verify.packs model.attention trainer.precision packing lora",
        "data.path=my.jsonl verify.packs=4",
    ),
    "trace": ("run_dir step sample", "run_dir=runs/first step=12"),
    "evaluate": (
        "run_dir model.name data.path evaluate.metrics evaluate.max_samples evaluate.max_new_tokens "
        "evaluate.temperature evaluate.batch_size evaluate.checkpoint",
        "run_dir=runs/first data.path=test.jsonl 'evaluate.metrics=[final_number]'",
    ),
    "audit": ("run_dir audit.top evaluate.checkpoint", "run_dir=runs/first audit.top=50"),
    "chat": ("run_dir chat.model chat.max_new_tokens chat.temperature", "run_dir=runs/first chat.model=both"),
    "compare": ("", "runs/first runs/second --output compare.html"),
    "export": (
        "run_dir export.checkpoint export.path export.dtype export.merge_lora export.gguf export.hub_id "
        "export.overwrite",
        "run_dir=runs/first export.checkpoint=best export.gguf=q8_0",
    ),
    "dashboard": ("logger.project logger.entity", "logger.project=my-project"),
}


def command_help(command: str, summary: str) -> str:
    keys, example = USAGE[command]
    arguments = "[FILE.yaml ...] [KEY=VALUE ...]" if keys else "RUN [RUN ...] [--output FILE]"
    parts = [f"usage: sft-app {command} {arguments}", summary]
    if keys:
        parts.append("\n".join(["main keys, with their defaults:", *map(_describe, keys.split())]))
    parts.append(f"example:\n  sft-app {command} {example}")
    if keys:
        parts.append("--show-config prints every key. `sft-app --help` lists the other flags.")
    return "\n\n".join(parts)


def _describe(key: str) -> str:
    path, _, name = (f"{key}.{CHOICE_KEYS[key]}" if key in CHOICE_KEYS else key).rpartition(".")
    section = attrgetter(path)(Config()) if path else Config()
    about = next(spec.metadata for spec in fields(section) if spec.name == name)
    default, text, choices = getattr(section, name), about["doc"].replace("`", ""), about["choices"]
    if key in default_choices():  # a group
        default, text, choices = default_choices()[key], text.partition(" Set by")[0], shipped_choices(key)
    setting = f"  {key}={default if isinstance(default, str) else json.dumps(default)}"
    text += f" One of: {', '.join(choices)}." if choices else ""
    width = max(shutil.get_terminal_size().columns, 80)
    return textwrap.fill(text, width, initial_indent=f"{setting:<34}  ", subsequent_indent=" " * 36)
