"""The attention kernel alone, on made-up inputs, against plain attention in fp32.

A whole model's tolerance in half precision follows that model's rounding error. This one is the same for all.
It needs two heads of one layer, so it can afford the run's longest sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sft_app.model.attention.backends import Backend
from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.replay import device_of
from sft_app.model.checks.verdict import Check
from sft_app.model.packed_lm import PackedLM
from sft_app.model.patches.less_work import PrefixesInPlace
from sft_app.model.traits import head_sizes, sliding_windows
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import pack_samples

# For the worst run of neighbouring tokens. A single token's rounding is less even, so it may be off by more.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_RUN_TOKENS, _TOKEN_SLACK = 16, 3
_QUERY_HEADS = 2  # on one key head
# Softmax ignores what is added to every score. At this size fp32 still resolves 6e-5, fp16 0.5 and bf16 4.
_LARGE_SCORE = 600.0
_SOFTCAP = 5.0  # low enough to change the scores of these inputs
_BLOCK_ROWS = 128
# Kernels cut samples into tiles of these sizes, and some switch to other code above one of them.
_TILES = (64, 128, 256, 512)
_MOST_FILLERS = 32


@dataclass(frozen=True)
class RunLengths:
    longest: int  # the longest sample's tokens
    pack: int  # the tokens of a micro-batch
    windows: Sequence[int]  # the model's sliding windows


def check_kernel(model: PackedLM, arrays: PackArrays, windows: Sequence[int] | None = None) -> list[Check]:
    """Checks the kernel of the model's current path at each head size, and returns the worst result of each check."""
    found = [_check_at(size, model, arrays, windows) for size in head_sizes(model.text_config) or [64]]
    return [max(checks, key=lambda check: check.value or 0.0) for checks in zip(*found, strict=True)]


def _check_at(size: int, model: PackedLM, arrays: PackArrays, windows: Sequence[int] | None) -> list[Check]:
    """Checks one head size with no window, and with each window that a sample exceeds."""
    longest, features = int(arrays.position_ids.max()) + 1, model.switch.attention_needs.features
    windows = sliding_windows(model.text_config) if windows is None else windows
    plain = AttentionTerms(size**-0.5)
    sinks = torch.arange(1.0, _QUERY_HEADS + 1, device=device_of(model)) if "sinks" in features else None
    terms = replace(plain, softcap=_SOFTCAP if "softcap" in features else None, sinks=sinks)
    variants = [terms, *(replace(terms, window=window) for window in windows if window < longest)]
    checks = [max((_compare(model, arrays, variant) for variant in variants), key=lambda check: check.value or 0.0)]
    if model.dtype != torch.float32:
        cause = f"the {model.attention} kernel rounds its scores to half precision"
        checks.append(replace(_compare(model, arrays, plain, _LARGE_SCORE), name="large scores", cause=cause))
    return checks


