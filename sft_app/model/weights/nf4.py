"""4-bit base weights for QLoRA, on the kernels of bitsandbytes.

A matrix is one uint8 parameter: its codes, then an fp32 scale for each block. So FSDP shards the scales with the codes,
and nothing repacks a weight between training and validation, as the layers of bitsandbytes do on some CPUs.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sft_app.errors import InputError
from sft_app.internals.transformers import modules_kept_in_fp32
from sft_app.model.parts import ROUTER_NAMES, plain_name
from sft_app.model.traits import is_fused_experts
from sft_app.model.weights.bnb import import_bitsandbytes
from sft_app.model.weights.experts import compute_with, expert_blocks
from sft_app.model.weights.streaming import layer_matrices, placeholder, set_tensor

SUFFIX = "_nf4"
BLOCK = 64
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK
# Weights in one call: quantizing takes several times their size, and the CUDA kernels count in 32 bits.
_QUANTIZED_AT_ONCE, _DEQUANTIZED_AT_ONCE = 2**22, 2**30
_KNOWN: ContextVar[dict[str, Any] | None] = ContextVar("codes", default=None)


def require_bitsandbytes() -> None:
    if not import_bitsandbytes():  # which registers its operators
        raise InputError("model.quantize=nf4 needs bitsandbytes. Install it with: pip install 'sft-app[qlora]'")


def is_quantized(model: Any, name: str, skipped: Sequence[str]) -> bool:
    """Whether a layer's matrix gets quantized. Routers do not, nor what a quantized checkpoint has `skipped`."""
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    weight = getattr(module, leaf)
    if weight.numel() % BLOCK or any(f".{part}." in f".{owner}." for part in (*skipped, *ROUTER_NAMES)):
        return False
    return type(module) is nn.Linear or (is_fused_experts(module) and weight.ndim == 3)


