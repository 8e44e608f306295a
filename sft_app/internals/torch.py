"""Every use of a private name of torch. Those of the compiler are looked up on use, since it is slow to import."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage, nn

from sft_app.internals import private

_private = partial(private, "torch")


@cache
def _imported(module: str, name: str) -> Any:
    with suppress(ImportError):  # `private` names what is missing
        import_module(f"torch.{module}")
    return _private(torch, f"{module}.{name}")


if TYPE_CHECKING:  # torch.distributed has the stores too, but untyped
    from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    from torch.distributed import HashStore, PrefixStore, Store, TCPStore

    FakeTensorMode = _imported("_subclasses", "FakeTensorMode")
    TorchDispatchMode = _imported("utils._python_dispatch", "TorchDispatchMode")

__all__ = ["FakeTensorMode", "HashStore", "PrefixStore", "Store", "TCPStore", "TorchDispatchMode"]  # for mypy

tree_leaves = _imported("utils._pytree", "tree_leaves")
tree_map_only = _imported("utils._pytree", "tree_map_only")
softmax_backward = _private(torch, "ops.aten._softmax_backward_data")


def varlen_attention_backward(*arguments: Any) -> Any:
    """The operator exists once `torch.nn.attention.varlen` has been imported."""
    return _private(torch, "ops.torch_attn._varlen_attn_backward")(*arguments)


def has_backward_hooks(tensor: Tensor) -> bool:
    return bool(_private(tensor, "_backward_hooks"))


def forward_hooks(model: nn.Module) -> Iterator[Any]:
    """Those of all its modules, and those that torch runs for every module."""
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        yield from _private(torch, f"nn.modules.module._global{name}").values()
        for module in model.modules():
            yield from _private(module, name).values()


def local_storage(dtensor: Tensor) -> UntypedStorage:
    """Unlike `to_local`, this runs no operator that a dispatch mode would see."""
    storage: UntypedStorage = _private(dtensor, "_local_tensor").untyped_storage()
    return storage


def storage_id(storage: UntypedStorage) -> int:
    """Unlike `data_ptr`, it stays the same when the storage is resized, and fake tensors have one too."""
    return int(_private(storage, "_cdata"))


@contextmanager
def replaced_weights(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside, `module` has `tensors` as buffers, in place of any parameters of those names."""
    parameters = _private(module, "_parameters")
    before = dict(parameters)
    for name in tensors:
        parameters.pop(name, None)
    _private(module, "_buffers").update(tensors)
    try:
        yield
    finally:
        for name in tensors:
            delattr(module, name)
        parameters.clear()  # so that their order is restored too
        parameters.update(before)


def flatten_mesh(mesh: Any, name: str) -> Any:
    return _private(mesh, "_flatten")(name)


def abort_process_groups() -> None:
    _imported("distributed.distributed_c10d", "_abort_process_group")()


def reset_fsdp_iteration(model: Any) -> None:
    """Recovers from a crash on every rank, which leaves FSDP in the middle of an iteration."""
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        return
    # Before torch 2.13: end the iteration as a backward pass would, then the forward pass.
    root = _private(model, "_get_fsdp_state")()
    _private(root, "_root_post_backward_final_callback")()
    _private(root, "_state_ctx").iter_forward_root = None


@contextmanager
def compiler_settings(*, dynamo: dict[str, Any], shapes: dict[str, Any], autograd: dict[str, Any]) -> Iterator[None]:
    """Inside, the configs of the compiler's three stages have these values."""
    configs = {"_dynamo.config": dynamo, "fx.experimental._config": shapes, "_functorch.config": autograd}
    with ExitStack() as stack:
        for module, settings in configs.items():
            for name in settings:
                _imported(module, name)
            stack.enter_context(_imported(module, "patch")(**settings))
        yield


def inductor(graph: Any, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """What `torch.compile` does with a traced graph by default. The options are for speed, and 2.11 lacks one."""
    known = {name: options[name] for name in _imported("_inductor", "list_options")() if name in options}
    compiled: Callable[..., Any] = _imported("_inductor", "compile")(graph, inputs, known)
    return compiled


def mark_static(tensor: Tensor, dim: int) -> None:
    """The compiler then takes that size for a constant."""
    _imported("_dynamo", "mark_static")(tensor, dim)


def turn_off_autograd_cache() -> None:
    """Compiled kernels stay cached. Only the traced graphs, whose key leaves out a DTensor's local shard, do not."""
    _imported("_functorch.config", "enable_autograd_cache")
    import_module("torch._functorch.config").enable_autograd_cache = False  # type: ignore[attr-defined]


def uses_default_compiler_cache() -> bool:
    module = "_inductor.runtime.cache_dir_utils"
    return bool(_imported(module, "cache_dir")() == _imported(module, "default_cache_dir")())
