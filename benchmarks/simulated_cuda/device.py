"""Makes torch.cuda answer as the simulated card, and puts models and ranks on it."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.device_interface import CudaInterface
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.simulated_cuda import card
from sft_app.model.attention.segments import AttentionTerms
from sft_app.model.attention.varlen import Offsets, torch_call
from sft_app.model.spread import exchange

DEVICE = torch.device("cuda", 0)
_PROPERTIES = SimpleNamespace(
    name=card.NAME,
    major=9,
    minor=0,
    total_memory=card.MEMORY_BYTES,
    multi_processor_count=132,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
    L2_cache_size=50 << 20,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    gcnArchName=card.NAME,
)
_KERNELS = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


class _Idle:
    """A stream or an event with nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def record(self, *args: Any) -> Self:
        return self

    wait = synchronize = wait_stream = wait_event = record_event = record


def patch_torch() -> None:
    """Call this after the imports: some libraries inspect torch.cuda as they load."""
    cuda: Any = torch.cuda
    torch.Event = torch.Stream = cuda.Event = cuda.Stream = _Idle  # type: ignore[assignment,misc]
    cuda.current_stream = lambda *args: _Idle()
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.amp.common.amp_definitely_not_available = lambda: False
    cuda.is_current_stream_capturing = lambda: False
    cuda.is_bf16_supported = lambda *args, **kwargs: True
    cuda.get_device_capability = lambda *args: (_PROPERTIES.major, _PROPERTIES.minor)
    cuda.get_device_properties = lambda *args: _PROPERTIES
    for name in ("get_device_properties", "is_bf16_supported"):  # the compiler bound these when it was imported
        setattr(CudaInterface, name, getattr(cuda, name))
    cuda.current_device, cuda.device_count = lambda: DEVICE.index, lambda: 8
    # The compiler wants no two of torch's functions to be the same object.
    for name in ("set_device", "synchronize", "_lazy_init", "set_rng_state"):
        setattr(cuda, name, lambda *args: None)
    cuda.is_available = lambda: False  # or fake tensors would open a real CUDA context
    cuda.default_generators = (torch.Generator(),)
    # The backward pass has to stay in this thread, where the dispatch modes are.
    torch.autograd.set_multithreading_enabled(False)
    # CUDA has one kernel for each. A CPU build would take them apart, and count a temporary for every piece.
    for name in ("silu_backward", "mish_backward"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CUDA"):
            _KERNELS.impl(name, lambda grad, inputs: torch.empty_like(inputs), "CUDA")
    # The result must not depend on whether these are installed.
    sys.modules.update(dict.fromkeys(("flash_attn", "flash_attn.cute", "flash_attn_interface")))  # type: ignore[arg-type]


def install_flash() -> None:
    """As if FlashAttention 3 were installed. With no values to compute, torch's kernel stands for it."""

    def attend(*tensors: Tensor, window_size: tuple[int, int], softmax_scale: float, **given: Any) -> Tensor:
        offsets = Offsets(*(given[f"{name}_{side}"] for name in ("cu_seqlens", "max_seqlen") for side in "qk"))
        window = None if window_size[0] < 0 else window_size[0] + 1
        return torch_call(*tensors, offsets, AttentionTerms(softmax_scale, window))

    sys.modules["flash_attn_interface"] = SimpleNamespace(flash_attn_varlen_func=attend)  # type: ignore[assignment]


class _FakeCuda(FakeTensorMode):
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_slow_grouped_mm(func, args):  # CUDA takes any type, and torch's rule for fake tensors only bf16
            with self:
                return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs or {}).to(args[0].dtype)
        if func is torch.ops.aten.split.Tensor and not len(args[0]) and len(args) == 2:  # its rule fails in torch 2.11
            with self:
                return list(args[0].split_with_sizes([0]))
        if func is torch.ops.aten._scaled_mm.out:  # it has no rule for fake tensors
            return kwargs["out"]
        return super().dispatch(func, types, args, kwargs or {})


def is_slow_grouped_mm(operator: Any, args: Any) -> bool:
    """Outside bf16, torch copies the groups' offsets to the host and multiplies one group at a time."""
    return operator is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16


def fake_tensors() -> FakeTensorMode:
    return _FakeCuda(allow_non_fake_inputs=True)


def move_to_device(model: nn.Module) -> None:
    """`Module.to` cannot turn a parameter into a fake one. Tied weights stay tied."""

    def on_device(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=DEVICE)

    moved = {weight: nn.Parameter(on_device(weight), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        module._parameters.update({name: moved[old] for name, old in module._parameters.items() if old is not None})
        module._buffers.update({name: on_device(old) for name, old in module._buffers.items() if old is not None})


def _even_counts(sent: Tensor, received: Tensor, rows: int) -> tuple[exchange.Counts, exchange.Counts]:
    """Fake tensors have no values to read, so every expert gets its even share of every rank's tokens."""
    counts = np.diff(np.linspace(0, rows, sent.numel() + 1).astype(int)).reshape(sent.shape).T.tolist()
    return counts, counts


@contextlib.contextmanager
def process_group(world_size: int) -> Iterator[None]:
    """This process is rank 0, and its collectives return at once."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        with (
            mock.patch.multiple(exchange, read_counts=_even_counts),
            mock.patch.object(dist.ProcessGroup, "set_timeout", lambda *args: None),
            mock.patch.object(dist.Logger, "set_runtime_stats_and_log", lambda *args: None),  # DDP has no timer here
        ):
            yield
    finally:
        dist.destroy_process_group()
