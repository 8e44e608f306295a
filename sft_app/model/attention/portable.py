"""Attention in plain batched matrix products, for any device.

Scores are made for one stack of tiles at a time. The narrowest stacks' weights are kept, within a budget for each
token, and the rest are computed again in the backward pass, so memory is linear in the length.
The query heads that share a key head are folded into the rows of one product.

Scores are fp32 under every precision, as in the fused kernels. Qwen2's reach thousands, where bf16 counts in 32s.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sft_app.internals.torch import softmax_backward
from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.attention.tiles import Stack, Tiling, build_tiles

# A CPU wants a tile's scores in its cache; a GPU wants few launches.
_CPU_TILE_ROWS = 128
_GPU_TILE_ROWS = 512
# Attention weights kept for the backward pass, for each token and head. A CPU has room for those of this many tokens.
KEPT_WEIGHTS, _CPU_TOKENS = 256, 4096


def portable_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms) -> Tensor:
    settings = (terms.window, _CPU_TILE_ROWS if query.is_cpu else _GPU_TILE_ROWS, key.shape[1], _wide(query))
    tiling = segments.derived(("tiles", *settings), lambda: build_tiles(segments, *settings))
    kept = 0
    if torch.is_grad_enabled() and not terms.softcap and terms.sinks is None:  # those two need the scores as well
        sizes = accumulate(stack.rows * len(stack.keys) for stack in tiling.stacks)
        kept = bisect_right(list(sizes), KEPT_WEIGHTS * max(len(query), _CPU_TOKENS * query.is_cpu))
    result: Tensor = _TiledAttention.apply(query, key, value, terms.sinks, tiling, kept, terms)  # type: ignore[no-untyped-call]
    return result


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _to_slots(tensor: Tensor, tiling: Tiling) -> Tensor:
    """Reorders (tokens, heads, size) into (slots, heads per key head, size)."""
    return tensor.reshape(len(tiling.slots), -1, tensor.shape[2]).index_select(0, tiling.sources)


def _to_tokens(slots: Tensor, tiling: Tiling, tokens: int) -> Tensor:
    return slots.index_select(0, tiling.slots).view(tokens, -1, slots.shape[2])


def _by_stack(slots: Tensor, tiling: Tiling, key_heads: int) -> list[Tensor]:
    """One view for each stack, of shape (key heads * tiles, rows * heads per key head, size)."""
    parts = slots.split([key_heads * stack.tiles * stack.rows for stack in tiling.stacks])
    return [
        part.view(key_heads * stack.tiles, -1, slots.shape[2]) for part, stack in zip(parts, tiling.stacks, strict=True)
    ]


def _columns(by_head: Tensor, stack: Stack) -> Tensor:
    """Gathers a stack's keys or values, from (key heads, tokens, size) into (key heads * tiles, keys, size)."""
    return by_head.index_select(1, stack.keys).view(-1, stack.width, by_head.shape[2])


