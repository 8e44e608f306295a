"""Every use of a private name of DeepSpeed. It is an extra, so it is imported on use."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from sft_app.internals import private

_private = partial(private, "deepspeed")


def forget_process_groups() -> None:
    """DeepSpeed keeps them in globals, which would outlive an earlier run's in this process."""
    for module, name in (("deepspeed.utils.groups", "_WORLD_GROUP"), ("deepspeed.comm.comm", "cdb")):
        _private(import_module(module), name)
        setattr(import_module(module), name, None)


def turn_off_shared_memory() -> None:
    """On a CPU, DeepSpeed would compile an all-reduce of its own, which training does not use."""
    _private(import_module("deepspeed.ops"), "__compatible_ops__")["deepspeed_shm_comm"] = False


def give_state(engine: Any, optimizer: Any, new_state: Callable[[Any], dict[str, Any]]) -> None:
    """Stages 1 and 2 link weights to their state after the first group's update, and would miss later groups'."""
    zero, is_flat = engine.optimizer, engine.zero_optimization_stage() < 3
    in_groups = [partition for group in optimizer.param_groups for partition in group["params"]]
    for partition in in_groups if is_flat else _private(zero, "fp32_partitioned_groups_flat"):
        optimizer.state[partition] = new_state(partition)
    if is_flat:
        _private(zero, "_lazy_init_hp_params_optimizer_state")()


def is_in_backward(engine: Any) -> bool:
    return bool(_private(engine.optimizer, "_backward_active_depth"))
