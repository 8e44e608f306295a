"""The CUDA varlen kernels: FlashAttention 2, 3 and 4, and torch's `varlen_attn`.

All of them align the causal mask bottom-right when a segment has more keys than queries. A branch of a shared prefix
can therefore be a plain segment whose keys begin with a copy of the prefix's. `in_place` avoids the large copies.
"""

import importlib
import inspect
from collections.abc import Callable, Sequence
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
CAUSAL, UNMASKED = (-1, 0), (-1, -1)  # as windows of torch's kernel


@dataclass(frozen=True)
class Offsets:
    queries: Tensor
    keys: Tensor
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, segments: Segments, query_counts: list[int], key_counts: list[int]) -> "Offsets":
        queries, keys = (segments.on_device(np.cumsum([0, *n], dtype=np.int32)) for n in (query_counts, key_counts))
        return cls(queries, keys, max(query_counts), max(key_counts))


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


def with_torch_heads(query: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
    """Keys and values as torch's kernel takes them."""
    return tensors if _torch_has_gqa() else [t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in tensors]


def torch_call(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, terms: AttentionTerms) -> Tensor:
    key, value = with_torch_heads(query, key, value)
    if terms.sinks is None:
        out: Tensor = _torch_kernel(query, key, value, offsets, terms.scale, _window(terms, CAUSAL))
    else:
        out = _WithSinks.apply(query, key, value, terms.sinks, offsets, terms)  # type: ignore[no-untyped-call]
    return out


def _torch_kernel(
    query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float, window: tuple[int, int], **options: Any
) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    options |= {"enable_gqa": True} if _torch_has_gqa() else {}
    lengths = offsets.queries, offsets.keys, offsets.max_queries, offsets.max_keys
    return varlen_attn(query, key, value, *lengths, scale=scale, window_size=window, **options)


def torch_forward(
    query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float, window: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of the scores as (heads, tokens)."""
    from torch.nn.attention.varlen import AuxRequest

    out, total = _torch_kernel(query, key, value, offsets, scale, window, return_aux=AuxRequest(lse=True))
    return out, total


def torch_backward(tensors: Sequence[Tensor], offsets: Offsets, scale: float, window: tuple[int, int]) -> Any:
    """`tensors` are the result's gradient, the query, key and value, the result, and its log-sum-exp."""
    lengths = offsets.queries, offsets.keys, offsets.max_queries, offsets.max_keys
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=tensors[0].device)
    return varlen_attention_backward(*tensors, *lengths, window == CAUSAL, no_dropout, scale, [*window])


def sink_gradient(sinks: Tensor, total: Tensor, grad: Tensor, out: Tensor) -> Tensor:
    return -((sinks[:, None] - total).exp() * (grad.to(total.dtype) * out).sum(-1).T).sum(1)


class _WithSinks(torch.autograd.Function):
    """A sink is one more term in the softmax's sum, so it only rescales the kernel's output and its log-sum-exp.

    The kernel's backward pass makes the attention weights again from those two, and so gets the ones with the sink.
    Autograd cannot do this: torch drops the gradient of the log-sum-exp.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, offsets: Offsets, terms: AttentionTerms
    ) -> Tensor:
        out, without = torch_forward(query, key, value, offsets, terms.scale, _window(terms, CAUSAL))
        total = torch.logaddexp(without, sinks.to(without.dtype)[:, None])  # (heads, tokens)
        result: Tensor = (out * (without - total).exp().T[..., None]).to(out.dtype).contiguous()
        ctx.save_for_backward(query, key, value, result, total, sinks)
        ctx.offsets, ctx.terms = offsets, terms
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, total, sinks = ctx.saved_tensors
        inputs = grad.contiguous(), *tensors, out, total
        gradients = torch_backward(inputs, ctx.offsets, ctx.terms.scale, _window(ctx.terms, CAUSAL))
        return *gradients, sink_gradient(sinks, total, grad, out), None, None


def in_kernel_layout(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if value.shape[2] < query.shape[2]:  # the kernels want one head size; latent attention has two
        value = torch.nn.functional.pad(value, (0, query.shape[2] - value.shape[2]))
    return query.contiguous(), key.contiguous(), value.contiguous()


def varlen_attention(
    call: VarlenCall, query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms
) -> Tensor:
    value_size = value.shape[2]
    query, key, value = in_kernel_layout(query, key, value)
    if not segments.shares_prefixes:
        offsets = Offsets(segments.cu_seqlens, segments.cu_seqlens, segments.max_seqlen, segments.max_seqlen)
        return call(query, key, value, offsets, terms)[..., :value_size]

    def attend(queries: Tensor, keys: Tensor, values: Tensor, index: Tensor, offsets: Offsets) -> Tensor:
        return call(queries, keys[index].to(queries.dtype), values[index].to(queries.dtype), offsets, terms)

    groups = segments.derived(("groups", terms.window), lambda: key_groups(segments, terms.window))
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


def key_groups(
    segments: Segments, window: int | None, without: NDArray[np.bool_] | None = None
) -> list[tuple[int, Tensor, Offsets]]:
    """Runs of segments, each with its count of queries, the index of its keys and its offsets.

    `without` marks the tokens that no later segment gets as keys.
    """
    runs: list[list[tuple[int, NDArray[np.int64]]]] = []
    room = 0
    for segment, length in enumerate(np.diff(segments.offsets).tolist()):
        if (start := segments.offsets[segment]) < segments.held:
            continue
        keys = segments.keys_of(segment)
        if without is not None:
            keys = keys[~without[keys] | (keys >= start)]
        if window is not None:
            keys = keys[-(length + window - 1) :]
        if len(keys) > room:
            runs.append([])
            room = GATHER_BOUND * segments.offsets[-1]
        runs[-1].append((length, keys))
        room -= len(keys)

    groups = []
    for run in runs:
        query_counts, key_counts = [length for length, _ in run], [len(keys) for _, keys in run]
        index = segments.on_device(np.concatenate([keys for _, keys in run]))
        groups.append((sum(query_counts), index, Offsets.of(segments, query_counts, key_counts)))
    return groups
