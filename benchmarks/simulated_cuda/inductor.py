"""Runs what Inductor generates for the simulated card: its own allocations and products, and each fused kernel.

Inductor fuses and plans memory as for a real card. Only Triton is left out: a kernel is counted, and never built.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch._inductor import config, scheduler
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

# Called for each launch of a fused kernel, with the bytes that it reads and writes.
OnKernel = Callable[[int], None]


@contextmanager
def simulated_inductor(on_kernel: OnKernel) -> Iterator[None]:
    def define_kernel(_: Any, source: str, schedule: Any, kernel: TritonKernel) -> str:
        name = f"fused_{V.graph.wrapper_code.next_kernel_suffix()}"
        _, _, arguments, _ = kernel.args.python_argdefs()
        V.graph.wrapper_code.header.writeline(f"{name} = Kernel({[own.name for own in arguments]!r})")
        return name

    def no_source(kernel: Any, name: str | None = None) -> str:
        kernel.inductor_meta = kernel.triton_meta = {}
        return ""

    class Kernel:
        def __init__(self, names: list[str]) -> None:
            self._names = names

        def run(self, *arguments: Any, **_: Any) -> None:
            pairs = zip(self._names, arguments, strict=False)
            on_kernel(sum(_bytes(own) * (1 + name.startswith("in_out")) for name, own in pairs))

    def load(graph: GraphLowering) -> ModuleType:
        source = graph.codegen()[0].value
        module = ModuleType("generated")
        module.__file__, vars(module)["key"] = "generated", "generated"
        vars(module).update(_RUNTIME, Kernel=Kernel, **graph.constants)
        exec(_NOT_RUN.sub("", source), vars(module))
        return module

    with ExitStack() as stack:
        for owner, name, value in (
            (scheduler, "has_triton", lambda: True),
            (TritonKernel, "codegen_kernel", no_source),
            (TritonScheduling, "define_kernel", define_kernel),
            (GraphLowering, "compile_to_module", load),
            (torch.cuda, "_DeviceGuard", lambda index: ExitStack()),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        # All but the last need real tensors. What is made here must never reach a real run's cache.
        off = ("shape_padding", "joint_graph_constant_folding", "alignment_asserts", "size_asserts", "fx_graph_cache")
        stack.enter_context(config.patch(dict.fromkeys(off, False) | {"compile_threads": 1}))
        stack.enter_context(autograd_config.patch(enable_autograd_cache=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        yield


def _bytes(argument: Any) -> int:
    if not isinstance(argument, Tensor):
        return 0
    return min(argument.numel() * argument.element_size(), argument.untyped_storage().nbytes())


def _reinterpret(base: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
    """Inductor's own is not a view to autograd."""
    return base.as_strided(size, stride, base.storage_offset() + offset).detach()


_RUNTIME: dict[str, Any] = {
    "empty_strided_cuda": lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda"),
    "reinterpret_tensor": _reinterpret,
    "copy_if_misaligned": lambda tensor: tensor,
    "get_raw_stream": lambda index: None,
    "async_compile": SimpleNamespace(wait=lambda names: None),
}
# The generated code's first lines import Triton, and bind the names above.
_NOT_RUN = re.compile(rf"^(import triton.*|from .*(triton|get_raw_stream).*|({'|'.join(_RUNTIME)}) = .*)$", re.M)