def quantize(weight: Any) -> Tensor:
    """Quantizes on the GPU, if this process uses one. The result is on the host."""
    if state := getattr(weight, "quant_state", None):
        if state.blocksize % BLOCK:
            raise InputError(f"This checkpoint has blocks of {state.blocksize} weights. Use its unquantized version.")
        codes, scales = [weight.data], [_scales(state).repeat_interleave(state.blocksize // BLOCK)]
        scales[0] = scales[0][: math.prod(state.shape) // BLOCK]
    else:
        parts = weight.detach().reshape(-1, BLOCK).split(_QUANTIZED_AT_ONCE // BLOCK)
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        codes, scales = map(list, zip(*(_quantize_blocks(part.to(device).float()) for part in parts), strict=True))
    return torch.cat([part.flatten().view(torch.uint8) for part in (*codes, *scales)]).cpu()


def _quantize_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """What bitsandbytes gives on a CPU. Its CUDA kernel may round otherwise, and an export needs training's codes."""
    from bitsandbytes.functional import get_4bit_type

    levels, scales = get_4bit_type("nf4", device=blocks.device), blocks.abs().amax(1)
    scaled = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
    codes = torch.bucketize(scaled.flatten(), (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)
    return codes[::2] << 4 | codes[1::2], scales


@contextmanager
def reusing_codes(model: nn.Module | None) -> Iterator[None]:
    """Inside, loading the base model reuses the codes of `model`, unless they are sharded."""
    weights = ((plain_name(name), weight) for name, weight in (model.named_parameters() if model else ()))
    token = _KNOWN.set(
        {name: weight for name, weight in weights if name.endswith(SUFFIX) and type(weight) is nn.Parameter}
    )
    try:
        yield
    finally:
        _KNOWN.reset(token)


def codes_of(name: str, weight: Any) -> Tensor:
    known = (_KNOWN.get() or {}).get(name + SUFFIX)
    return quantize(weight) if known is None else known.detach().cpu()


def _scales(state: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_blockwise

    scales: Tensor = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    return scales.float()


@torch.library.custom_op("sft_app::dequantize_nf4", mutates_args=())
def dequantize(stored: Tensor, shape: Sequence[int], dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
    """`after` is not read. It keeps the compiler from reusing the forward pass's result in the backward pass."""
    count, most = math.prod(shape), _DEQUANTIZED_AT_ONCE
    codes, scales = stored[: count // 2].split(most // 2), stored[count // 2 :].view(torch.float32).split(most // BLOCK)
    parts = [
        torch.ops.bitsandbytes.dequantize_4bit(part[:, None], scale, BLOCK, "nf4", (len(scale), BLOCK), dtype)
        for part, scale in zip(codes, scales, strict=True)
    ]
    result: Tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
    return result.view(*shape)


@dequantize.register_fake
def _(stored: Tensor, shape: Sequence[int], dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
    return stored.new_empty(shape, dtype=dtype)


class Nf4Linear(nn.Linear):
    weight_nf4: Tensor
    nf4_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantized matrix, for code that reads a layer's weight, as DoRA and some mixers do."""
        weight: Tensor = dequantize(self.weight_nf4, (self.out_features, self.in_features), self.nf4_dtype)
        return weight

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        result: Tensor = _Product.apply(input, self.weight_nf4, (self.out_features, self.in_features))  # type: ignore[no-untyped-call]
        return result if self.bias is None else result + self.bias.to(result.dtype)


class _Product(torch.autograd.Function):
    """Keeps the codes for the backward pass, and not the matrix."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stored: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(stored)
        ctx.shape = shape
        return functional.linear(inputs, dequantize(stored, shape, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ dequantize(ctx.saved_tensors[0], ctx.shape, grad.dtype, grad[..., :0]), None, None


def attach_codes(model: Any, codes: dict[str, Tensor], skipped: Sequence[str]) -> None:
    """Registers the codes beside the placeholder matrices. Sharded and empty models get placeholder codes."""
    for name, shape in layer_matrices(model).items():
        if is_quantized(model, name, skipped):
            owner, _, leaf = name.rpartition(".")
            module, size = model.get_submodule(owner), (int(shape.numel() * BYTES_PER_WEIGHT),)
            matrix = getattr(module, leaf)
            stored = codes.pop(name + SUFFIX, placeholder(size, torch.uint8).to(matrix.device))
            module.register_parameter(leaf + SUFFIX, nn.Parameter(stored, requires_grad=False))
            module.nf4_shapes, module.nf4_dtype = getattr(module, "nf4_shapes", {}) | {leaf: shape}, matrix.dtype


def compute_from_codes(model: Any, *, experts: bool = True) -> None:
    """Drops the placeholder matrices. For experts, peft has to come first, as it wraps only what is a parameter."""
    for module in model.modules():
        if type(module) is nn.Linear and "nf4_shapes" in vars(module):
            del module.weight
            module.__class__ = Nf4Linear
    for block, fused in expert_blocks(model) if experts else ():
        if shapes := vars(fused).get("nf4_shapes"):
            for name in shapes:
                delattr(fused, name)
            compute_with(block, _dequantized_experts, recompute=True)  # or every layer would keep a 16-bit copy


def _dequantized_experts(experts: Any) -> dict[str, Tensor]:
    shapes, dtype = experts.nf4_shapes, experts.nf4_dtype
    return {name: dequantize(getattr(experts, name + SUFFIX), shape, dtype) for name, shape in shapes.items()}


def in_floats(weight: Any) -> Tensor:
    """A checkpoint's matrix, dequantized if bitsandbytes had quantized it."""
    from_state = getattr(weight, "quant_state", None)
    if from_state:
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, from_state).float()
    result: Tensor = weight
    return result


def copy_stored_weights(model: Any, stored: Any) -> None:
    """Fills the empty, plain `model` from `stored`, which transformers read with the layers of bitsandbytes."""
    matrices = layer_matrices(model)
    for name, source in stored.named_parameters(remove_duplicate=False):
        is_coded = name in matrices and hasattr(source, "quant_state")
        weight: Any = nn.Parameter(placeholder(matrices[name], torch.float32) if is_coded else in_floats(source))
        if is_coded:
            weight.stored = source  # for `hand_over`
        set_tensor(model, name, weight)
    for name in dict(model.named_buffers(remove_duplicate=False)):
        set_tensor(model, name, stored.get_buffer(name))
    model.tie_weights()


def cast_the_rest(model: Any, dtype: torch.dtype) -> None:
    """Casts the unquantized weights, which were read in fp32, to `dtype`."""
    in_fp32 = "|".join(modules_kept_in_fp32(model) or ["(?!)"])
    for name, weight in model.named_parameters():
        values = in_floats(vars(weight).pop("stored")) if "stored" in vars(weight) else weight.data
        if not any(values.stride()):
            weight.data = values.as_strided((), ()).to(dtype).expand(values.shape)
        elif not re.search(in_fp32, name):
            weight.data = values.to(dtype)
    model.config.dtype = dtype
