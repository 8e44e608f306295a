"""torch's varlen kernel, with one call in which all the branches of a prefix read its keys together.

A branch first attends to the rest of its keys. The two results are then merged by their log-sum-exps. The kernel's
backward pass makes the attention weights again from the merged result, so each call gives its part of the gradient.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sft_app.model.attention import varlen
from sft_app.model.attention.segments import AttentionTerms, Segments


@dataclass(frozen=True)
class _Call:
    queries: slice | Tensor
    keys: slice | Tensor
    offsets: varlen.Offsets
    window: tuple[int, int]


def torch_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms) -> Tensor:
    """A window bounds what a branch copies, and its edge differs from branch to branch. So those layers copy."""
    calls, value_size = [], value.shape[2]
    if segments.in_place and segments.shares_prefixes and terms.window is None:
        ratio = query.shape[1] // key.shape[1]
        calls = segments.derived(("in place", ratio), lambda: _calls(segments, ratio))
    if not calls:
        return varlen.varlen_attention(varlen.torch_call, query, key, value, segments, terms)
    query, key, value = varlen.in_kernel_layout(query, key, value)
    out: Tensor = _Merged.apply(query, *varlen.with_torch_heads(query, key, value), terms.sinks, calls, terms.scale)  # type: ignore[no-untyped-call]
    return out[..., :value_size]


def _calls(segments: Segments, query_heads_per_key: int) -> list[_Call]:
    """The causal calls, which cover each query once, and then one for each depth of the prefixes read in place."""
    offsets, ends = np.array(segments.offsets), np.array(segments.subtree_ends())
    first_readers = np.maximum(offsets[1:], segments.held)
    branches = np.searchsorted(offsets, ends) - np.searchsorted(offsets, first_readers)
    # Another call reads the branches' queries again. For a short prefix, that costs more than copying its keys.
    pays = (branches > 1) & (np.diff(offsets) * branches > query_heads_per_key * (ends - first_readers))
    if not pays.any():
        return []
    calls, done = [], 0
    for count, keys, lengths in varlen.key_groups(segments, None, without=np.repeat(pays, np.diff(offsets))):
        calls.append(_Call(slice(done, done := done + count), keys, lengths, varlen.CAUSAL))
    depths = np.zeros(len(pays), np.int64)
    for segment, parent in enumerate(segments.parents):
        depths[segment] = pays[segment] + (depths[parent] if parent >= 0 else 0)
    for depth in range(1, depths.max() + 1):
        chosen = np.flatnonzero(pays & (depths == depth))
        queries = first_readers[chosen] - segments.held, ends[chosen] - segments.held
        keys_at = offsets[chosen], offsets[chosen + 1]
        lengths = varlen.Offsets.of(segments, (queries[1] - queries[0]).tolist(), (keys_at[1] - keys_at[0]).tolist())
        calls.append(_Call(_rows(segments, *queries), _rows(segments, *keys_at), lengths, varlen.UNMASKED))
    return calls


def _rows(segments: Segments, starts: np.ndarray, ends: np.ndarray) -> slice | Tensor:
    if len(starts) == 1:
        return slice(int(starts[0]), int(ends[0]))
    return segments.on_device(np.concatenate([np.arange(*span) for span in zip(starts, ends, strict=True)]))


def _add_rows(total: Tensor, rows: slice | Tensor, part: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(part)
    else:
        total.index_add_(0, rows, part.to(total.dtype))


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: list[_Call], scale: float
    ) -> Tensor:
        out = torch.empty_like(query)
        totals = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        for call in calls:
            rows, inputs = call.queries, (query[call.queries], key[call.keys], value[call.keys])
            part, total = varlen.torch_forward(*inputs, call.offsets, scale, call.window)
            if call.window == varlen.UNMASKED:
                # Each share is rounded on its own. One minus a rounded share near one would be far off.
                lead = (total.T - totals[rows])[..., None]
                part = part.mul_(lead.sigmoid().to(out.dtype)).addcmul_(out[rows], (-lead).sigmoid().to(out.dtype))
                total = torch.logaddexp(total, totals[rows].T)
            out[rows], totals[rows] = part, total.T
        if sinks is not None:
            out, totals = out.mul_((totals - sinks).sigmoid()[..., None]), torch.logaddexp(totals, sinks.to(totals))
        ctx.save_for_backward(query, key, value, out, totals, sinks)
        ctx.calls, ctx.scale = calls, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, totals, sinks = ctx.saved_tensors
        grad, grad_query = grad.contiguous(), torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=totals.dtype) for tensor in (key, value))
        for call in ctx.calls:
            rows, keys = call.queries, call.keys
            tensors = grad[rows], query[rows], key[keys], value[keys], out[rows], totals[rows].T.contiguous()
            parts = varlen.torch_backward(tensors, call.offsets, ctx.scale, call.window)
            if call.window == varlen.UNMASKED:
                _add_rows(grad_query, rows, parts[0])
            else:
                grad_query[rows] = parts[0]
            _add_rows(grad_key, keys, parts[1])
            _add_rows(grad_value, keys, parts[2])
        grad_sinks = None if sinks is None else varlen.sink_gradient(sinks, totals.T, grad, out)
        return grad_query, grad_key, grad_value, grad_sinks, None, None
