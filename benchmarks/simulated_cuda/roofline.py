"""Times each operator by its arithmetic or its bytes, whichever takes longer, and follows the memory that is in use."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.simulated_cuda import card

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"}
_GATHERS = {"gather", "index", "index_select", "embedding"}
_NO_KERNEL = {
    *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
    *("detach", "_unsafe_view", "lift_fresh"),
}


class Roofline(TorchDispatchMode):
    """`seconds` and `kernels` are by kind of operator: products, attention or other."""

    def __init__(self, attention_pairs: int) -> None:
        super().__init__()
        self._attention_pairs = attention_pairs
        self._live: dict[int, int] = {}
        self._live_bytes = self.peak_bytes = 0
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.kernels: Counter[str] = Counter()

    def follow(self, storage: UntypedStorage) -> None:
        key = storage._cdata
        if key not in self._live:
            weakref.finalize(storage, self._release, key)
        self._live_bytes += storage.nbytes() - self._live.get(key, 0)
        self._live[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _release(self, key: int) -> None:
        self._live_bytes -= self._live.pop(key)

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees and refills its gathered weights by resizing their storage, which is not an operator."""
        resize = UntypedStorage.resize_

        def followed(storage: UntypedStorage, size: int) -> None:
            resize(storage, size)
            self.follow(storage)

        with mock.patch.object(UntypedStorage, "resize_", followed):
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operators on the shards
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        if name == "device":
            return result
        inputs, outputs = _on_device((args, kwargs)), _on_device(result)
        for tensor in outputs:
            self.follow(tensor.untyped_storage())
        if operator.is_view or name in _NO_KERNEL or operator.namespace == "c10d" or not inputs + outputs:
            return result
        kind, arithmetic = self._arithmetic_seconds(name, args)
        memory = _bytes_moved(name, inputs, outputs) / card.BYTES_PER_S
        self.seconds[kind] += max(arithmetic, memory, card.SHORTEST_KERNEL_S)
        self.kernels[kind] += 1
        return result

    def _arithmetic_seconds(self, name: str, args: Any) -> tuple[str, float]:
        if name in _PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            rate = card.FP32_FLOPS if left.dtype == torch.float32 else card.HALF_FLOPS
            return "products", 2 * left.numel() * right.shape[-1] / rate
        if "varlen" in name:
            flops = (10 if "backward" in name else 4) * self._attention_pairs * args[0][0].numel()
            return "attention", flops / card.ATTENTION_FLOPS
        return "other", 0.0


def _on_device(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda]


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name == "copy_":
        inputs = inputs[1:]
    elif name == "scatter_":
        inputs = outputs = inputs[1:]
    elif name in _GATHERS:
        inputs = outputs
    # An expanded tensor is read once.
    return sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in inputs + outputs)
