"""Finding the parts of a model, whatever its family, and whatever peft has wrapped them in."""

import re
from typing import Any, cast

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from sft_app.internals.torch import forward_hooks

ROUTER_NAMES = ("gate", "router")
_LIBRARIES = ("sft_app", "torch", "transformers", "peft", "accelerate", "deepspeed")
_TEXT_MODEL = re.compile(r"\b(language_model|text_model)\.")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)\b")


def text_model(model: Any) -> nn.Module:
    return cast(nn.Module, model if model.config.get_text_config() is model.config else model.get_decoder())


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    body = text_model(model)
    layers: list[nn.Module] = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
    stacks = [list(module) for module in body.modules() if isinstance(module, nn.ModuleList)]
    return layers or max(stacks, key=len, default=[])


def token_layers(model: Any) -> list[nn.Module]:
    """The layers with a row for each token: the embeddings, the head, and Gemma's embeddings for each layer."""
    per_layer = getattr(text_model(model), "embed_tokens_per_layer", None)
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings(), per_layer) if layer]


def has_user_hooks(model: nn.Module) -> bool:
    """Whether any code but ours and the libraries' watches the model's activations."""
    origins = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in forward_hooks(model))
    return any(origin.partition(".")[0] not in _LIBRARIES for origin in origins)


def text_only_name(name: str) -> str:
    """What a multimodal model's part is called in its text-only class, which version 0.1 used in some families."""
    return _TEXT_MODEL.sub("", name, count=1)


def plain_name(name: str) -> str:
    """What a weight is called in the model without adapters."""
    return _WRAPPERS.sub("", name)


def base_layer(module: Any) -> Any:
    while inner := next((child for name, child in module.named_children() if _WRAPPERS.fullmatch(f".{name}")), None):
        module = inner
    return module
