"""Which number format the matrix products use. Trainable weights stay in fp32 under all of them."""

import torch

from sft_app.errors import InputError

_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def compute_dtype(precision: str) -> torch.dtype:
    return _DTYPES[precision]


def has_bf16(device_type: str) -> bool:
    """Whether the hardware has bf16. Emulated bf16 is ten or more times slower than fp32."""
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def resolve_precision(requested: str, device_type: str) -> str:
    if requested == "auto":
        return "bf16-mixed" if has_bf16(device_type) else "32-true"
    if requested == "bf16-mixed" and device_type == "cuda" and not has_bf16(device_type):
        raise InputError("This GPU has no bf16. Use trainer.precision=16-mixed or trainer.precision=32-true.")
    return requested