def full_length_pack(lengths: RunLengths, *, share: bool, hold: bool = False) -> PackArrays:
    """The longest sample, those that end on either side of a tile's edge, and others that fill the micro-batch."""
    longest = lengths.longest
    sizes = [min(7, longest), longest, *(size for tile in _TILES for size in (tile, tile + 1) if size < longest)]
    for size in np.random.default_rng(0).integers(2, longest + 1, _MOST_FILLERS).tolist():
        if sum(sizes) + size <= lengths.pack:
            sizes.append(size)
    # Each sample forks off the common prefix at another depth, and a few just before the end of the longest.
    forks = [(size, size * 2 // 3) for size in sizes]
    forks += [(longest, longest - branch) for branch in (1, 5, 17) if share and branch < longest]
    samples = [
        (f"probe:{number}", np.where(np.arange(size) < fork, 0, number), np.ones(size, dtype=bool))
        for number, (size, fork) in enumerate(forks, 1)
    ]
    arrays = pack_samples(samples, share_prefixes=share, min_run=1)
    chain = int(np.argmin(np.append(arrays.parents == np.arange(len(arrays.parents)) - 1, False)))
    ends = arrays.cu_seqlens[:chain]  # of the segments that the first sample shares
    return replace(arrays, held=int(ends[ends <= longest // 2].max())) if hold else arrays


def _compare(model: PackedLM, arrays: PackArrays, terms: AttentionTerms, added_score: float = 0.0) -> Check:
    """Compares the kernel's output and, if gradients are enabled, its three gradients with plain attention's."""
    backend, device, tolerance = model.path.attention, device_of(model), _TOLERANCES[model.dtype]
    assert isinstance(backend, Backend)
    *inputs, direction = (tensor.to(model.dtype) for tensor in _inputs(arrays, terms, device))
    for tensor in inputs:
        tensor.requires_grad_(torch.is_grad_enabled())
    # Queries and keys have one more component, which is constant. Only the kernel gets it.
    query, key = (torch.nn.functional.pad(t, (0, 1), value=(added_score / terms.scale) ** 0.5) for t in inputs[:2])
    segments = Segments(PackedBatch.from_arrays(arrays).to(device), in_place=PrefixesInPlace in model.path.patches)
    held = arrays.held  # these tokens have no query, and so no output to compare
    out = torch.nn.functional.pad(backend.kernel(query[held:], key, inputs[2], segments, terms), (0, 0, 0, 0, held, 0))
    direction[:held] = 0
    found = [out.detach(), *(torch.autograd.grad(out, inputs, direction) if torch.is_grad_enabled() else ())]
    wanted = _reference([tensor.detach().float() for tensor in inputs], direction.float(), arrays, terms)
    wanted[0][:held] = 0
    samples = [arrays.sample_positions(sample) for sample in range(len(arrays.sample_ids))]
    unpadded = torch.from_numpy(np.unique(np.concatenate(samples))).to(device)
    errors = [_error(ours[unpadded], exact[unpadded]) for ours, exact in zip(found, wanted, strict=False)]
    cause = f"a wrong {'backward' if errors[0] <= tolerance else 'forward'} pass in the {model.attention} kernel"
    worst = max(errors)
    finding = f"error {worst:.1e}" + (f" with a window of {terms.window}" if terms.window else "")
    return Check("kernel alone", worst <= tolerance, finding, cause, value=worst, tolerance=tolerance)


def _inputs(arrays: PackArrays, terms: AttentionTerms, device: torch.device) -> list[Tensor]:
    """Queries, keys, values and the output's gradient.

    Among thousands of random keys, one too many or too few would be lost in rounding. So each query points at the
    keys on both sides of both ends of what it may see.
    """
    tokens, size, generator = len(arrays.input_ids), round(terms.scale**-2), torch.Generator(device).manual_seed(0)
    shapes = (_QUERY_HEADS, size - 1), (1, size - 1), (1, size), (_QUERY_HEADS, size)
    query, key, value, direction = (torch.randn(tokens, *shape, generator=generator, device=device) for shape in shapes)
    oldest, outside, previous, visible = np.ones((4, tokens), dtype=np.int64)
    for sample in range(len(arrays.sample_ids)):
        positions = arrays.sample_positions(sample)
        first = (np.arange(len(positions)) + 1 - (terms.window or len(positions))).clip(min=0)
        before = np.concatenate([positions[:1] - 1, positions[:-1]])
        oldest[positions], outside[positions], previous[positions] = positions[first], before[first], before
        visible[positions] = np.arange(len(positions)) + 1 - first
    key = key.sign()
    far = key[torch.from_numpy(oldest).to(device)] + key[torch.from_numpy(outside).to(device)]
    near = key[torch.from_numpy(previous).to(device)] + key + key.roll(-1, 0)
    # With this score, one key adds about as much to the output as all the others together.
    score = torch.from_numpy(1 + np.log(visible) / 2).to(device, torch.float32)[:, None, None]
    return [query / 2 + score * terms.scale * torch.cat([far, near], dim=1), key, value, direction]


@torch.enable_grad()
def _reference(inputs: list[Tensor], direction: Tensor, arrays: PackArrays, terms: AttentionTerms) -> list[Tensor]:
    """The output and the three gradients, a block of queries at a time, so that memory is linear in the length."""
    out, gradients = torch.empty_like(direction), [torch.zeros_like(tensor) for tensor in inputs]
    is_done = np.zeros(len(out), dtype=bool)  # a shared prefix is computed once
    for sample in range(len(arrays.sample_ids)):
        on_host = arrays.sample_positions(sample)
        positions = torch.from_numpy(on_host).to(out.device)
        for start in range(int(is_done[on_host].sum()), len(positions), _BLOCK_ROWS):
            first = max(0, start + 1 - terms.window) if terms.window else 0
            rows, keys = positions[start : start + _BLOCK_ROWS], positions[first : start + _BLOCK_ROWS]
            indexes = rows, keys, keys
            parts = [tensor[index].requires_grad_() for tensor, index in zip(inputs, indexes, strict=True)]
            block = _plain_attention(parts[0], parts[1][:, 0], parts[2][:, 0], terms)
            out[rows] = block.detach()
            found = torch.autograd.grad(block, parts, direction[rows])
            for total, index, gradient in zip(gradients, indexes, found, strict=True):
                total.index_add_(0, index, gradient)
        is_done[on_host] = True
    return [out, *gradients]


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, terms: AttentionTerms) -> Tensor:
    """`query` is (rows, heads, size), and belongs to the last rows of `key` and `value`, which are (keys, size)."""
    earlier = len(key) - len(query)
    seen = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril(earlier)
    if terms.window:
        seen = seen.triu(earlier + 1 - terms.window)
    scores = (query * terms.scale) @ key.T
    if terms.softcap:
        scores = terms.softcap * (scores / terms.softcap).tanh()
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    if terms.sinks is not None:
        scores = torch.cat([scores, terms.sinks[:, None].expand(len(query), -1, 1)], dim=2)
    return scores.softmax(-1)[..., : len(key)] @ value


def _error(found: Tensor, wanted: Tensor) -> float:
    """The worst error, relative to a token's norm or, if that is small, to the mean norm. NaN counts as infinite."""
    errors, sizes = (tensor.flatten(1).square().sum(1) for tensor in (found.float() - wanted, wanted))
    squares = errors / sizes.clamp(min=sizes.mean().clamp(min=torch.finfo().tiny))
    runs = torch.nn.functional.avg_pool1d(squares[None], min(_RUN_TOKENS, len(squares)), stride=1)
    worst = torch.maximum(runs.max().sqrt(), squares.max().sqrt() / _TOKEN_SLACK)
    return float(worst.nan_to_num(nan=torch.inf, posinf=torch.inf))
