"""`model.float8`: the decoder's linear layers multiply in float8, through torchao."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sft_app.errors import InputError
from sft_app.internals.torchao import float8_matmul
from sft_app.model.parts import ROUTER_NAMES, decoder_layers, plain_name
from sft_app.model.patches.base import Patch

# It scales by row, and makes the weights' gradient in bf16. In float8, its scales would span a pack's samples.
_RECIPE = "rowwise_with_gw_hp"
_ALIGNMENT, OLDEST_CARD = 16, (8, 9)
_ROUNDING = 0.04  # the root mean square of a product's relative error, with three bits of mantissa in each factor


class Float8Products(Patch):
    """Only training uses them, so validation scores the model as it will be served."""

    name = "float8 products"
    fix = "Set model.float8=false"
    needs_packs = False
    is_asked_for = True

    def applies(self) -> bool:
        self._layers = float8_layers(self.target.model) if self.target.options.float8 else []
        return bool(self._layers)

    def apply(self) -> None:
        for layer in self._layers:  # with a `forward` of its own, each layer would be compiled anew
            layer.__class__ = _float8_linear(_RECIPE, emulate=self.target.device_type != "cuda")

    def revert(self) -> None:
        for layer in self._layers:
            layer.__class__ = nn.Linear

    @contextmanager
    def rounding_imitated(self) -> Iterator[None]:
        generator = torch.Generator().manual_seed(0)

        def add_noise(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            noise = torch.randn(inputs[0].shape, generator=generator).to(inputs[0].device)
            return (inputs[0] * (1 + _ROUNDING * noise)).to(inputs[0].dtype)

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(add_noise))
            yield


def float8_layers(model: Any) -> list[nn.Linear]:
    """Without routers, whose choices a rounding would tip, and without adapters, which are too narrow to gain."""
    return [
        module
        for layer in decoder_layers(model)
        for name, module in layer.named_modules()
        if type(module) is nn.Linear
        and not (module.in_features % _ALIGNMENT or module.out_features % _ALIGNMENT)
        and not any(part in ROUTER_NAMES or part.startswith("lora_") for part in plain_name(name).split("."))
    ]


def require_float8(model: Any, *, precision: str, device_type: str) -> None:
    """`model` needs no weights."""
    if not find_spec("torchao"):
        raise InputError("model.float8 needs torchao. Install it with: pip install 'sft-app[float8]'")
    if device_type == "cuda" and torch.cuda.get_device_capability() < OLDEST_CARD:
        raise InputError(f"model.float8 needs an Ada or Hopper GPU, or a later one. {Float8Products.fix}.")
    if precision != "bf16-mixed":
        raise InputError(f"model.float8 does not go with {precision}. Set trainer.precision=bf16-mixed.")
    if not float8_layers(model):
        raise InputError(
            f"model.float8 needs linear layers whose sizes are multiples of {_ALIGNMENT}, and this model has none. "
            f"{Float8Products.fix}."
        )


@cache
def _float8_linear(recipe: str, *, emulate: bool) -> type[nn.Linear]:
    from torchao.float8 import Float8LinearConfig

    matmul = float8_matmul(replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate))

    class Float8Linear(nn.Linear):
        def forward(self, input: Tensor) -> Tensor:
            return _linear(matmul, self, input)

    return Float8Linear


def _linear(matmul: Callable[[Tensor, Tensor], Tensor], layer: nn.Linear, inputs: Tensor) -> Tensor:
    if not (layer.training and torch.is_autocast_enabled(inputs.device.type)):
        return functional.linear(inputs, layer.weight, layer.bias)
    with torch.autocast(inputs.device.type, enabled=False):
        result = matmul(inputs.bfloat16(), layer.weight.bfloat16().T)
    return result if layer.bias is None else result + layer.bias.bfloat16()
