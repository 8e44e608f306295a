"""The parts, in the order in which they run. Each is a module here with a function `run(context)`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from qualify.context import Context


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float  # its time limit on a GPU
    run: Callable[[Context], None]


def _run_module(name: str, context: Context) -> None:
    importlib.import_module(f"{__name__}.{name}").run(context)


def _part(name: str, *, seconds: float) -> Part:
    return Part(name, seconds, partial(_run_module, name))


PARTS = [
    _part("attention", seconds=90),
    _part("verify", seconds=150),
    _part("training", seconds=150),
    _part("lora", seconds=90),
    _part("families", seconds=300),
    _part("resume", seconds=90),
    _part("one_rank", seconds=90),
    _part("parallel", seconds=300),
    _part("speed", seconds=480),
    _part("trl", seconds=360),
]
