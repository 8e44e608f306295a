"""Each attention back end, forward and backward, against dense attention in fp64 on one sample at a time."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from qualify.context import Context, NotRun, require
from qualify.machine import BF16, FP16
from qualify.models import LARGE_COMPONENT
from qualify.processes import ChildError
from qualify.results import FAILED, NOT_RUN, CheckResult
from qualify.small_runs import PRECISION_NAMES, backend
from sft_app.model.attention.segments import AttentionTerms, Kernel, Segments
from sft_app.model.batch import PackedBatch
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import pack_samples

DTYPES = {BF16: torch.bfloat16, FP16: torch.float16}
# The worst token may be off by so many steps of the number format. Correct kernels stay under two.
_ROUNDING_STEPS = 4
# Large scores add so many steps of fp32 at their size: about 6 on a CPU, and tensor cores round their sums worse.
_SCORE_STEPS = 32


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...]
    heads: tuple[int, int, int]  # query heads, key heads, and their size
    prefix: int = 0
    window: int | None = None
    large_scores: bool = False
    sinks: bool = False
    in_place: bool = False  # the prefix is also held, so it has no queries


def cases(on_gpu: bool) -> dict[str, Case]:
    heads = (28, 4, 128) if on_gpu else (4, 2, 16)  # Qwen2.5-7B's
    lengths, prefix, window = ((7, 1500, 2, 96, 513), 600, 50) if on_gpu else ((7, 150, 2, 33), 40, 10)
    branches = (prefix + 13,) * 9 + (prefix * 3 // 2,)
    return {
        "plain": Case(lengths, heads),
        "window": Case(lengths, heads, window=window),
        "shared prefixes": Case(branches, heads, prefix),
        "shared prefixes, window": Case(branches, heads, prefix, window),
        "held prefix, in place": Case(branches, heads, prefix, in_place=True),
        "held prefix, in place, sinks": Case(branches, heads, prefix, sinks=True, in_place=True),
        "large scores": Case(lengths, heads, large_scores=True),
        "sinks": Case(lengths, heads, sinks=True),
        "sinks, shared prefixes, window": Case(branches, heads, prefix, window, sinks=True),
    }


def run(context: Context) -> None:
    for name in ("flash", "varlen", "portable"):
        try:
            context.call(_check_backend, context, name)  # a CUDA error spoils its whole process
        except ChildError as error:
            context.record(CheckResult(name, FAILED, str(error)))


def _check_backend(context: Context, name: str) -> None:
    for precision, dtype in DTYPES.items():
        title = f"{name}, {PRECISION_NAMES[precision]}"
        try:
            chosen = backend(context, name, precision)
        except NotRun as reason:
            context.record(CheckResult(title, NOT_RUN, str(reason)))
            continue
        for case_name, case in cases(context.machine.cards > 0).items():
            if case.sinks and "sinks" not in chosen.features:
                continue
            with context.check(f"{title}, {case_name}") as check:
                compare(check, chosen.kernel, case, dtype, context.machine.device)
                check.detail += f"; {chosen.label}"


def compare(check: CheckResult, kernel: Kernel, case: Case, dtype: torch.dtype, device: str) -> None:
    query_heads, key_heads, size = case.heads
    arrays, terms = _pack(case), AttentionTerms(size**-0.5, case.window)
    generator = torch.Generator().manual_seed(0)
    query, key, value, incoming = (
        torch.randn(len(arrays.input_ids), heads, size, generator=generator).to(device, dtype)
        for heads in (query_heads, key_heads, key_heads, query_heads)
    )
    tolerance = _ROUNDING_STEPS * torch.finfo(dtype).eps
    if case.large_scores:
        query[..., 0] = key[..., 0] = LARGE_COMPONENT
        tolerance += _SCORE_STEPS * torch.finfo(torch.float32).eps * LARGE_COMPONENT**2 * terms.scale

    sinks = [2 + 2 * torch.randn(query_heads, generator=generator).to(device)] * case.sinks
    ours = [tensor.clone().requires_grad_() for tensor in (query, key, value, *sinks)]
    held = case.prefix * case.in_place
    segments = Segments(PackedBatch.from_arrays(replace(arrays, held=held)).to(device), in_place=case.in_place)
    out, incoming = (
        kernel(ours[0][held:], ours[1], ours[2], segments, replace(terms, sinks=ours[3] if sinks else None)),
        incoming[held:],
    )
    found = [out.detach(), *torch.autograd.grad(out, ours, incoming)]
    exact = [tensor.double().requires_grad_() for tensor in (query, key, value, *sinks)]
    out = _dense(exact[0], exact[1], exact[2], arrays, replace(terms, sinks=exact[3] if sinks else None))[held:]
    wanted = [out.detach(), *torch.autograd.grad(out, exact, incoming.double())]
    for tensors in (found, wanted) if sinks else ():
        tensors[4] = tensors[4][None]
    if case.large_scores:
        for tensors in (found, wanted):
            # Along the constant, dq is rounding noise in any half-precision kernel, and dk would drown out the rest.
            tensors[1][..., 0] = 0
            tensors[2][..., 0] /= LARGE_COMPONENT

    errors = dict(zip(("out", "dq", "dk", "dv", "dsinks"), map(_worst_token_error, found, wanted), strict=False))
    check.figures |= errors | {"tolerance": tolerance}
    check.detail = ", ".join(f"{name} {error:.1e}" for name, error in errors.items()) + f" (limit {tolerance:.1e})"
    require(all(error <= tolerance for error in errors.values()), check.detail)


def _pack(case: Case) -> PackArrays:
    samples = [
        (str(number), [0] * case.prefix + [number + 1] * (length - case.prefix), np.ones(length, dtype=bool))
        for number, length in enumerate(case.lengths)
    ]
    arrays = pack_samples(samples, share_prefixes=case.prefix > 0, min_run=1)
    require(len(arrays.input_ids) == sum(case.lengths) - case.prefix * (len(samples) - 1), "the prefix is not shared")
    return arrays


def _dense(query: Tensor, key: Tensor, value: Tensor, arrays: PackArrays, terms: AttentionTerms) -> Tensor:
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    out = torch.zeros_like(query)
    for sample in range(len(arrays.sample_ids)):
        tokens = torch.from_numpy(arrays.sample_positions(sample)).to(query.device)
        places = torch.arange(len(tokens), device=query.device)
        distance = places[:, None] - places
        hidden = (distance < 0) | (distance >= (terms.window or len(tokens)))
        scores = torch.einsum("qhd,khd->hqk", query[tokens], key[tokens]) * terms.scale
        scores = scores.masked_fill(hidden, -torch.inf)
        if terms.sinks is not None:
            scores = torch.cat([scores, terms.sinks[:, None, None].expand(-1, len(tokens), 1)], dim=2)
        weights = scores.softmax(-1)[..., : len(tokens)]
        out = out.index_copy(0, tokens, torch.einsum("hqk,khd->qhd", weights, value[tokens]))
    return out


def _worst_token_error(found: Tensor, wanted: Tensor) -> float:
    """Relative to the token's own size or, for a token near zero, to the typical one."""
    errors, sizes = ((tensor.flatten(1).square().sum(1).sqrt()) for tensor in (found.double() - wanted, wanted))
    return float((errors / sizes.clamp(min=sizes.square().mean().sqrt())).nan_to_num(nan=torch.inf).max())
