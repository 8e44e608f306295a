"""Attention in plain batched matrix products, for any device.

Scores are made for one tile at a time. Those of the narrowest tiles are kept, within a budget for each token, and the
rest are computed again in the backward pass, so memory is linear in the length.
The query heads that share a key head are folded into the rows of one product.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.attention.tiles import Tile, build_tiles

# A CPU wants a tile's scores in its cache; a GPU wants few launches.
_CPU_TILE_ROWS = 128
_GPU_TILE_ROWS = 512
# Attention weights kept for the backward pass, for each token and head. It covers samples of about twice this length.
KEPT_WEIGHTS = 256


def portable_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms) -> Tensor:
    rows = _CPU_TILE_ROWS if query.is_cpu else _GPU_TILE_ROWS
    tiles = segments.derived(
        ("tiles", terms.window, query.dtype), lambda: build_tiles(segments, terms.window, rows, query.dtype)
    )
    keeps = torch.is_grad_enabled() and not terms.softcap and terms.sinks is None
    kept = segments.derived(("kept", terms.window), lambda: _narrowest(tiles, len(query))) if keeps else []
    result: Tensor = _TiledAttention.apply(query, key, value, terms.sinks, tiles, kept, terms)  # type: ignore[no-untyped-call]
    return result


def _narrowest(tiles: list[Tile], tokens: int) -> list[int]:
    """The numbers of the tiles whose weights fit the budget."""
    numbers = sorted(range(len(tiles)), key=lambda number: len(tiles[number].keys))
    sizes = accumulate(len(tiles[number].keys) * len(tiles[number].bias) for number in numbers)
    return sorted(numbers[: bisect_right(list(sizes), KEPT_WEIGHTS * tokens)])


def _fold(tensor: Tensor, key_heads: int) -> Tensor:
    """(tokens, heads, size) to (key heads, tokens, heads per key head, size)."""
    return torch.unflatten(tensor, 1, (key_heads, -1)).transpose(0, 1)


def _rows(folded: Tensor, tile: Tile) -> Tensor:
    return folded[:, tile.queries].contiguous().flatten(1, 2)


def _set_rows(folded: Tensor, tile: Tile, rows: Tensor) -> None:
    folded[:, tile.queries] = rows.view(len(rows), len(tile.bias), -1, rows.shape[2])


def _add_to_columns(total: Tensor, tile: Tile, part: Tensor) -> None:
    total.index_add_(1, tile.keys, part.to(total.dtype))


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _probabilities(
    queries: Tensor, keys: Tensor, tile: Tile, terms: AttentionTerms, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A tile's attention weights, with the soft cap's slope and the sinks' share where the model has them."""
    scores = _scaled_product(queries, keys.mT, terms.scale)
    slope = sunk = None
    if terms.softcap:
        slope = 1 - scores.div_(terms.softcap).tanh_().square()
        scores.mul_(terms.softcap)
    by_head = scores.view(len(scores), len(tile.bias), -1, len(tile.keys))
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
        kept: list[int],
        terms: AttentionTerms,
    ) -> Tensor:
        out = value.new_empty(*query.shape[:2], value.shape[2])
        folded_query, folded_out = _fold(query, key.shape[1]), _fold(out, key.shape[1])
        key, value = (t.transpose(0, 1).contiguous() for t in (key, value))
        ctx.seed = int(torch.randint(2**62, ())) if terms.dropout else 0
        kept_weights = []
        for number, tile in enumerate(tiles):
            weights, _, _ = _probabilities(
                _rows(folded_query, tile), key.index_select(1, tile.keys), tile, terms, sinks
            )
            if number in kept:
                kept_weights.append(weights)
            if terms.dropout:
                weights = weights * _dropout_factors(weights, terms.dropout, ctx.seed + number)
            _set_rows(folded_out, tile, torch.bmm(weights, value.index_select(1, tile.keys)))
        ctx.save_for_backward(query, key, value, sinks, *kept_weights)
        ctx.tiles, ctx.kept, ctx.terms = tiles, kept, terms
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, *kept_weights = ctx.saved_tensors
        terms, heads, kept = ctx.terms, len(key), dict(zip(ctx.kept, kept_weights, strict=True))
        grad_query = query.new_empty(query.shape)
        query, folded_grad_query, grad_out = (_fold(t, heads) for t in (query, grad_query, grad_out))
        # Hundreds of branches may add to one prefix, which half precision would round away.
        grad_key, grad_value = (
            torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in (key, value)
        )
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=grad_key.dtype)
        for number, tile in enumerate(ctx.tiles):
            queries, keys, incoming = _rows(query, tile), key.index_select(1, tile.keys), _rows(grad_out, tile)
            weights, slope, sunk = (
                (kept[number], None, None) if number in kept else _probabilities(queries, keys, tile, terms, sinks)
            )
            grad_weights, used = torch.bmm(incoming, value.index_select(1, tile.keys).mT), weights
            if terms.dropout:
                factors = _dropout_factors(weights, terms.dropout, ctx.seed + number)
                grad_weights.mul_(factors)
                used = weights * factors
            _add_to_columns(grad_value, tile, torch.bmm(used.mT, incoming))
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            if slope is not None:
                grad_scores.mul_(slope)
            if grad_sinks is not None and sunk is not None:
                means = (grad_weights * weights).sum(-1, keepdim=True, dtype=sunk.dtype)
                grad_sinks -= (sunk * means).view(heads, len(tile.bias), -1).sum(1).view_as(grad_sinks)
            _set_rows(folded_grad_query, tile, _scaled_product(grad_scores, keys, terms.scale))
            _add_to_columns(grad_key, tile, _scaled_product(grad_scores.mT, queries, terms.scale))
        return grad_query, grad_key.transpose(0, 1), grad_value.transpose(0, 1), grad_sinks, None, None, None
