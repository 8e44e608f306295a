"""The parts, the most telling first. Each is a module here with a function `run(context)`.

A part named `module-argument` is a piece of one, and calls `run(context, argument)`.
"""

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
    estimate: float = 0.0  # of its seconds on an H100


def _run_module(name: str, context: Context) -> None:
    module, *arguments = name.split("-")
    importlib.import_module(f"{__name__}.{module}").run(context, *arguments)


def _part(name: str, *, estimate: float, limit: float) -> Part:
    return Part(name, limit, partial(_run_module, name), estimate)


PARTS = [
    _part("attention", estimate=20, limit=90),
    _part("training", estimate=40, limit=150),
    _part("verify", estimate=45, limit=150),
    _part("trees", estimate=25, limit=120),
    _part("speed-lora", estimate=110, limit=270),
    _part("resume", estimate=30, limit=90),
    _part("lora", estimate=25, limit=90),
    _part("one_rank", estimate=30, limit=90),
    _part("families", estimate=60, limit=300),
    _part("images", estimate=50, limit=240),
    _part("distill", estimate=25, limit=120),
    _part("replay", estimate=25, limit=120),
    _part("offloading", estimate=25, limit=120),
    _part("float8", estimate=60, limit=240),
    _part("experts", estimate=120, limit=300),
    _part("deepspeed", estimate=120, limit=300),
    _part("speed-float8", estimate=110, limit=270),
    _part("speed-full", estimate=95, limit=270),
    _part("parallel", estimate=180, limit=300),
    _part("speed-small", estimate=65, limit=180),
    _part("trl", estimate=180, limit=360),
]


def parts_named(name: str) -> list[Part]:
    return [part for part in PARTS if name in (part.name, part.name.partition("-")[0])]
