"""An adapter's folder as `model.name`: the run is on that adapter's base model, with its LoRA settings."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from sft_app.config import Config
from sft_app.errors import InputError

# Those of peft's settings that change what an adapter's weights are, or mean.
_OPTIONS = ("use_dora", "use_rslora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "bias")


def adapter_settings(folder: str | Path) -> dict[str, Any]:
    path = Path(folder).expanduser() / "adapter_config.json"
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Put the adapter back, or set model.adapter.") from error
    if not settings.get("base_model_name_or_path") or settings.get("peft_type") != "LORA":
        raise InputError(f"{path} is not that of a LoRA adapter with a base model. Merge it, and name the result.")
    return settings


def adopt_adapter(config: Config, written: Collection[str]) -> None:
    """`written` are the keys that the user set."""
    folder = Path(config.model.name)
    try:
        if not (folder / "adapter_config.json").is_file() or (folder / "config.json").is_file():
            return
    except OSError:  # such as a name that is too long
        return
    saved = adapter_settings(folder)
    base = {"name": saved["base_model_name_or_path"], "revision": saved.get("revision"), "adapter": str(folder)}
    config.model = replace(config.model, **base)
    options = {key: saved[key] for key in _OPTIONS if saved.get(key) not in (None, False, "none", {}, [])}
    own = {"enabled": True, "rank": saved["r"], "alpha": float(saved["lora_alpha"]), "options": options}
    for key, value in (own | {"target_modules": None}).items():
        if f"lora.{key}" in written and getattr(config.lora, key) != value:
            raise InputError(f"lora.{key} is settled by the adapter in {folder}. Leave it out.")
    config.lora = replace(config.lora, **own, target_modules=None)
