"""Refuses LoRA settings that peft accepts, and that would then have no effect."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from sft_app.config.model import LoraConfig
from sft_app.errors import InputError
from sft_app.model.parts import plain_name
from sft_app.model.weights.experts import expert_blocks
from sft_app.model.weights.lora import UNFUSED, as_list, experts_refuse, not_for_experts

# They describe a saved adapter, or serve quantizers and initializations that are not used here.
_UNREAD = (
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("use_qalora", "qalora_group_size"),
)


def require_effective_lora(model: nn.Module, options: LoraConfig) -> None:
    """`model` has its adapters, and may be on the meta device."""
    extra = options.options
    if unread := [key for key in _UNREAD if extra.get(key) and extra[key] != "CAUSAL_LM"]:
        raise InputError(f"lora.options.{unread[0]} would have no effect on this training. Leave it out.")
    key, targets, blocks = not_for_experts(options), options.target_modules, list(expert_blocks(model))
    wants_experts = not targets or UNFUSED.keys() & set(targets)
    if key and wants_experts and blocks and all(called is experts for called, experts in blocks):
        raise experts_refuse(key)

    modules = model.named_modules()
    adapters = {plain_name(name): module for name, module in modules if "lora_A" in dict(module.named_children())}
    if options.dropout and not any(adapter.lora_A for adapter in adapters.values()):
        raise InputError("peft applies no lora.dropout to embeddings, and only they have adapters. Leave it out.")
    adapted = [*adapters, *_adapted_parameters(model)]
    layers = [plain_name(name) for name, _ in model.named_modules()]
    for key in ("rank_pattern", "alpha_pattern"):
        _require_matches(key, extra.get(key) or (), r"(.*\.)?({})", adapted)
    for key, names in (("target_parameters", adapted), ("exclude_modules", layers)):
        _require_matches(key, as_list(extra.get(key)), r"(.*\.)?{}", names)
    numbers: Any = extra.get("layers_to_transform")
    _require_matches(
        "layers_to_transform", [numbers] if isinstance(numbers, int) else numbers or (), r".*\.{}\..*", adapted
    )


def _adapted_parameters(model: nn.Module) -> list[str]:
    modules = ((name, vars(module).get("parameter_name")) for name, module in model.named_modules())
    return [f"{plain_name(name)}.{parameter}" for name, parameter in modules if parameter]


def _require_matches(key: str, values: Iterable[object], pattern: str, names: list[str]) -> None:
    for value in values:
        if not any(re.fullmatch(pattern.format(value), name) for name in names):
            raise InputError(
                f"lora.options.{key} has {value}, which matches nothing. The names are like {names[-1]}. "
                "Correct it, or leave it out."
            )
