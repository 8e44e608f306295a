"""The pack that the model is computing. Not every family hands keyword arguments down to its layers."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sft_app.model.attention.backends import Backend
from sft_app.model.attention.context import ContextShard
from sft_app.model.attention.segments import Segments
from sft_app.model.held import PrefixLink


@dataclass
class Pack:
    segments: Segments
    backend: Backend
    dtype: torch.dtype
    # How a hybrid's stateful functions run, by their names in its modeling file. Any other runs as it is.
    stateful: dict[str, Callable[..., Any]] = field(default_factory=dict)
    shard: ContextShard | None = None  # under context parallelism
    has_images: bool = False
    link: PrefixLink | None = None  # if it reads a held prefix, or is one
    compiled: bool = False
    read_rows: Tensor | None = None  # the positions whose last hidden state is read. None: all
    # Each module that ran on those rows alone, with the count of attention calls before it.
    shortcuts: list[tuple[nn.Module, int]] = field(default_factory=list)
    attention_calls: int = 0
    mixer_calls: int = 0
    routes: dict[nn.Module, Tensor] = field(default_factory=dict)  # for each experts module: (tokens, top k)

    @property
    def tokens(self) -> int:
        """How many this rank's layers compute."""
        return self.shard.length if self.shard else self.segments.offsets[-1] - self.segments.held

    def with_held(self, rows: Tensor, dim: int = 0) -> Tensor:
        """From a row for each computed token to one for each token of the segments."""
        return self.link.joined(rows, dim) if self.link else rows


_CURRENT: ContextVar[Pack | None] = ContextVar("pack", default=None)


def current_pack() -> Pack | None:
    return _CURRENT.get()


def run_in(pack: Pack | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _CURRENT.set(pack)
    try:
        return function(*args, **kwargs)
    finally:
        _CURRENT.reset(token)
