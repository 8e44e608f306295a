"""The two sides of model FLOPs utilization: the work in a step, and what the device can do."""

import re
import time
from functools import cache
from typing import Any

import torch

from sft_app.model.precision import compute_dtype
from sft_app.model.traits import layer_widths, setting

# Dense bf16 and fp16 TFLOP/s with fp32 accumulation, from the makers' data sheets. A card has to have every word of
# a name, and the first such name counts. Other cards are measured.
_CARD_PEAKS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "A100": 312,
    "A800 80GB": 312,
    "A40": 150,
    "A30": 165,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "T4": 65,
    "V100 PCIe": 112,
    "V100 SXM2": 125,
    "RTX A6000": 155,
    "MI300X": 1307,
    "MI325X": 1307,
}
_MEASURE_SECONDS = 0.3


def training_flops(
    model_config: Any, *, computed_tokens: int, targets: int, attention_pairs: float, lora: bool
) -> float:
    """The FLOPs of the forward and backward pass's matrix products, from the config. Recomputation is not counted."""
    config = model_config.get_text_config()
    hidden = setting(config, "hidden_size", "d_model", default=0)
    layers = setting(config, "num_hidden_layers", default=0)
    query_width, key_width, inner = layer_widths(config, hidden)
    activation = str(setting(config, "hidden_activation", "hidden_act", default=""))
    gated = activation in ("silu", "swish") or config.model_type.startswith("gemma")
    layer_weights = hidden * (2 * query_width + 2 * key_width + (3 if gated else 2) * inner)
    products = computed_tokens * layers * layer_weights + targets * hidden * config.vocab_size
    # Frozen weights need no gradient, which saves one product of the three.
    return float((4 if lora else 6) * products + 12 * attention_pairs * layers * query_width)


@cache
def peak_flops(device: torch.device, precision: str) -> float:
    if device.type == "cuda" and precision != "32-true" and (peak := card_peak(torch.cuda.get_device_name(device))):
        return peak
    return matrix_product_rate(device, compute_dtype(precision))


def card_peak(card: str) -> float | None:
    """A card's FLOP/s in half precision, by the name that its driver gives. A MIG slice has only a part of them."""
    words = set(re.split(r"[\s-]+", card.upper()))
    peaks = (teraflops * 1e12 for name, teraflops in _CARD_PEAKS.items() if words >= set(name.upper().split()))
    return None if "MIG" in words else next(peaks, None)


def matrix_product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few square products."""
    size = 8192 if device.type == "cuda" else 1024
    generator = torch.Generator(device).manual_seed(0)
    left = torch.randn(size, size, device=device, dtype=dtype, generator=generator)
    result = torch.empty_like(left)
    times: list[float] = []
    while sum(times) < _MEASURE_SECONDS or len(times) < 2:
        start = time.perf_counter()
        torch.mm(left, left.T, out=result)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
