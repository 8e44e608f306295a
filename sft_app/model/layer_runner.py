"""Runs each decoder layer compiled or not, recomputed in the backward pass or not, and offloaded or not."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sft_app.model.attention.current import Pack, current_pack, run_in
from sft_app.model.compiler import compile_once
from sft_app.model.offloading import Offloader


class LayerRunner:
    """Only `forward` is replaced, so FSDP's hooks stay outside both the compiled code and the recomputation."""

    def __init__(self, layers: list[nn.Module], around_pass: Callable[[], AbstractContextManager[None]]) -> None:
        """The caller wraps each forward pass in `around_pass`, so a recomputation has to run in it too."""
        self._layers, self._around_pass = layers, around_pass
        self._offloader: Offloader | None = None

    def switch(self, *, compiled: bool, recomputed: int, offloads: bool = False) -> None:
        """The first layers are recomputed: the backward pass reaches them when the others' activations are gone."""
        self._offloader = Offloader() if offloads else None
        for index, layer in enumerate(self._layers):
            if compiled or index < recomputed:
                layer.forward = partial(self._run, layer, compiled, index < recomputed)
            else:
                vars(layer).pop("forward", None)

    def _run(self, layer: nn.Module, compiled: bool, recompute: bool, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(layer).forward
        if not torch.is_grad_enabled():  # validation is too small a part of a run to be worth compiling
            return forward(layer, *args, **kwargs)
        run = partial(compile_once(forward) if compiled else forward, layer, **kwargs)
        if not recompute:
            return run(*args)
        pack = current_pack()
        calls = pack.link.calls if pack and pack.link else 0
        ends = {"is_first": layer is self._layers[0], "is_last": layer is self._layers[-1]}
        with self._offloader.saving(args[0].shape, **ends) if self._offloader and args else nullcontext():
            return checkpoint(self._in_pass, pack, calls, run, *args, use_reentrant=False)

    def _in_pass(self, pack: Pack | None, link_calls: int, *arguments: Any) -> Any:
        if pack and pack.link:
            pack.link.calls = link_calls
        with self._around_pass():
            return run_in(pack, *arguments)
