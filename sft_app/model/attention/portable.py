"""Attention in plain batched matrix products, for any device.

Scores exist for one tile at a time and are computed again in the backward pass, so memory is linear in the length.
The query heads that share a key head are folded into the rows of one product.
"""

from typing import Any

import torch
from torch import Tensor

from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.attention.tiles import Tile, build_tiles

# A CPU wants a tile's scores in its cache; a GPU wants few launches.
_CPU_TILE_ROWS = 128
_GPU_TILE_ROWS = 512


def portable_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms) -> Tensor:
    rows = _CPU_TILE_ROWS if query.is_cpu else _GPU_TILE_ROWS
    tiles = segments.derived(
        ("tiles", terms.window, query.dtype), lambda: build_tiles(segments, terms.window, rows, query.dtype)
    )
    result: Tensor = _TiledAttention.apply(query, key, value, terms.sinks, tiles, terms)  # type: ignore[no-untyped-call]
    return result


def _fold(tensor: Tensor, key_heads: int) -> Tensor:
    """(tokens, heads, size) to (key heads, tokens, heads per key head, size)."""
    return torch.unflatten(tensor, 1, (key_heads, -1)).transpose(0, 1)


def _rows(folded: Tensor, tile: Tile) -> Tensor:
    return folded[:, tile.queries].flatten(1, 2)


def _columns(tensor: Tensor, tile: Tile) -> Tensor:
    return tensor[:, tile.keys] if isinstance(tile.keys, slice) else tensor.index_select(1, tile.keys)


def _add_to_columns(total: Tensor, tile: Tile, part: Tensor) -> None:
    if isinstance(tile.keys, slice):
        total[:, tile.keys].add_(part)
    else:
        total.index_add_(1, tile.keys, part.to(total.dtype))


def _probabilities(
    queries: Tensor, keys: Tensor, tile: Tile, terms: AttentionTerms, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A tile's attention weights, with the soft cap's slope and the sinks' share where the model has them."""
    scores = torch.baddbmm(queries.new_empty(()), queries, keys.mT, beta=0, alpha=terms.scale)
    slope = sunk = None
    if terms.softcap:
        slope = 1 - scores.div_(terms.softcap).tanh_().square()
        scores.mul_(terms.softcap)
    by_head = scores.unflatten(1, (len(tile.bias), -1))
    by_head[..., tile.open_keys :].add_(tile.bias)
    weights = scores.softmax(-1)
    if sinks is not None:
        margin = (by_head.float().logsumexp(-1) - sinks.view(len(scores), 1, -1)).flatten(1)[..., None]
        weights.mul_(margin.sigmoid())
        sunk = (-margin).sigmoid()
    return weights, slope, sunk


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
        tiles: list[Tile],
        terms: AttentionTerms,
    ) -> Tensor:
        heads = key.shape[1]
        out = value.new_empty(*query.shape[:2], value.shape[2])
        folded_out = _fold(out, heads)
        query, key, value = (t.contiguous() for t in (_fold(query, heads), key.transpose(0, 1), value.transpose(0, 1)))
        ctx.seed = int(torch.randint(2**62, ())) if terms.dropout else 0
        for number, tile in enumerate(tiles):
            weights, _, _ = _probabilities(_rows(query, tile), _columns(key, tile), tile, terms, sinks)
            if terms.dropout:
                weights.mul_(_dropout_factors(weights, terms.dropout, ctx.seed + number))
            folded_out[:, tile.queries] = torch.bmm(weights, _columns(value, tile)).unflatten(1, (len(tile.bias), -1))
        ctx.save_for_backward(query, key, value, sinks, out)
        ctx.tiles, ctx.terms = tiles, terms
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out = ctx.saved_tensors
        terms, heads = ctx.terms, len(key)
        # Softmax's backward pass needs each row's weighted mean of the gradient, which is this dot product.
        row_means = _fold((grad_out * out).sum(-1, keepdim=True), heads).contiguous()
        grad_query = query.new_empty(*out.shape[:2], query.shape[3])
        folded_grad_query, grad_out = _fold(grad_query, heads), _fold(grad_out, heads).contiguous()
        # Hundreds of branches may add to one prefix, which half precision would round away.
        grad_key, grad_value = (
            torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in (key, value)
        )
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=grad_key.dtype)
        for number, tile in enumerate(ctx.tiles):
            queries, keys, incoming = _rows(query, tile), _columns(key, tile), _rows(grad_out, tile)
            weights, slope, sunk = _probabilities(queries, keys, tile, terms, sinks)
            grad_scores, used = torch.bmm(incoming, _columns(value, tile).mT), weights
            if terms.dropout:
                factors = _dropout_factors(weights, terms.dropout, ctx.seed + number)
                grad_scores.mul_(factors)
                used = weights * factors
            _add_to_columns(grad_value, tile, torch.bmm(used.mT, incoming))
            means = _rows(row_means, tile)
            grad_scores.sub_(means).mul_(weights)
            if slope is not None:
                grad_scores.mul_(slope)
            if grad_sinks is not None and sunk is not None:
                grad_sinks -= (sunk * means).view(heads, len(tile.bias), -1).sum(1).view_as(grad_sinks)
            folded_grad_query[:, tile.queries] = torch.bmm(grad_scores, keys).unflatten(1, (len(tile.bias), -1))
            _add_to_columns(grad_key, tile, torch.bmm(grad_scores.mT, queries))
        grad_query.mul_(terms.scale)
        grad_key.mul_(terms.scale)
        return grad_query, grad_key.transpose(0, 1), grad_value.transpose(0, 1), grad_sinks, None, None
