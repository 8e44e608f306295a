"""The patches of `model.lean_layers`. Each replaces `forward` on the modules that it recognises."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from sft_app.model.parts import decoder_layers, text_model
from sft_app.model.patches.base import Patch
from sft_app.model.patches.embeddings import embed, has_plain_gradient
from sft_app.model.patches.mlp import gated_mlp
from sft_app.model.patches.norm import NormFormula, norm_formula

Replacements = Iterator[tuple[nn.Module, Callable[..., Any]]]


class LeanPatch(Patch):
    fix = "model.lean_layers=false passes"
    is_lean = True

    @abstractmethod
    def replacements(self, model: Any, dtype: torch.dtype) -> Replacements:
        """Each module with its new `forward`."""

    def applies(self) -> bool:
        target = self.target
        found = self.replacements(target.model, target.casts.dtype) if target.options.lean_layers else ()
        self._forwards = {module: forward for module, forward in found if "forward" not in vars(module)}
        return bool(self._forwards)

    def apply(self) -> None:
        for module, forward in self._forwards.items():
            module.forward = forward

    def revert(self) -> None:
        for module in self._forwards:
            vars(module).pop("forward", None)


class LeanNorms(LeanPatch):
    name = "lean norms"
    is_replaced_by_compiling = True

    def replacements(self, model: Any, dtype: torch.dtype) -> Replacements:
        for layer in decoder_layers(model):
            rounds = _only_linear(layer)
            for module in _with_one_input(layer):
                if type(module) is not nn.Linear and (formula := norm_formula(module)):
                    yield module, partial(_norm, module, formula, dtype, rounds)


class LeanMlps(LeanPatch):
    name = "lean MLPs"
    is_replaced_by_compiling = True

    def replacements(self, model: Any, dtype: torch.dtype) -> Replacements:
        for module in _with_one_input(*filter(_only_linear, decoder_layers(model))):
            if mlp := gated_mlp(module):
                yield module, partial(mlp, self.target.casts)


class ReusedCasts(LeanPatch):
    name = "reused weight casts"
    is_replaced_by_compiling = True

    def replacements(self, model: Any, dtype: torch.dtype) -> Replacements:
        for module in _with_one_input(*decoder_layers(model)):
            if type(module) is nn.Linear and dtype != torch.float32 and not self.target.options.float8:
                yield module, partial(self.target.casts.linear, module)

    def apply(self) -> None:
        super().apply()
        self._let_peft_cast(False)

    def revert(self) -> None:
        super().revert()
        self._let_peft_cast(True)

    def _let_peft_cast(self, enabled: bool) -> None:
        """peft copies an adapter's input to fp32, and autocast then copies it back."""
        for module in self.target.model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = enabled


class HalfRotary(LeanPatch):
    name = "half-precision rotary tables"

    def replacements(self, model: Any, dtype: torch.dtype) -> Replacements:
        if dtype != torch.float32 and all(map(_only_linear, decoder_layers(model))):
            for module in text_model(model).modules():
                if type(module).__name__.endswith("RotaryEmbedding"):
                    yield module, partial(_rotary_tables, module, dtype)


class InPlaceEmbeddings(LeanPatch):
    name = "in-place embedding gradients"

    def replacements(self, model: Any, dtype: torch.dtype) -> Replacements:
        if has_plain_gradient(embeddings := model.get_input_embeddings()):
            yield embeddings, partial(embed, embeddings)


def _only_linear(layer: nn.Module) -> bool:
    """Whether a layer's inputs may be rounded early, as autocast would. Experts and routers need them exact."""
    with_matrix = (
        part for part in layer.modules() if any(weight.ndim > 1 for weight in part.parameters(recurse=False))
    )
    return all(type(part) in (nn.Linear, nn.Conv1d) for part in with_matrix)


def _with_one_input(*layers: nn.Module) -> list[nn.Module]:
    return [module for layer in layers for module in layer.modules() if _takes_one_input(type(module).forward)]


@cache
def _takes_one_input(forward: Callable[..., Any]) -> bool:
    _self, *kinds = (argument.kind for argument in inspect.signature(forward).parameters.values())
    return kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


def _norm(module: Any, formula: NormFormula, dtype: torch.dtype, rounds: bool, inputs: Tensor) -> Tensor:
    return formula(inputs, module.weight, kept=dtype, result=dtype if rounds else inputs.dtype)


def _rotary_tables(module: nn.Module, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """Cosines and sines, rounded as for a model stored in half precision. In fp32 they make queries and keys fp32."""
    tables = type(module).forward(module, *args, **kwargs)
    if isinstance(tables, tuple) and all(isinstance(table, Tensor) and table.is_floating_point() for table in tables):
        return tuple(table.to(dtype) for table in tables)
    return tables
