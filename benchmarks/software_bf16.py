"""bf16 on a CPU that has no instructions for it, at nearly the speed of fp32.

torch's own fallback multiplies several times slower, which would be all that a benchmark measures. Here a product
widens its inputs, sums in fp32 and rounds once, as the hardware does. Every tensor that a trainer holds is still bf16.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_PRODUCTS = ("mm", "mm.out", "addmm", "bmm", "bmm.out", "baddbmm", "baddbmm_")
_SDPA = "_scaled_dot_product_flash_attention_for_cpu"


@contextmanager
def software_bf16() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    for name in (*_PRODUCTS, _SDPA, f"{_SDPA}_backward"):
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, partial(_in_fp32, name, kernel), "CPU", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


def _in_fp32(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *args, **kwargs)
    result = kernel.call_boxed(keys, *map(_widened, args), **{key: _widened(given) for key, given in kwargs.items()})
    if name == _SDPA:
        return result[0].bfloat16(), result[1]  # the second is a log-sum, which is always fp32
    if isinstance(result, tuple):
        return tuple(gradient.bfloat16() for gradient in result)
    target = args[0] if name.endswith("_") else kwargs.get("out")
    return result.bfloat16() if target is None else target.copy_(result)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
