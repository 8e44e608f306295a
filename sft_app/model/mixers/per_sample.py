"""The general way to pack a mixer: its unmodified code runs on one sample at a time, while all else stays packed."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sft_app.internals.transformers import using_attention
from sft_app.model.attention.current import current_pack, run_in
from sft_app.model.attention.eager import EAGER, with_fp32_products
from sft_app.model.attention.interface import MaskRequest
from sft_app.model.mixers.finding import Mixer
from sft_app.model.traits import NotPackable


@dataclass(frozen=True, eq=False)
class _BySample:
    """A mixer's further output for each sample, such as the keys that an indexer chose, for a later layer."""

    values: list[Any]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_per_sample(mixer: Mixer, stock_attention: str, /, *args: Any, **kwargs: Any) -> Any:
    pack, module = current_pack(), mixer.module
    assert pack is not None
    if pack.segments.shares_prefixes or pack.shard:
        raise NotPackable(f"its {type(module).__name__} runs on one whole sample at a time")
    pack.mixer_calls += 1
    lengths = [end - start for start, end in pairwise(pack.segments.offsets)]
    split = partial(_split, lengths=lengths, device=pack.segments.cu_seqlens.device, wants_mask=mixer.is_attention)
    positional, named = split(args), {name: split(value) for name, value in kwargs.items()}
    forward = partial(type(module).forward, module)
    if mixer.is_attention and stock_attention == EAGER:
        forward = partial(with_fp32_products, forward)
    with using_attention(module.config, stock_attention) if mixer.is_attention else nullcontext():
        results = [
            run_in(None, forward, *sample_args, **{name: values[sample] for name, values in named.items()})
            for sample, sample_args in enumerate(positional)
        ]
    if isinstance(results[0], Tensor):
        return torch.cat(results, dim=1)
    outputs, *others = zip(*results, strict=True)
    return torch.cat(outputs, dim=1), *(None if other[0] is None else _BySample(list(other)) for other in others)


def _split(value: Any, *, lengths: list[int], device: torch.device, wants_mask: bool) -> list[Any]:
    """An argument's part for each sample."""
    total = sum(lengths)
    if isinstance(value, _BySample):
        return value.values
    if isinstance(value, MaskRequest):
        return [_causal_mask(length, value.window, device) if wants_mask else None for length in lengths]
    if isinstance(value, tuple) and value:
        parts = (_split(part, lengths=lengths, device=device, wants_mask=wants_mask) for part in value)
        return list(zip(*parts, strict=True))
    if isinstance(value, Tensor):
        if value.shape[:2] == (1, total):
            return list(value.split(lengths, dim=1))
        if value.shape[-2:] == (1, total):  # positions, with a row for each axis of an image
            return list(value.split(lengths, dim=-1))
        if value.shape == (1, total + 1):  # a sparse attention's mask: how many tokens come before each place
            return [value[:, : length + 1] for length in lengths]
    return [value] * len(lengths)


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    seen = torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - (window or length))
    return torch.where(seen, 0.0, -torch.inf)[None, None]
