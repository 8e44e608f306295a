"""A quantized checkpoint, seen as the plain one that it stands for.

The arithmetic is that of transformers and of compressed-tensors. It is applied to one stored tensor at a time, and not
through `from_pretrained(dequantize=True)`: that gets ragged FP8 blocks wrong, drops the zero points of experts, has no
AWQ, and skips the draft layers, which an export needs too.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.hub.models import model_folder
from sft_app.internals import private
from sft_app.internals.transformers import dequantize_fp8
from sft_app.model.weights.stored_files import StoredTensors

_LABELS = {"fp8": "FP8", "mxfp8": "MXFP8", "mxfp4": "MXFP4", "compressed-tensors": "compressed-tensors", "awq": "AWQ"}
NF4 = "NF4"
# Scales of activations and of the key-value cache. They serve quantized kernels only.
_FOR_KERNELS = re.compile(r"[._](activation_scale|qscale_act|input_(global_)?scale|input_zero_point)$|\.[qkv]_scale$")
_SCALES = re.compile(r"(_scale_inv|\.weight_(global_)?scale|\.qweight|\.weight_packed)$")

# For each dequantized tensor: the stored ones that it is made of, and a function of those, by name.
Recipes = dict[str, tuple[list[str], Callable[[dict[str, Tensor]], Tensor]]]


def quantization_settings(config: Any) -> dict[str, Any]:
    """The `quantization_config`, or {} for a plain checkpoint. A multimodal one may have it in its text config."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def quantization_label(config: Any) -> str | None:
    """The name of the checkpoint's quantization, if it has one. A kind that cannot be trained raises InputError."""
    if not (settings := quantization_settings(config)):
        return None
    method = settings.get("quant_method", "bitsandbytes")
    if settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4":
        return NF4
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        method = "compressed-tensors with rotated or sparse weights"
    if method == "awq" and (settings.get("bits", 4), str(settings.get("version") or "gemm").lower()) != (4, "gemm"):
        method = "another kind of AWQ than 4-bit GEMM"
    if method not in _LABELS:
        raise InputError(
            f"{config.name_or_path} is quantized with {method}, which cannot be trained. These can: "
            f"{', '.join(_LABELS.values())} and bitsandbytes' NF4. Or use its unquantized checkpoint, with lora=qlora."
        )
    return _LABELS[method]


def is_dequantized(config: Any) -> bool:
    """Whether it is trained in floats, though it is stored otherwise. NF4 is trained as it is."""
    return quantization_label(config) not in (None, NF4)


def require_no_scales(options: ModelConfig, unused: list[str]) -> None:
    """`unused` tensors were not loaded. If scales are among them, the weights beside them came out wrong."""
    if name := next(filter(_SCALES.search, sorted(unused)), None):
        raise InputError(
            f"{options.name} holds {name}, so it is quantized, but its config.json does not say how. "
            "Restore its quantization_config, or use its unquantized checkpoint."
        )


class PlainTensors(Mapping[str, Tensor]):
    """A checkpoint's tensors, with each quantized one in fp32, and without the scales."""

    def __init__(self, options: ModelConfig, config: Any) -> None:
        self._name, self._stored = options.name, StoredTensors(model_folder(options, weights=True))
        label, stored = quantization_label(config), self._stored
        self.dequantized: Recipes = _RECIPES[label](stored, quantization_settings(config)) if label else {}
        parts = {part for sources, _ in self.dequantized.values() for part in sources}
        rest = [name for name in stored if name not in parts and not (label and _FOR_KERNELS.search(name))]
        for name in rest if label else ():
            if _SCALES.search(name) or (name.endswith("weight") and stored.has_one_byte_values(name)):
                raise self._wrong(name, f"its scales or its weights are missing, or are not those of {label}")
        self._names = dict.fromkeys([*rest, *self.dequantized])

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.dequantized:
            return self._stored[name]
        parts, dequantize = self.dequantized[name]
        try:
            return dequantize({part: self._stored[part] for part in parts}).float()
        except (AssertionError, KeyError, RuntimeError, ValueError) as error:
            raise self._wrong(name, str(error).partition("\n")[0]) from error

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def leave_out(self, names: list[str]) -> None:
        for name in names:
            del self._names[name]

    def as_slices(self) -> dict[str, "_Slice"]:
        """A lazy `state_dict` for `from_pretrained`, which reads a tensor by slicing it."""
        return {name: _Slice(self, name) for name in self}

    def _wrong(self, name: str, cause: str) -> InputError:
        return InputError(
            f"{name} of {self._name} cannot be dequantized: {cause}. Fetch it again, or use its unquantized checkpoint."
        )


