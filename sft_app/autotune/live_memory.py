"""Counts the bytes of the tensors that are alive, for a device whose allocator keeps no count."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from sft_app.internals.torch import TorchDispatchMode, local_storage, storage_id, tree_leaves


class LiveMemory(TorchDispatchMode):
    """Tracks the tensors on `device_type` that operators return while it is active, and those given to `follow`."""

    def __init__(self, device_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type = device_type
        self._sizes: dict[int, int] = {}
        self.live_bytes = self.peak_bytes = 0

    def follow(self, tensor: Tensor) -> None:
        self._count(local_storage(tensor) if isinstance(tensor, DTensor) else tensor.untyped_storage())

    def _count(self, storage: UntypedStorage) -> None:
        key = storage_id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        self.live_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _release(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees and refills its gathered weights by resizing their storage, which is not an operator."""
        resize = UntypedStorage.resize_

        def followed(storage: UntypedStorage, size: int) -> None:
            resize(storage, size)
            self._count(storage)

        with mock.patch.object(UntypedStorage, "resize_", followed):
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor then dispatches the operator again, on the local shards
        result = operator(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and leaf.device.type == self.device_type:
                self.follow(leaf)
        return result
