"""Fused experts whose weights are stored in another form than the one that their code reads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sft_app.internals.torch import replaced_weights
from sft_app.model.parts import base_layer
from sft_app.model.traits import is_fused_experts


def expert_blocks(module: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """For each layer's experts: the module that the layer calls, which may be an adapter, and the experts."""
    for child in module.children():
        yield from [(child, base_layer(child))] if is_fused_experts(base_layer(child)) else expert_blocks(child)


def compute_with(block: nn.Module, weights: Callable[[Any], dict[str, Tensor]], *, recompute: bool) -> None:
    """From now on, each call of `block` computes with `weights(experts)` in place of the stored parameters."""
    run = torch.compiler.disable(partial(_run, block, weights))
    block.forward = partial(checkpoint, run, use_reentrant=False) if recompute else run


def _run(block: nn.Module, weights: Callable[[Any], dict[str, Tensor]], /, *args: Any, **kwargs: Any) -> Any:
    experts = base_layer(block)
    with replaced_weights(experts, weights(experts)):
        return type(block).forward(block, *args, **kwargs)
