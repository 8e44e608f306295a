"""Notes each operator that would make the host wait for the device, or that is given tensors from both."""

import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.simulated_cuda.device import is_slow_grouped_mm

aten = torch.ops.aten
Kind = Literal["host read", "blocking copy", "wrong device"]
_ROOT = Path(__file__).parents[2]
_OWN_FOLDERS = (str(_ROOT / "sft_app"), str(_ROOT / "tests"))


@dataclass(frozen=True)
class Finding:
    kind: Kind
    operator: str
    function: str  # the project's innermost one
    place: str


class Watch(TorchDispatchMode):
    """Enter it within `fake_tensors()`. The host's tensors then have real values, and what it reads is all zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Finding] = []
        self.operators: Counter[str] = Counter()  # that ran on the device
        self._pinned: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # it comes back as operators on what it wraps, such as a DTensor's shard
        if operator is torch.ops.prim.device.default:
            return operator(*args)
        if operator is aten.is_pinned.default:  # DDP asserts this of what it asked to have pinned
            return True
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        devices, target = {tensor.device.type for tensor in tensors}, kwargs.get("device")
        if "cuda" not in devices and not (target and target.type == "cuda"):
            result = _on_host(operator, tensors, args, kwargs)
            if kwargs.get("pin_memory") and not isinstance(result, FakeTensor):
                self._pinned.add(result.data_ptr())
            return result

        self.operators[operator.overloadpacket.__name__] += 1
        if operator is aten._to_copy.default and target and {*devices, target.type} == {"cpu", "cuda"}:
            self._note_copy(operator, to_host=target.type == "cpu", non_blocking=kwargs.get("non_blocking", False))
            if target.type == "cpu":
                with unset_fake_temporarily():
                    return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif operator is aten.copy_.default and devices == {"cpu", "cuda"}:
            non_blocking = len(args) > 2 and args[2]
            is_offloaded = non_blocking and args[0].is_cpu and args[0].data_ptr() in self._pinned  # nobody waits for it
            self._note_copy(operator, to_host=args[0].is_cpu and not is_offloaded, non_blocking=non_blocking)
            if args[0].is_cpu:
                with unset_fake_temporarily():
                    return args[0].zero_()
        elif {"cpu", "cuda"} <= devices:
            # Also what torch lets through: a 0-dim tensor, and an index, which it copies while the host waits.
            self._note("wrong device", operator)
        elif is_slow_grouped_mm(operator, args):
            self._note("host read", operator)
        elif operator is aten._local_scalar_dense.default:
            self._note("host read", operator)
            with unset_fake_temporarily():
                return torch.zeros((), dtype=args[0].dtype).item()
        try:
            return operator(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):  # such as `nonzero`, or a boolean index
            self._note("host read", operator)
            raise

    def _note_copy(self, operator: Any, *, to_host: bool, non_blocking: bool) -> None:
        if to_host or not non_blocking:
            self._note("host read" if to_host else "blocking copy", operator)

    def _note(self, kind: Kind, operator: Any) -> None:
        frame = [frame for frame in traceback.extract_stack() if frame.filename.startswith(_OWN_FOLDERS)][-1]
        place = f"{Path(frame.filename).relative_to(_ROOT)}:{frame.lineno}"
        self.findings.append(Finding(kind, str(operator), frame.name, place))


def _on_host(operator: Any, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    if any(isinstance(tensor, FakeTensor) for tensor in tensors):
        return operator(*args, **kwargs)
    with unset_fake_temporarily():
        return operator(*args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {}))