class _Slice:
    def __init__(self, tensors: PlainTensors, name: str) -> None:
        self._read = partial(tensors.__getitem__, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def _fp8(stored: StoredTensors, settings: dict[str, Any]) -> Recipes:
    recipes: Recipes = {}
    for name in filter(stored.has_one_byte_values, stored):
        owner = name.removesuffix(".weight")
        spellings = (f"{name}_scale_inv", f"{name}_scale", f"{owner}.scale", f"{owner}.qscale_weight")
        if scale := next(filter(stored.__contains__, spellings), None):
            recipes[name] = [name, scale], partial(_from_fp8, settings.get("weight_block_size"))
    return recipes


def _from_fp8(block: list[int] | None, parts: dict[str, Tensor]) -> Tensor:
    (weight, scales), kept = parts.values(), (slice(None), slice(None))
    scales = scales if scales.dtype == torch.uint8 else scales.float()  # bytes are exponents
    if block and weight.is_floating_point() and scales.ndim > 1 and scales.shape[-2:].numel() > 1:
        # transformers takes the block's size from the count of scales, which is right only for whole blocks.
        rows, columns = weight.shape[-2:]
        padding, kept = (-rows % block[0], -columns % block[1]), (slice(rows), slice(columns))
        weight = functional.pad(weight.float(), (0, padding[1], 0, padding[0]))
        if scales.shape[-2:] != (weight.shape[-2] // block[0], weight.shape[-1] // block[1]):
            raise ValueError(f"{tuple(scales.shape)} scales do not fit ({rows}, {columns}) in blocks of {block}")
    dequantized: Tensor = dequantize_fp8(weight, scales)
    return dequantized[..., kept[0], kept[1]].contiguous()


def _mxfp4(stored: StoredTensors, settings: dict[str, Any]) -> Recipes:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    names = (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks"))
    return {
        name: ([f"{name}_blocks", f"{name}_scales"], lambda parts: convert_moe_packed_tensors(*parts.values()))
        for name in names
    }


def _compressed(stored: StoredTensors, settings: dict[str, Any]) -> Recipes:
    converter = _converters().CompressedTensorsDequantizer(stored.folder, dtype=torch.float32)

    def dequantize(name: str, parts: dict[str, Tensor]) -> Tensor:
        if f"{name}_g_idx" in parts:
            raise ValueError("its groups are reordered (actorder), which compressed-tensors no longer undoes")
        weight: Tensor = converter.process(parts)[name]
        if weight.dtype != torch.float32:
            raise ValueError("no group of its quantization_config covers it")
        return weight

    leaves = ("", "_packed", "_scale", "_global_scale", "_zero_point", "_shape", "_g_idx")
    names = (name.removesuffix("_scale") for name in stored if name.endswith(".weight_scale"))
    return {name: (_present(stored, name, leaves), partial(dequantize, name)) for name in names}


def _awq(stored: StoredTensors, settings: dict[str, Any]) -> Recipes:
    converter = _converters().AutoAWQConverter(zero_point=settings.get("zero_point", True))

    def dequantize(owner: str, parts: dict[str, Tensor]) -> Tensor:
        given = parts[f"{owner}.qweight"], parts[f"{owner}.scales"], parts.get(f"{owner}.qzeros")
        codes, scales, zeros = private("compressed-tensors", converter, "_convert_gemm_module")(*given)
        groups = codes.float().unflatten(1, (scales.shape[1], -1)) - (0 if zeros is None else zeros[..., None])
        weight: Tensor = (groups * scales[..., None]).flatten(1)
        return weight

    owners = (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight"))
    leaves = (".qweight", ".scales", ".qzeros")
    return {f"{owner}.weight": (_present(stored, owner, leaves), partial(dequantize, owner)) for owner in owners}


def _nf4(stored: StoredTensors, settings: dict[str, Any]) -> Recipes:
    def dequantize(name: str, parts: dict[str, Tensor]) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        weight: Tensor = dequantize_4bit(parts.pop(name), QuantState.from_dict(parts, torch.device("cpu")))
        return weight

    leaves = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", ".quant_state.bitsandbytes__nf4")
    names = (name.removesuffix(".absmax") for name in stored if name.endswith(".absmax"))
    return {name: (_present(stored, name, leaves), partial(dequantize, name)) for name in names}


def _present(stored: StoredTensors, stem: str, leaves: tuple[str, ...]) -> list[str]:
    return [stem + leaf for leaf in leaves if stem + leaf in stored]


def _converters() -> Any:
    if not find_spec("compressed_tensors"):
        raise InputError("This checkpoint needs compressed-tensors. Install it with: pip install 'sft-app[compressed]'")
    from compressed_tensors.entrypoints.convert import converters

    return converters


_RECIPES = {"FP8": _fp8, "MXFP8": _fp8, "MXFP4": _mxfp4, "compressed-tensors": _compressed, "AWQ": _awq, NF4: _nf4}
