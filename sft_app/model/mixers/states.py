"""Runs the model's convolution and recurrences over a pack. A branch starts from the state that its prefix left.

Each function takes the model's original function and the segments, and then the original's arguments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sft_app.model.attention.segments import Segments

_DELTA_CHUNK = _LEAST_KERNEL_CHUNK = 64
# Segments are padded to share a call if their lengths are within this factor. On a GPU, calls cost more than padding.
_SIMILAR = {"cpu": 1.2, "cuda": 2.0}
_SHORT = 16


def convolve(
    original: Callable[..., Tensor], segments: Segments, inputs: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`inputs` is (1, channels, tokens). Each segment gets its real predecessors, or zeros, put in front of it."""
    reach = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    spread, places = segments.derived(("convolution", reach), lambda: _spread(segments, reach))
    rows = functional.pad(inputs[0].T, (0, 0, 0, 1)).index_select(0, spread)
    return original(rows.T[None], weight, *args, **kwargs)[0].T.index_select(0, places).T[None]


def _spread(segments: Segments, reach: int) -> tuple[Tensor, Tensor]:
    offsets, parts = np.array(segments.offsets), []
    tails = {-1: np.full(reach, offsets[-1])}  # the index past the last token is a row of zeros
    for segment, parent in enumerate(segments.parents):
        parts.append(np.concatenate([tails[parent], np.arange(offsets[segment], offsets[segment + 1])]))
        tails[segment] = parts[-1][len(parts[-1]) - reach :]
    places = np.arange(offsets[-1]) + reach * np.repeat(np.arange(1, len(offsets)), np.diff(offsets))
    return segments.on_device(np.concatenate(parts)), segments.on_device(places)


@dataclass(frozen=True)
class Call:
    """Segments of one depth in the prefix tree: each in a right-padded row, or all in one row."""

    segments: list[int]
    rows: int
    tokens: int  # in all rows
    keeps_states: bool
    cu_seqlens: tuple[Tensor, Tensor] | None  # for one row of several segments: on the device, and on the host


# Takes the call, its inputs as (rows, tokens, ...) and each segment's first state. Returns the output and last states.
Scan = Callable[[Call, list[Tensor], Tensor | None], tuple[Tensor, Tensor | None]]


def scan_tree(scan: Scan, segments: Segments, inputs: Sequence[Tensor], *, varlen: bool = False) -> Tensor:
    """`inputs` and the result are (1, tokens, ...). One gather serves all calls, for a cheap backward pass."""
    calls, order, places = segments.derived(("scan", varlen), lambda: _plan(segments, varlen))
    if varlen and len(calls) == 1:
        return scan(calls[0], list(inputs), None)[0]
    sizes = [call.tokens for call in calls]
    outputs, states = [], dict[int, Tensor]()
    for call, *parts in zip(calls, *(tensor[0].index_select(0, order).split(sizes) for tensor in inputs), strict=True):
        parents = [segments.parents[segment] for segment in call.segments]
        first = torch.stack([states[parent] for parent in parents]) if parents[0] >= 0 else None
        output, last = scan(call, [part.unflatten(0, (call.rows, -1)) for part in parts], first)
        outputs.append(output.flatten(0, 1))
        if last is not None:
            states.update(zip(call.segments, last.unbind(), strict=True))
    return torch.cat(outputs).index_select(0, places)[None]


def _plan(segments: Segments, varlen: bool) -> tuple[list[Call], Tensor, Tensor]:
    offsets, forks = segments.offsets, set(segments.parents)
    lengths, depths = np.diff(offsets).tolist(), {-1: 0}
    for segment, parent in enumerate(segments.parents):
        depths[segment] = depths[parent] + 1

    def kind(segment: int) -> tuple[int, ...]:
        if varlen:
            return (depths[segment],)
        if segment in forks:  # padding would change its last state
            return depths[segment], 0, lengths[segment]
        size_class = int(math.log(max(lengths[segment], _SHORT), _SIMILAR[segments.cu_seqlens.device.type]))
        return depths[segment], 1, size_class

    calls, order, places, done = [], [], np.empty(offsets[-1], np.int64), 0
    for _, group in groupby(sorted(range(len(lengths)), key=kind), key=kind):
        members, start = list(group), done
        longest = max(lengths[segment] for segment in members)
        for segment in members:
            length = lengths[segment]
            order.append(offsets[segment] + np.arange(length if varlen else longest).clip(max=length - 1))
            places[offsets[segment] : offsets[segment + 1]] = done + np.arange(length)
            done += len(order[-1])
        ends = np.cumsum([0, *(lengths[segment] for segment in members)])
        cu_seqlens = (segments.on_device(ends), torch.from_numpy(ends)) if varlen else None
        calls.append(Call(members, 1 if varlen else len(members), done - start, bool(forks & {*members}), cu_seqlens))
    return calls, segments.on_device(np.concatenate(order)), segments.on_device(places)


def delta_rule(
    original: Callable[..., Any], segments: Segments, *heads: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    """`heads` are the queries, keys and values."""

    def scan(call: Call, parts: list[Tensor], first: Tensor | None) -> Any:
        states = {"initial_state": first, "output_final_state": call.keeps_states}
        chunk = {} if g.is_cuda else {"chunk_size": _even_chunk(call, _DELTA_CHUNK)}
        return original(*parts[:3], g=parts[3], beta=parts[4], **kwargs | states | chunk)

    return scan_tree(scan, segments, (*heads, g, beta)), None


def mamba2(
    original: Callable[..., Any],
    segments: Segments,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    **kwargs: Any,
) -> Tensor:
    def scan(call: Call, parts: list[Tensor], first: Tensor | None) -> Any:
        states = {"initial_states": first, "return_final_states": call.keeps_states}
        chunk = {"chunk_size": (_kernel_chunk if x.is_cuda else _even_chunk)(call, kwargs["chunk_size"])}
        result = original(*parts[:2], a, *parts[2:], **kwargs | states | chunk)
        return result if call.keeps_states else (result, None)

    return scan_tree(scan, segments, (x, dt, b, c))


def _even_chunk(call: Call, most: int) -> int:
    """The chunk size up to `most` that needs the least padding. The PyTorch scans take any size."""
    width = call.tokens // call.rows
    return -(-width // -(-width // most))


def _kernel_chunk(call: Call, most: int) -> int:
    """On a GPU the model's function may be mamba-ssm's, whose chunks are powers of two. Short rows get short ones."""
    width = call.tokens // call.rows
    return min(most, max(_LEAST_KERNEL_CHUNK, 1 << (width - 1).bit_length()))
