"""Finding and changing a model's dropout, which families keep in modules, attributes or the config."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_DROPOUT = re.compile("dropout|pdrop")
_OTHER_NOISE = re.compile("jitter|layerdrop|drop_path|drop_prob")

Rate = tuple[object, str, float]


def _rates(model: nn.Module) -> list[Rate]:
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    found: list[Rate] = [(module, "p", module.p) for module in model.modules() if isinstance(module, nn.Dropout)]
    for owner in [*model.modules(), *configs.values()]:
        for name, value in vars(owner).items():
            if type(value) in (int, float) and (_DROPOUT.search(name) or _OTHER_NOISE.search(name)):
                found.append((owner, name, value))
    return found


def has_dropout(model: nn.Module) -> bool:
    return any(value for _, _, value in _rates(model))


def set_dropout(model: nn.Module, rate: float) -> None:
    """Other noise stays: a router's jitter can be part of what the model computes, also when it is served."""
    for owner, name, _ in _rates(model):
        if not _OTHER_NOISE.search(name):
            setattr(owner, name, rate)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Turns off all training noise. Unlike `eval()`, this leaves gradient checkpointing on."""
    before = _rates(model)
    for owner, name, _ in before:
        setattr(owner, name, 0.0)
    try:
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)
