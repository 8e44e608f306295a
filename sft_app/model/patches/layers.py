"""Finds the parts of a model that have a lean replacement, and switches between the two.

Only `forward` is replaced, on the instance: weights, their names and the exported model stay the model's own.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sft_app.model.forward_path import Patch
from sft_app.model.parts import decoder_layers
from sft_app.model.patches.casts import WeightCasts
from sft_app.model.patches.embeddings import embed, has_plain_gradient
from sft_app.model.patches.mlp import gated_mlp
from sft_app.model.patches.norm import NormFormula, norm_formula


class LeanLayers:
    """`patches` are those that replace anything in this model."""

    def __init__(self, model: Any, casts: WeightCasts) -> None:
        self._replacements = [found for found in _replacements(model, casts) if "forward" not in vars(found[1])]
        self._adapters: list[Any] = [part for part in model.modules() if hasattr(part, "cast_input_dtype_enabled")]
        self.patches = tuple(patch for patch in Patch if any(found[0] is patch for found in self._replacements))

    def switch(self, patches: Collection[Patch]) -> None:
        for patch, module, forward in self._replacements:
            if patch in patches:
                module.forward = forward
            else:
                vars(module).pop("forward", None)
        for adapter in self._adapters:
            # peft copies an adapter's input to fp32, and autocast then copies it back.
            adapter.cast_input_dtype_enabled = Patch.WEIGHT_CASTS not in patches


def _replacements(model: Any, casts: WeightCasts) -> Iterator[tuple[Patch, nn.Module, Callable[..., Any]]]:
    mixed = casts.dtype != torch.float32
    for layer in decoder_layers(model):
        only_linear = _only_linear(layer)
        for module in filter(_takes_one_input, layer.modules()):
            if type(module) is nn.Linear:
                if mixed:
                    yield Patch.WEIGHT_CASTS, module, partial(casts.linear, module)
            elif formula := norm_formula(module):
                yield Patch.NORMS, module, partial(_norm, module, formula, casts.dtype, only_linear)
            elif only_linear and (mlp := gated_mlp(module)):
                yield Patch.MLPS, module, partial(mlp, casts)
    if mixed and all(map(_only_linear, decoder_layers(model))):
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                yield Patch.ROTARY, module, partial(_rotary_tables, module, casts.dtype)
    if has_plain_gradient(embeddings := model.get_input_embeddings()):
        yield Patch.EMBEDDINGS, embeddings, partial(embed, embeddings)


def _only_linear(layer: nn.Module) -> bool:
    """Autocast rounds what goes into a linear layer anyway. Experts multiply what they are given, and route by it."""
    with_matrix = (part for part in layer.modules() if any(own.ndim > 1 for own in part.parameters(recurse=False)))
    return all(type(part) in (nn.Linear, nn.Conv1d) for part in with_matrix)


def _takes_one_input(module: nn.Module) -> bool:
    kinds = [argument.kind for argument in inspect.signature(module.forward).parameters.values()]
    return kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


def _norm(module: Any, formula: NormFormula, dtype: torch.dtype, rounds: bool, inputs: Tensor) -> Tensor:
    return formula(inputs, module.weight, kept=dtype, result=dtype if rounds else inputs.dtype)


def _rotary_tables(module: nn.Module, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """Cosines and sines, rounded as for a model stored in half precision. In fp32 they make queries and keys fp32."""
    tables = type(module).forward(module, *args, **kwargs)
    if isinstance(tables, tuple) and all(isinstance(table, Tensor) and table.is_floating_point() for table in tables):
        return tuple(table.to(dtype) for table in tables)
    return tables
