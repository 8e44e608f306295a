"""Takes the matrices of a model's layers out of `from_pretrained` one at a time, so that they never all have to fit.

transformers still does the reading, since only it knows how each family's names and shapes on disk map to the model's.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed, nn

from sft_app.console import slow_progress
from sft_app.internals.transformers import no_read_ahead, wrapping_safe_open, wrapping_set_parameter
from sft_app.model.parts import decoder_layers

MatrixSink = Callable[[str, Tensor], object]
# Takes the model, a matrix's name and its value. Returns whether a placeholder should replace the matrix.
MatrixHandler = Callable[[Any, str, Tensor], bool]


def placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor with a shape and no memory. Unlike a meta tensor, it lets peft make real adapters beside it."""
    return torch.zeros((), dtype=dtype).expand(shape)


def is_placeholder(weight: Tensor) -> bool:
    return weight.numel() > 1 and not any(weight.stride())


def is_finite(weight: Tensor) -> bool:
    """The extremes show a NaN too, in one pass and with no tensor of the weight's size."""
    if not (weight.is_floating_point() and weight.numel()):
        return True
    return bool(torch.stack(weight.detach().aminmax()).isfinite().all())


def layer_matrices(model: Any) -> dict[str, torch.Size]:
    """The shapes of the matrices in the decoder's layers, by name. Tied ones are left out."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    in_layers = {id(weight) for layer in decoder_layers(model) for weight in layer.parameters() if weight.ndim > 1}
    named = ((name, weight) for name, weight in model.named_parameters() if id(weight) in in_layers)
    return {name: weight.shape for name, weight in named if name not in tied and name not in tied.values()}


@contextmanager
def intercepted(handle_matrix: MatrixHandler | None) -> Iterator[None]:
    """Wraps `from_pretrained`: shows its progress, and offers each layer's matrices to `handle_matrix`."""
    matrices = cache(layer_matrices)
    size, done = cache(lambda model: sum(weight.numel() for weight in model.parameters())), 0
    progress = slow_progress(not distributed.is_initialized() or distributed.get_rank() == 0)

    def set_or_divert(set_parameter: Any, model: Any, name: str, value: Tensor, *args: Any, **kwargs: Any) -> None:
        nonlocal done
        done += value.numel()
        if handle_matrix and matrices(model).get(name) == value.shape and handle_matrix(model, name, value):
            value = placeholder(value.shape, value.dtype)
        progress("Loading the weights", done, size(model))
        set_parameter(model, name, value, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(wrapping_set_parameter(set_or_divert))
        if handle_matrix:  # no thread may read ahead, and no mapped file may keep the pages that were read
            stack.enter_context(no_read_ahead())
            stack.enter_context(wrapping_safe_open(_open_unmapped))
        try:
            yield
        finally:
            matrices.cache_clear()
            size.cache_clear()


def hand_over(model: Any, handle_matrix: MatrixHandler) -> None:
    """Offers `handle_matrix` the matrices that did not pass through `intercepted`."""
    for name, shape in layer_matrices(model).items():
        weight = model.get_parameter(name)
        stored = getattr(weight, "stored", weight)
        if (stored is not weight or not is_placeholder(weight)) and handle_matrix(model, name, stored):
            set_tensor(model, name, nn.Parameter(placeholder(shape, weight.dtype)))


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, tensor)


def _open_unmapped(safe_open: Any, path: str, **options: Any) -> Any:
    return safe_open(path, **options | ({"backend": "pread"} if "backend" in options else {}))
