"""The attention kernel alone, on random inputs, against torch's plain attention in fp32.

A whole model's tolerance in half precision follows its own rounding error. This one is the same for every model.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from sft_app.model.attention.backends import Backend
from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.replay import device_of
from sft_app.model.checks.verdict import Check
from sft_app.model.packed_lm import PackedLM
from sft_app.model.traits import head_size, setting
from sft_app.packing.arrays import PackArrays

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_HEADS = (2, 1, 1)  # of queries, keys and values
# Softmax ignores what is added to every score. At this size fp32 still resolves 6e-5, fp16 0.5 and bf16 4.
_LARGE_SCORE = 600.0
_BLOCK_ROWS = 512


def check_kernel(model: PackedLM, arrays: PackArrays) -> list[Check]:
    """The kernel of the model's current path."""
    tolerance = _TOLERANCES[model.dtype]
    errors = _errors(model, arrays, added_score=0.0)
    cause = f"a wrong {'backward' if errors[0] <= tolerance else 'forward'} pass in the {model.attention} kernel"
    found = [("kernel alone", float(errors.max()), cause)]
    if model.dtype != torch.float32:
        cause = f"the {model.attention} kernel rounds its scores to half precision"
        found.append(("large scores", float(_errors(model, arrays, added_score=_LARGE_SCORE).max()), cause))
    return [
        Check(name, error <= tolerance, f"error {error:.1e}", cause, value=error, tolerance=tolerance)
        for name, error, cause in found
    ]


def _errors(model: PackedLM, arrays: PackArrays, *, added_score: float) -> Tensor:
    """Relative errors of the output and, where gradients are enabled, of the three gradients."""
    backend, device, size = model.path.attention, device_of(model), head_size(model.text_config) or 64
    assert isinstance(backend, Backend)
    terms = AttentionTerms(size**-0.5, setting(model.text_config, "sliding_window") or None)
    generator, tokens = torch.Generator().manual_seed(0), len(arrays.input_ids)
    # Queries and keys have one more component, which is constant. Only the kernel gets it.
    inputs = [
        torch.randn(tokens, heads, width, generator=generator).to(device, model.dtype)
        for heads, width in zip(_HEADS, (size - 1, size - 1, size), strict=True)
    ]
    exact = [tensor.to(torch.float32, copy=True) for tensor in inputs]
    for tensor in (*inputs, *exact):
        tensor.requires_grad_(torch.is_grad_enabled())
    query, key = (torch.nn.functional.pad(t, (0, 1), value=(added_score / terms.scale) ** 0.5) for t in inputs[:2])
    out = backend.kernel(query, key, inputs[2], Segments(PackedBatch.from_arrays(arrays).to(device)), terms)

    # A sample's last segment and those before it, once each: a shared prefix is not compared again for every branch.
    found, wanted, is_done = [], [], torch.zeros(tokens, dtype=torch.bool)
    for index in range(len(arrays.sample_ids)):
        own = torch.from_numpy(arrays.sample_positions(index))
        for start in range(int(is_done[own].sum()), len(own), _BLOCK_ROWS):
            keys = own[: start + _BLOCK_ROWS].to(device)
            found.append(out[keys[start:]].float())
            wanted.append(checkpoint(_plain_attention, *exact, keys, start, terms, use_reentrant=False))
        is_done[own] = True
    pairs = [(torch.cat(found), torch.cat(wanted))]
    if torch.is_grad_enabled():
        ours, plain = pairs[0]
        direction = torch.randn(plain.shape, generator=generator).to(device)
        gradients = torch.autograd.grad(ours, inputs, direction), torch.autograd.grad(plain, exact, direction)
        pairs += zip(*gradients, strict=True)
    return torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in pairs]).detach()


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, start: int, terms: AttentionTerms
) -> Tensor:
    """`positions` are those of one sample, and its queries from `start` on are computed."""
    seen = torch.ones(len(positions) - start, len(positions), dtype=torch.bool, device=query.device).tril(start)
    if terms.window:
        seen = seen.triu(start + 1 - terms.window)
    parts = (query[positions[start:]], key[positions], value[positions])
    by_head = [tensor.transpose(0, 1).expand(_HEADS[0], -1, -1)[None] for tensor in parts]
    return scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], seen, scale=terms.scale)[0].transpose(0, 1)
