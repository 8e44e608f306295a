"""The attention kernel alone, on random inputs, against torch's plain attention in fp32.

A whole model's tolerance can be wide in half precision, most of all with experts. This one never is.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sft_app.audit.replay import device_of
from sft_app.audit.verdict import Check
from sft_app.model.attention.segments import AttentionTerms, Segments
from sft_app.model.batch import PackedBatch
from sft_app.model.packed_lm import PackedLM
from sft_app.model.traits import head_size, setting
from sft_app.packing.arrays import PackArrays

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_HEADS = (2, 1, 1)  # of queries, keys and values


def check_kernel(model: PackedLM, arrays: PackArrays) -> Check:
    device, size = device_of(model), head_size(model.text_config) or 64
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(len(arrays.input_ids), heads, size, generator=generator).to(device, model.dtype) for heads in _HEADS
    ]
    exact = [tensor.to(torch.float32, copy=True) for tensor in inputs]
    for tensor in (*inputs, *exact):
        tensor.requires_grad_(torch.is_grad_enabled())
    terms = AttentionTerms(size**-0.5, setting(model.text_config, "sliding_window") or None)
    query, key, value = inputs
    out = model.backend.kernel(query, key, value, Segments(PackedBatch.from_arrays(arrays).to(device)), terms)

    places = [torch.from_numpy(arrays.sample_positions(index)).to(device) for index in range(len(arrays.sample_ids))]
    found = out.float()[torch.cat(places)]
    wanted = torch.cat([_alone(*(tensor[own] for tensor in exact), window=terms.window) for own in places])
    pairs = [(found, wanted)]
    if torch.is_grad_enabled():
        direction = torch.randn(wanted.shape, generator=generator).to(device)
        pairs += zip(
            torch.autograd.grad(found, inputs, direction), torch.autograd.grad(wanted, exact, direction), strict=True
        )
    errors = torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in pairs]).detach()
    error, tolerance = float(errors.max()), _TOLERANCES[model.dtype]
    cause = f"a wrong {'backward' if errors[0] <= tolerance else 'forward'} pass in the {model.attention} kernel"
    return Check("kernel alone", error <= tolerance, f"error {error:.1e}", cause, value=error, tolerance=tolerance)


def _alone(query: Tensor, key: Tensor, value: Tensor, *, window: int | None) -> Tensor:
    seen = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).tril()
    if window:
        seen = seen.triu(1 - window)
    by_head = [tensor.transpose(0, 1).expand(_HEADS[0], -1, -1)[None] for tensor in (query, key, value)]
    return scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], seen)[0].transpose(0, 1)
