"""Spans of tokens that attend both ways, as those of an image do in Gemma.

The back end runs causally, as ever. Each span's queries then attend again, and replace their part of its result.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.traits import NotPackable

# As transformers defines it: from the indices of the row, the head, the query and the key to whether that key is seen.
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Span:
    queries: slice
    keys: Tensor  # indices: what precedes the span in its sample, and then the span
    seen: Tensor  # (queries, keys)


def is_seen(mask: MaskFunction, queries: Tensor, keys: Tensor) -> Tensor:
    first = queries.new_zeros(())
    return mask(first, first, *torch.broadcast_tensors(queries, keys))


def sees_next_token(mask: MaskFunction, tokens: int, device: torch.device) -> Tensor:
    places = torch.arange(tokens - 1, device=device)
    return is_seen(mask, places, places + 1)


def window_of(mask: MaskFunction, tokens: int, device: torch.device) -> int | None:
    """A mask with spans does not state its window. This counts what the last token sees, which is never in a span."""
    places = torch.arange(tokens, device=device)
    count = int(is_seen(mask, places[-1:], places).sum())
    return count if count < tokens else None


def find_spans(mask: MaskFunction, segments: Segments, window: int | None) -> list[Span]:
    device, spans = segments.cu_seqlens.device, []
    is_inside = sees_next_token(mask, segments.offsets[-1], device).cpu().numpy()
    for start, last in np.flatnonzero(np.diff(is_inside, prepend=False, append=False)).reshape(-1, 2).tolist():
        sample = segments.keys_of(int(np.searchsorted(segments.offsets, last, side="right")) - 1)
        before, length = sample[sample < start], last + 1 - start
        if np.count_nonzero(sample <= last) != len(before) + length:
            raise NotPackable("its attention looks ahead across the end of a sample")
        before = before[len(before) - min(len(before), window - 1) :] if window else before
        inside = torch.arange(start, last + 1, device=device)
        distances = torch.arange(length, device=device)[:, None] + torch.arange(len(before), 0, -1, device=device)
        seen = torch.cat([distances < (window or len(sample)), is_seen(mask, inside[:, None], inside)], dim=1)
        spans.append(Span(slice(start, last + 1), torch.cat([segments.on_device(before), inside]), seen))
    return spans


def with_spans(
    causal: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: list[Span], terms: AttentionTerms
) -> Tensor:
    """`causal` is the back end's result. All four tensors are (tokens, heads, head size)."""
    if terms.softcap or terms.sinks is not None:
        raise NotPackable("it attends both ways inside an image, and has a soft cap or sinks")
    # One split and one gather for all spans, or the backward pass would make a full-size gradient for each.
    edges = [edge for span in spans for edge in (span.queries.start, span.queries.stop)]
    sizes, counts = np.diff([0, *edges, len(query)]).tolist(), [len(span.keys) for span in spans]
    index, repeats = torch.cat([span.keys for span in spans]), query.shape[1] // key.shape[1]
    keys, values = (tensor[index].repeat_interleave(repeats, dim=1).split(counts) for tensor in (key, value))
    pieces = list(causal.split(sizes))
    for number, (span, *tensors) in enumerate(zip(spans, query.split(sizes)[1::2], keys, values, strict=True)):
        queries, seen_keys, seen_values = (tensor.transpose(0, 1)[None] for tensor in tensors)
        result = functional.scaled_dot_product_attention(
            queries, seen_keys, seen_values, span.seen, terms.dropout, scale=terms.scale
        )
        pieces[2 * number + 1] = result[0].transpose(0, 1)
    return torch.cat(pieces)