def _add_to_columns(total: Tensor, stack: Stack, part: Tensor) -> None:
    total.index_add_(1, stack.keys, part.view(len(total), -1, total.shape[2]).to(total.dtype))


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _scores(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """A CPU has no bf16 product with an fp32 result. An fp32 one that may round its operands to bf16 is the same."""
    backend: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = backend.fp32_precision
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        backend.fp32_precision = "bf16"
    try:
        return _scaled_product(queries.to(_wide(queries)), keys.to(_wide(keys)).mT, scale)
    finally:
        backend.fp32_precision = before


def _probabilities(
    queries: Tensor, keys: Tensor, stack: Stack, terms: AttentionTerms, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A stack's attention weights, with the soft-cap gradient and the sinks' share where the model has them."""
    scores = _scores(queries, keys, terms.scale)
    softcap_gradient = sink_weights = None
    if terms.softcap:
        softcap_gradient = 1 - scores.div_(terms.softcap).tanh_().square()
        scores.mul_(terms.softcap)
    by_head = scores.view(len(scores) // stack.tiles, stack.tiles, stack.rows, -1, stack.width)
    by_head[..., stack.open_keys :].add_(stack.bias)
    weights = scores.softmax(-1)
    if sinks is not None:
        margin = by_head.logsumexp(-1) - sinks.view(len(by_head), 1, 1, -1)
        weights.mul_(margin.sigmoid().view(len(weights), -1, 1))
        sink_weights = (-margin).sigmoid()
    return weights.to(queries.dtype), softcap_gradient, sink_weights


def _dropout_factors(weights: Tensor, rate: float, seed: int) -> Tensor:
    generator = torch.Generator(weights.device).manual_seed(seed)
    return torch.empty_like(weights).bernoulli_(1 - rate, generator=generator).div_(1 - rate)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tiling: Tiling,
        kept: int,
        terms: AttentionTerms,
    ) -> Tensor:
        tokens, heads = len(query), key.shape[1]
        query, (key, value) = _to_slots(query, tiling), (t.transpose(0, 1).contiguous() for t in (key, value))
        out = value.new_empty(*query.shape[:2], value.shape[2])
        ctx.seed = int(torch.randint(2**62, ())) if terms.dropout else 0
        kept_weights = []
        parts = zip(tiling.stacks, *(_by_stack(t, tiling, heads) for t in (query, out)), strict=True)
        for number, (stack, queries, result) in enumerate(parts):
            weights, _, _ = _probabilities(queries, _columns(key, stack), stack, terms, sinks)
            if number < kept:
                kept_weights.append(weights)
            if terms.dropout:
                weights = weights * _dropout_factors(weights, terms.dropout, ctx.seed + number)
            torch.bmm(weights, _columns(value, stack), out=result)
        ctx.save_for_backward(query, key, value, sinks, *kept_weights)
        ctx.tiling, ctx.terms = tiling, terms
        return _to_tokens(out, tiling, tokens)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, *kept = ctx.saved_tensors
        tiling, terms, heads, tokens = ctx.tiling, ctx.terms, len(key), len(grad_out)
        grad_out, grad_query = _to_slots(grad_out, tiling).index_fill_(0, tiling.padding, 0), torch.empty_like(query)
        # Hundreds of branches may add to one prefix, which half precision would round away.
        grad_key, grad_value = (torch.zeros_like(t, dtype=_wide(t)) for t in (key, value))
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=grad_key.dtype)
        parts = zip(tiling.stacks, *(_by_stack(t, tiling, heads) for t in (query, grad_out, grad_query)), strict=True)
        for number, (stack, queries, incoming, result) in enumerate(parts):
            keys = _columns(key, stack)
            weights, softcap_gradient, sink_weights = (
                (kept[number], None, None) if number < len(kept) else _probabilities(queries, keys, stack, terms, sinks)
            )
            grad_weights, used = torch.bmm(incoming, _columns(value, stack).mT), weights
            if terms.dropout:
                factors = _dropout_factors(weights, terms.dropout, ctx.seed + number)
                grad_weights.mul_(factors)
                used = weights * factors
            _add_to_columns(grad_value, stack, torch.bmm(used.mT, incoming))
            grad_scores = softmax_backward(grad_weights, weights, -1, weights.dtype)
            if softcap_gradient is not None:
                grad_scores.mul_(softcap_gradient)
            if grad_sinks is not None and sink_weights is not None:
                means = (grad_weights * weights).sum(-1, dtype=grad_sinks.dtype).view_as(sink_weights)
                grad_sinks -= (sink_weights * means).sum((1, 2)).view_as(grad_sinks)
            result.baddbmm_(grad_scores, keys, beta=0, alpha=terms.scale)
            _add_to_columns(grad_key, stack, _scaled_product(grad_scores.mT, queries, terms.scale))
        grad_key, grad_value = grad_key.transpose(0, 1), grad_value.transpose(0, 1)
        return _to_tokens(grad_query, tiling, tokens), grad_key, grad_value, grad_sinks, None, None, None
