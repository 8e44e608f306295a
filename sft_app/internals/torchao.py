"""Every use of a private name of torchao. It is an extra, so it is imported on use."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sft_app.internals import private

_private = partial(private, "torchao")


def float8_matmul(config: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The product inside torchao's `Float8Linear`. Its public function replaces modules, which cannot be undone."""
    module = import_module("torchao.float8.float8_linear")
    with torch.device("meta"):
        kernels = _private(_private(module, "Float8Linear")(1, 1, config=config), "linear_mm_config")
    function = _private(module, "matmul_with_hp_or_float8_args")
    return lambda left, right: function.apply(left, right, kernels, config)
