"""Hands the sample boundaries to the kernels of fla, causal-conv1d and mamba-ssm.

They are called directly, because the wrappers of transformers drop a keyword that a kernel does not name.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from sft_app.model.attention.segments import Segments
from sft_app.model.mixers import states
from sft_app.model.mixers.finding import CONVOLUTION, DELTA_RULE, KIMI_DELTA_RULE, MAMBA2

Function = Callable[..., Any]


def _convolve(
    kernel: Function,
    original: Function,
    segments: Segments,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    channels, width = weight.shape
    if segments.shares_prefixes or kwargs.get("dilation", 1) != 1 or channels % 8 or not 2 <= width <= 4:
        return states.convolve(original, segments, inputs, weight, bias, **kwargs)
    channels_last = inputs.mT.contiguous().mT  # the only layout in which the kernel takes `seq_idx`
    return kernel(channels_last, weight, bias, seq_idx=_segment_ids(segments), activation=kwargs.get("activation"))


def _delta_rule(
    kernel: Function, _original: Function, segments: Segments, *heads: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    def scan(call: states.Call, parts: list[Tensor], first: Tensor | None) -> Any:
        ours = dict(zip(("cu_seqlens", "cu_seqlens_cpu"), call.cu_seqlens or (), strict=True))
        arguments = kwargs | ours | {"initial_state": first, "output_final_state": call.keeps_states}
        return kernel(*parts[:3], g=parts[3], beta=parts[4], **_named_by(kernel, arguments))

    return states.scan_tree(scan, segments, (*heads, g, beta), varlen=True), None


def _mamba2(kernel: Function, original: Function, segments: Segments, *tensors: Tensor, **kwargs: Any) -> Any:
    if segments.shares_prefixes:  # the kernel takes one first state for each row, and not for each segment
        return states.mamba2(original, segments, *tensors, **kwargs)
    return kernel(*tensors, **_named_by(kernel, kwargs | {"seq_idx": _segment_ids(segments)}))


# For each of the model's functions: the kernel's module and name, its keyword for boundaries, and how it is called.
_KERNELS: dict[str, tuple[str, str, str, Function]] = {
    CONVOLUTION: ("causal_conv1d", "causal_conv1d_fn", "seq_idx", _convolve),
    DELTA_RULE: ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule", "cu_seqlens", _delta_rule),
    KIMI_DELTA_RULE: ("fla.ops.kda", "chunk_kda", "cu_seqlens", _delta_rule),
    MAMBA2: ("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined", "seq_idx", _mamba2),
}


def runs_kernels(device_type: str) -> bool:
    return device_type == "cuda"


def installed_kernel(name: str) -> Function | None:
    """The kernel for the model's function `name`, with the signature of the functions in `states`."""
    module, function, keyword, call = _KERNELS[name]
    try:
        kernel = getattr(importlib.import_module(module), function)
    except Exception:  # a build for another version of torch fails in many ways
        return None
    return partial(call, kernel) if keyword in _keywords(kernel) else None


@cache
def _keywords(kernel: Function) -> frozenset[str]:
    return frozenset(inspect.signature(kernel).parameters)


def _named_by(kernel: Function, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that `kernel` takes. Models also pass along those that are meant for other layers."""
    return {name: value for name, value in arguments.items() if name in _keywords(kernel)}


def _segment_ids(segments: Segments) -> Tensor:
    def build() -> Tensor:
        lengths = np.diff(segments.offsets)
        return segments.on_device(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None])

    return segments.derived("segment ids", build)
