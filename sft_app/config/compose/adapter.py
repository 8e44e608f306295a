"""Handles an adapter's folder as `model.name`: the run gets that adapter's base model and LoRA settings."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from sft_app.config import Config
from sft_app.config.model import LoraConfig
from sft_app.errors import InputError

# The peft settings that change the shape or the meaning of an adapter's weights.
_OPTIONS = ("use_dora", "use_rslora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "bias")
# These initializations subtract the initial adapter from the base weights, from which it can be computed again.
_FROM_BASE = ("pissa", "olora")
# With these, an adapter needs something that its folder does not hold, or is not a plain low-rank update.
_OTHER_BASE = ("pissa_niter", "corda", "astra", "loftq", "lora_ga")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "arrow_config", "use_qalora", "use_bdlora", "kasa_config")


def rewrites_base(settings: dict[str, Any]) -> bool:
    return str(settings.get("init_lora_weights")).lower() in _FROM_BASE


def adapter_settings(folder: str | Path) -> dict[str, Any]:
    path = Path(folder).expanduser() / "adapter_config.json"
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Put the adapter back, or set model.adapter.") from error
    if not settings.get("base_model_name_or_path") or settings.get("peft_type") != "LORA":
        raise InputError(f"{path} is not that of a LoRA adapter with a base model. Merge it, and name the result.")
    return settings


def apply_adapter_settings(config: Config, written: Collection[str]) -> None:
    """If `model.name` is an adapter, sets the base model and `lora` from it. `written` are the user's keys."""
    folder = Path(config.model.name)
    try:
        if not (folder / "adapter_config.json").is_file() or (folder / "config.json").is_file():
            return
    except OSError:  # such as a name that is too long
        return
    saved = adapter_settings(folder)
    _require_plain_lora(folder, saved)
    base = {"name": saved["base_model_name_or_path"], "revision": saved.get("revision"), "adapter": str(folder)}
    config.model = replace(config.model, **base)
    before, required = config.lora, lora_config(saved)
    for key in ("enabled", "rank", "alpha", "options", "target_modules"):
        if f"lora.{key}" in written and getattr(before, key) != getattr(required, key):
            raise InputError(f"lora.{key} is fixed by the adapter in {folder}. Leave it out.")
    config.lora = replace(required, dropout=before.dropout)


def lora_config(saved: dict[str, Any]) -> LoraConfig:
    """Returns the plain LoRA config that can hold an adapter with the peft settings `saved`."""
    options = {key: saved[key] for key in _OPTIONS if saved.get(key) not in (None, False, "none", {}, [])}
    lora = LoraConfig(enabled=True, rank=saved["r"], alpha=float(saved["lora_alpha"]), options=options)
    return _doubled(lora) if rewrites_base(saved) else lora


def _doubled(lora: LoraConfig) -> LoraConfig:
    """Doubles the rank at the same scale. The added half holds what the initialization subtracted from the base."""
    factor = math.sqrt(2) if lora.options.get("use_rslora") else 2
    patterns = {
        key: {name: value * by for name, value in lora.options[key].items()}
        for key, by in (("rank_pattern", 2), ("alpha_pattern", factor))
        if key in lora.options
    }
    return replace(lora, rank=2 * lora.rank, alpha=factor * lora.alpha, options=lora.options | patterns)


def _require_plain_lora(folder: Path, saved: dict[str, Any]) -> None:
    start, causes = str(saved.get("init_lora_weights")).lower(), [key for key in _VARIANTS if saved.get(key)]
    if start.startswith(_OTHER_BASE):
        causes.append(f"init_lora_weights={start}, which changed its base weights in a way that cannot be repeated")
    if rewrites_base(saved):
        causes += [f"{key} beside {start}" for key in ("use_dora", "target_parameters") if saved.get(key)]
    if causes:
        raise InputError(
            f"Training cannot go on from the adapter in {folder}: it has {causes[0]}. Merge it, and name the result."
        )
