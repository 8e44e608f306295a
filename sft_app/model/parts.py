"""Finding the parts of a model, whatever its family, and whatever peft has wrapped them in."""

import re
from typing import Any, cast

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

ROUTER_NAMES = ("gate", "router")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)\b")


def text_model(model: Any) -> nn.Module:
    return cast(nn.Module, model if model.config.get_text_config() is model.config else model.get_decoder())


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    body = text_model(model)
    layers: list[nn.Module] = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
    stacks = [list(module) for module in body.modules() if isinstance(module, nn.ModuleList)]
    return layers or max(stacks, key=len, default=[])


def plain_name(name: str) -> str:
    """What a weight is called in the model without adapters."""
    return _WRAPPERS.sub("", name)


def base_layer(module: Any) -> Any:
    while inner := next((own for name, own in module.named_children() if _WRAPPERS.fullmatch(f".{name}")), None):
        module = inner
    return module
