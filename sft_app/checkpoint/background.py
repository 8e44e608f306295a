"""Saving while training goes on: a snapshot in the host's memory, and one write in flight."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sft_app.distributed.ranks import Ranks


class BackgroundSaver:
    """All ranks have to make it, and to start and await the same saves."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks.with_own_group()  # two threads must not share one
        self._copies: dict[str, Tensor] = {}  # kept, since new memory takes longer to fill
        self._in_flight: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._in_flight and self._in_flight.done() and self._in_flight.exception())

    def wait(self) -> None:
        """Raises the error of the save in flight."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    @torch.no_grad()
    def snapshot(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of a tensor that every rank has whole, one rank keeps a copy."""
        self.wait()
        copies = {}
        for number, (key, tensor) in enumerate(sorted(tensors.items())):
            if isinstance(tensor, DTensor) or number % self.ranks.world_size == self.ranks.rank:
                old = self._copies.pop(key, None)
                fits = old is not None and type(old) is type(tensor) and old.shape == tensor.shape
                copies[key] = old.copy_(tensor) if old is not None and fits else tensor.to("cpu", copy=True)
        self._copies = copies
        return dict(copies)

    def start(self, save: Callable[[], None]) -> None:
        future = self._in_flight = Future[None]()

        def run() -> None:
            try:
                save()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        # Not an executor's thread: a rank that fails alone has to exit, and not wait for the others in this one.
        threading.Thread(target=run, name="checkpoint", daemon=True).start()
