"""Times each operator by its arithmetic or its bytes, whichever takes longer, and follows the memory that is in use."""

from collections import Counter, defaultdict
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.simulated_cuda import card
from sft_app.autotune.live_memory import LiveMemory

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm", "_scaled_mm"}
_GATHERS = {"gather", "index", "index_select", "embedding"}
_NO_KERNEL = {
    *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"),
    *("detach", "_unsafe_view", "lift_fresh"),
}


class Roofline(LiveMemory):
    """`seconds` and `kernels` are by kind: products, attention, the compiler's fused kernels, or other."""

    def __init__(self, attention_pairs: int) -> None:
        super().__init__("cuda")
        self.attention_pairs = attention_pairs
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.kernels: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def launch(self, moved_bytes: int, kind: str = "fused", arithmetic_seconds: float = 0.0) -> None:
        self.seconds[kind] += max(arithmetic_seconds, moved_bytes / card.BYTES_PER_S, card.SHORTEST_KERNEL_S)
        self.kernels[kind] += 1

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name == "device":
            return operator(*args)
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        operands = {key: value for key, value in (kwargs or {}).items() if key != "out"}
        inputs, outputs = _on_device((args, operands)), _on_device((kwargs or {}).get("out", result))
        is_free = operator.is_view or name in _NO_KERNEL or operator.namespace == "c10d" or not inputs + outputs
        is_free |= name == "copy_" and not (args[0].is_cuda and args[1].is_cuda)  # over PCIe, beside the kernels
        if result is not NotImplemented and not is_free:
            self.launch(_bytes_moved(name, inputs, outputs), *self._arithmetic_seconds(name, args))
        return result

    def _arithmetic_seconds(self, name: str, args: Any) -> tuple[str, float]:
        if name in _PRODUCTS:
            left, right = args[1:3] if "add" in name else args[:2]
            rate = {4: card.FP32_FLOPS, 2: card.HALF_FLOPS, 1: card.FLOAT8_FLOPS}[left.element_size()]
            return "products", 2 * left.numel() * right.shape[-1] / rate
        if "varlen" in name:
            flops = (10 if "backward" in name else 4) * self.attention_pairs * args[0][0].numel()
            return "attention", flops / card.ATTENTION_FLOPS
        return "other", 0.0


def _on_device(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda]


def _bytes_moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name == "copy_":
        inputs = inputs[1:]
    elif name == "scatter_":
        inputs = outputs = inputs[1:]
    elif name == "index_add_":
        inputs, outputs = inputs[-1:] * 2, inputs[-1:]
    elif name in _GATHERS:
        inputs = outputs
    # An expanded tensor is read once.
    return sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in inputs + outputs)
