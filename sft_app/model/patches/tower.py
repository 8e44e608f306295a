"""Fast paths for a frozen vision tower in bf16."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sft_app.internals.transformers import attention_implementation
from sft_app.model.patches.base import Patch, PatchTarget
from sft_app.model.vision import tower_layers

_IMPLEMENTATION = "sft_app_tower"
_BLOCK_SCORES = 2**21  # which stay in the cores' caches
_LONGEST = 4096  # patches; beyond, one head's scores would take too much memory


def _has_frozen_tower_in_bf16(target: PatchTarget) -> bool:
    return target.has_images and not target.options.train_vision and target.casts.dtype == torch.bfloat16


class HalfTower(Patch):
    """Keeps the tower's hidden states in bf16, as a server does. Beside fp32 weights, each layer would convert them."""

    name = "half-precision hidden states of the tower"
    fallback = "They stay in fp32, which is slower."
    needs_packs = False

    def applies(self) -> bool:
        self._layers = tower_layers(self.target.model, trained=False) if _has_frozen_tower_in_bf16(self.target) else []
        return bool(self._layers)

    def apply(self) -> None:
        self._hooks = [layer.register_forward_pre_hook(_rounded) for layer in self._layers]

    def revert(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _rounded(_layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    # The patch embedding leaves them transposed, which every sum would keep, and every norm would undo.
    return (args[0].to(torch.bfloat16).contiguous(), *args[1:]) if args else args


class TowerAttention(Patch):
    """Plain products on a CPU, where torch's fused kernel makes little use of bf16 instructions.

    They round the scores to bf16, as the tower's eager attention does. The check shows whether the tower bears that.
    """

    name = "products for the tower's attention"
    fallback = "The tower runs on torch's fused attention, which is slower."
    needs_packs = False

    def applies(self) -> bool:
        target, tower = self.target, getattr(self.target.model.config, "vision_config", None)
        suits_run = _has_frozen_tower_in_bf16(target) and target.device_type == "cpu"
        return suits_run and tower is not None and attention_implementation(tower) == "sdpa"

    def apply(self) -> None:
        self.target.model.set_attn_implementation({"vision_config": _IMPLEMENTATION})

    def revert(self) -> None:
        self.target.model.set_attn_implementation({"vision_config": "sdpa"})


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Query, key and value are (images, heads, patches, head size)."""
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    is_plain = attention_mask is None and not (is_causal or options.get("dropout")) and query.shape == key.shape
    if not is_plain or query.shape[2] > _LONGEST:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale, heads = options.get("scaling") or query.shape[3] ** -0.5, max(2, _BLOCK_SCORES // query.shape[2] ** 2)
    flat = [tensor.to(torch.bfloat16).flatten(0, 1) for tensor in (query, key, value)]
    result = flat[2].new_empty(flat[2].shape)
    for queries, keys, values, part in zip(*(tensor.split(heads) for tensor in (*flat, result)), strict=True):
        scores = torch.baddbmm(queries.new_empty(()), queries, keys.mT, beta=0, alpha=scale)
        torch.bmm(scores.softmax(-1), values, out=part)
    return result.view(value.shape).transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
