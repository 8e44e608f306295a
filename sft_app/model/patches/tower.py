"""A frozen vision tower's attention on a CPU, where torch's fused kernel makes little use of bf16 instructions."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sft_app.internals.transformers import attention_implementation
from sft_app.model.patches.base import Patch

_IMPLEMENTATION = "sft_app_tower"
_BLOCK_SCORES = 2**21  # which stay in the cores' caches
_LONGEST = 4096  # patches; beyond, one head's scores would take too much memory


class TowerAttention(Patch):
    """Rounds the scores to bf16, as the tower's eager attention does. The check shows whether the tower bears that."""

    name = "products for the tower's attention"
    fallback = "The tower runs on torch's fused attention, which is slower."
    needs_packs = False

    def applies(self) -> bool:
        target, tower = self.target, getattr(self.target.model.config, "vision_config", None)
        suits_run = target.has_images and target.device_type == "cpu" and target.casts.dtype == torch.bfloat16
        is_frozen = tower is not None and not target.options.train_vision
        return suits_run and is_frozen and attention_implementation(tower) == "sdpa"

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
