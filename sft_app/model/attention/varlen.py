"""The CUDA varlen kernels: FlashAttention 2, 3 and 4, and torch's `varlen_attn`.

All of them align the causal mask bottom-right when a segment has more keys than queries. A branch of a shared prefix
is therefore a plain segment whose keys begin with a copy of the prefix's.
"""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sft_app.internals.torch import varlen_attention_backward
from sft_app.model.attention.segments import AttentionTerms, Segments

# One call gathers at most this many keys per token of the micro-batch.
GATHER_BOUND = 2
FLASH_4 = "flash_attn.cute"


@dataclass(frozen=True)
class Offsets:
    queries: Tensor
    keys: Tensor
    max_queries: int
    max_keys: int


VarlenCall = Callable[[Tensor, Tensor, Tensor, Offsets, AttentionTerms], Tensor]


def _window(terms: AttentionTerms, unlimited: tuple[Any, Any]) -> tuple[Any, Any]:
    """The kernels count the keys to the left of the query, and not the query itself."""
    return unlimited if terms.window is None else (terms.window - 1, 0)


def flash_call(module: str) -> VarlenCall:
    """`flash_attn` is version 2; `flash_attn_interface` is version 3. From that one on, there is no dropout."""
    function = importlib.import_module(module).flash_attn_varlen_func

    def call(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, terms: AttentionTerms) -> Tensor:
        result = function(
            query,
            key,
            value,
            cu_seqlens_q=offsets.queries,
            cu_seqlens_k=offsets.keys,
            max_seqlen_q=offsets.max_queries,
            max_seqlen_k=offsets.max_keys,
            softmax_scale=terms.scale,
            causal=True,
            window_size=_window(terms, (None, None) if module == FLASH_4 else (-1, -1)),
            softcap=terms.softcap or 0.0,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **({"dropout_p": terms.dropout} if terms.dropout else {}),
        )
        # Version 4, and early builds of version 3, also return the log-sum-exp.
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out

    return call


@cache
def _torch_has_gqa() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def torch_call(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, terms: AttentionTerms) -> Tensor:
    if not _torch_has_gqa():
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    if terms.sinks is None:
        out: Tensor = _torch_kernel(query, key, value, offsets, terms)
    else:
        out = _WithSinks.apply(query, key, value, terms.sinks, offsets, terms)  # type: ignore[no-untyped-call]
    return out


def _torch_kernel(
    query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, terms: AttentionTerms, **options: Any
) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    options |= {"enable_gqa": True} if _torch_has_gqa() else {}
    lengths = offsets.queries, offsets.keys, offsets.max_queries, offsets.max_keys
    return varlen_attn(query, key, value, *lengths, scale=terms.scale, window_size=_window(terms, (-1, 0)), **options)


class _WithSinks(torch.autograd.Function):
    """A sink is one more term in the softmax's sum, so it only rescales the kernel's output and its log-sum-exp.

    The kernel's backward pass makes the attention weights again from those two, and so gets the ones with the sink.
    Autograd cannot do this: torch drops the gradient of the log-sum-exp.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, offsets: Offsets, terms: AttentionTerms
    ) -> Tensor:
        from torch.nn.attention.varlen import AuxRequest

        out, without = _torch_kernel(query, key, value, offsets, terms, return_aux=AuxRequest(lse=True))
        total = torch.logaddexp(without, sinks.to(without.dtype)[:, None])  # (heads, tokens)
        result: Tensor = (out * (without - total).exp().T[..., None]).to(out.dtype).contiguous()
        ctx.save_for_backward(query, key, value, result, total, sinks)
        ctx.offsets, ctx.terms = offsets, terms
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, total, sinks = ctx.saved_tensors
        offsets, window = ctx.offsets, _window(ctx.terms, (-1, 0))
        lengths = offsets.queries, offsets.keys, offsets.max_queries, offsets.max_keys
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=grad.device)
        gradients = varlen_attention_backward(
            grad.contiguous(), *tensors, out, total, *lengths, window == (-1, 0), no_dropout, ctx.terms.scale, [*window]
        )
        sink_weights = (sinks[:, None] - total).exp()
        return *gradients, -(sink_weights * (grad.to(total.dtype) * out).sum(-1).T).sum(1), None, None


def varlen_attention(
    call: VarlenCall, query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms
) -> Tensor:
    value_size = value.shape[2]
    if value_size < query.shape[2]:  # the kernels want one head size; latent attention has two
        value = torch.nn.functional.pad(value, (0, query.shape[2] - value_size))
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if not segments.shares_prefixes:
        offsets = Offsets(segments.cu_seqlens, segments.cu_seqlens, segments.max_seqlen, segments.max_seqlen)
        return call(query, key, value, offsets, terms)[..., :value_size]

    def attend(queries: Tensor, keys: Tensor, values: Tensor, index: Tensor, offsets: Offsets) -> Tensor:
        return call(queries, keys[index].to(queries.dtype), values[index].to(queries.dtype), offsets, terms)

    groups = segments.derived(("groups", terms.window), lambda: _groups(segments, terms.window))
    # Gathering from fp32 makes the branches' gradients add up in fp32.
    key, value = key.float(), value.float()
    if len(groups) == 1:
        return attend(query, key, value, *groups[0][1:])[..., :value_size]
    # Gathered keys are made again in the backward pass, so only one group's exist at a time.
    parts = [
        checkpoint(attend, queries, key, value, index, offsets, use_reentrant=False)
        for queries, (_, index, offsets) in zip(query.split([count for count, _, _ in groups]), groups, strict=True)
    ]
    return torch.cat(parts)[..., :value_size]


def _groups(segments: Segments, window: int | None) -> list[tuple[int, Tensor, Offsets]]:
    """Runs of segments, each with its count of queries, the index of its keys and its offsets."""
    runs: list[list[tuple[int, NDArray[np.int64]]]] = []
    room = 0
    for segment, length in enumerate(np.diff(segments.offsets).tolist()):
        keys = segments.keys_of(segment)
        if window is not None:
            keys = keys[-(length + window - 1) :]
        if len(keys) > room:
            runs.append([])
            room = GATHER_BOUND * segments.offsets[-1]
        runs[-1].append((length, keys))
        room -= len(keys)

    def running_total(counts: list[int]) -> Tensor:
        return segments.on_device(np.cumsum([0, *counts], dtype=np.int32))

    groups = []
    for run in runs:
        query_counts, key_counts = [length for length, _ in run], [len(keys) for _, keys in run]
        offsets = Offsets(running_total(query_counts), running_total(key_counts), max(query_counts), max(key_counts))
        groups.append((sum(query_counts), segments.on_device(np.concatenate([keys for _, keys in run])), offsets))
    return groups
