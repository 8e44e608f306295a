"""`model.offload_activations`: a recomputed layer's input waits on the host, and is copied while layers compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


class Offloader:
    """At most two layers' inputs are on the device: the running layer's, and one that is being copied."""

    def __init__(self) -> None:
        self._latest: _SavedInput | None = None

    @contextmanager
    def saving(self, shape: torch.Size, *, is_first: bool, is_last: bool) -> Iterator[None]:
        """Wraps the `checkpoint` of the layer whose hidden states have `shape`."""
        earlier, self._latest = None if is_first else self._latest, None
        if earlier:
            earlier.release()

        def pack(tensor: Tensor) -> "Tensor | _SavedInput":
            if not (tensor.requires_grad and tensor.shape == shape and not packed):
                return tensor
            packed.append(_SavedInput(tensor.detach(), earlier, stays=is_last))  # the backward pass begins there
            return packed[0]

        packed: list[_SavedInput] = []
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            yield
        self._latest = packed.pop() if packed and not is_last else None


class _SavedInput:
    """Memory is allocated and freed on the computing stream alone, so the allocator needs no `record_stream`."""

    def __init__(self, tensor: Tensor, earlier: "_SavedInput | None", *, stays: bool) -> None:
        self._device, self._earlier = tensor.device, earlier
        self._on_device: Tensor | None = tensor
        self._on_host: Tensor | None = None
        if not stays:
            self._on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._start_copy(self._on_host, tensor)

    def __del__(self) -> None:
        """After a backward pass that failed, a copy may still be writing to the memory that is about to be freed."""
        if self._on_device is not None and hasattr(self, "_copied"):
            self.release()

    def release(self) -> None:
        if self._on_host is not None:
            self._streams.current_stream().wait_event(self._copied)
            self._on_device = None

    def prefetch(self) -> Tensor:
        if self._on_device is None:
            assert self._on_host is not None
            self._on_device = torch.empty_like(self._on_host, device=self._device)
            self._start_copy(self._on_device, self._on_host)
        return self._on_device

    def take(self) -> Tensor:
        tensor = self.prefetch()
        self.release()
        if self._earlier:
            self._earlier.prefetch()
        return tensor

    @property
    def _streams(self) -> Any:
        return torch.get_device_module(self._device)

    def _start_copy(self, target: Tensor, source: Tensor) -> None:
        stream = _copying_stream(self._device)
        stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()


def _unpack(saved: Tensor | _SavedInput) -> Tensor:
    return saved.take() if isinstance(saved, _SavedInput) else saved


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
