"""Runs whole commands on a `cuda` device whose tensors have values, which the CPU computes.

python -m tests.simulated_cuda.with_values COMMAND ARGUMENTS... [-- COMMAND ARGUMENTS...]

It refuses what torch refuses of a real card: operands or a generator on another device, and NumPy.
"""
# ruff: noqa: E402

from benchmarks.simulated_cuda import guard

guard.load()

import contextlib
import sys
from itertools import groupby

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.accelerators import CUDAAccelerator
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import sft_app
import sft_app.lightning.trainer
from benchmarks.simulated_cuda import card, device

aten = torch.ops.aten
_TAKE_HOST_TENSORS = (aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, **layout, device=device.DEVICE)
        tensor.values_on_host = values
        return tensor

    def tolist(self):
        return self.values_on_host.tolist()

    def __tensor_flatten__(self):  # so that `Module.to` keeps each parameter's identity
        return ["values_on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["values_on_host"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, args, kwargs or {})


class Device(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _compute(operator, args, kwargs or {})


def _compute(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    given = {id(tensor.values_on_host): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    target = kwargs.get("device") or (device.DEVICE if given else torch.device("cpu"))
    if not (given or target.type == "cuda"):
        return operator(*args, **kwargs | ({"pin_memory": False} if kwargs.get("pin_memory") else {}))
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]
    is_copy = operator.overloadpacket is aten.copy_
    if given and on_host and (operator.overloadpacket not in _TAKE_HOST_TENSORS or not (is_copy or args[0].is_cuda)):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
    if (generator := kwargs.get("generator")) is not None and generator.initial_seed() not in _DeviceGenerator.seeds:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if torch.Tag.inplace_view in operator.tags:
        operator(args[0].values_on_host, *args[1:], **kwargs)
        return return_and_correct_aliasing(operator, args, kwargs, args[0])
    values, options = tree_map_only(OnDevice, lambda tensor: tensor.values_on_host, (args, kwargs))
    if operator is aten.histc.default:  # a CPU counts only floats
        return OnDevice(operator(values[0].float(), *values[1:], **options).to(values[0].dtype))
    result = operator(*values, **options | ({"device": torch.device("cpu")} if "device" in options else {}))
    if target.type != "cuda" or (is_copy and not args[0].is_cuda):
        return result
    result = tree_map_only(
        torch.Tensor, lambda found: given[id(found)] if id(found) in given else OnDevice(found), result
    )
    return return_and_correct_aliasing(operator, args, kwargs, result) if operator.is_view and given else result


class _DeviceGenerator(torch.Generator):
    """An operator gets a copy of its generator, so the seed is what shows the device."""

    seeds = frozenset({2**40})

    def manual_seed(self, seed):
        _DeviceGenerator.seeds |= {2**40 + seed}
        return super().manual_seed(2**40 + seed)


class _Generators(type):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)

    def __call__(cls, device="cpu"):
        return _DeviceGenerator() if torch.device(device).type == "cuda" else torch._C.Generator()


def patch_torch():
    device.patch_torch()
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would go round the dispatch mode
    torch.Generator, torch.Tensor.pin_memory = _Generators("Generator", (), {}), lambda tensor: tensor
    torch.cuda.device_count, torch.cuda.mem_get_info = lambda: 1, lambda *_: (card.MEMORY_BYTES,) * 2
    torch.cuda.device = lambda *_: contextlib.nullcontext()
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    for name in ("memory_reserved", "max_memory_allocated", "reset_peak_memory_stats", "empty_cache"):
        setattr(torch.cuda, name, lambda *_: 0)
    LightningModule.cpu = lambda module: (
        module
    )  # unlike real ones, these tensors cannot move while others refer to them
    CUDAAccelerator.is_available = staticmethod(lambda: True)


def main(*words):
    patch_torch()
    with Device():
        for is_separator, argv in groupby(words, "--".__eq__):
            if not is_separator and (code := sft_app.main(list(argv))):
                return code
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
