"""Saves a checkpoint while training goes on: a thread writes a copy of the tensors, one checkpoint at a time."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sft_app.distributed.ranks import Ranks


class BackgroundSaver:
    """All ranks have to create it, and to start and wait for the same saves."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks.with_new_group()  # two threads must not share a process group
        self._copies: dict[str, Tensor] = {}  # reused, since new memory takes longer to fill
        self._in_flight: Future[None] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._in_flight and self._in_flight.done() and self._in_flight.exception())

    def wait(self) -> None:
        """Waits for the running save, and raises its error if it failed."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    @torch.no_grad()
    def snapshot(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies the tensors to the host. Each rank copies its shards, and only one rank copies a replicated tensor."""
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

        # Python joins an executor's threads at exit, so a rank that fails alone would wait there for the others.
        threading.Thread(target=run, name="checkpoint", daemon=True).start()
