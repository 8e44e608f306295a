"""Weights and optimizer state in a `torch.distributed.checkpoint` folder, which any number of ranks can read."""

import json
import pickle
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import AdamW, Optimizer

from sft_app.console import slow_progress
from sft_app.distributed.experts import without_padding
from sft_app.errors import CommandError, InputError
from sft_app.model.parts import text_only_name
from sft_app.storage.urls import Location

# torch says this even when it is told `no_dist=True`, and it reads as if the checkpoint were in doubt.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized", UserWarning)

# The key of the optimizer's non-tensor state. It is stored as JSON in a byte tensor, since torch would pickle it.
_VALUES = "optimizer_values"
# The entries of a parameter group that the config and the schedule set.
_GROUP_SETTINGS = ("params", "lr", "initial_lr", "weight_decay", "max_lr", "min_lr", "max_momentum", "base_momentum")
# If a run averages its weights, the keys under "model." hold the average, and those under this prefix the live weights.
_LIVE = "live."
Average = dict[str, Tensor] | None  # the moving average of each trained weight, by name
_INDEX_FILE = ".metadata"
_INDEX_PARTS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles the checkpoint's index. Like `weights_only=True`, it allows only the classes that an index needs."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _INDEX_PARTS:
            return super().find_class(module, name)
        if module in ("torch", Metadata.__module__) and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, torch.dtype) or (isinstance(found, type) and found.__module__ == Metadata.__module__):
                return found
        raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which no checkpoint needs")


class _Files(FileSystem):
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def create_stream(self, path: Any, mode: str) -> Any:
        return (self._folder / Path(path).name).open("rb")


class _Reader(FileSystemReader):
    def __init__(self, folder: Location) -> None:
        super().__init__(".")
        self.fs = self._files = _Files(folder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with self._files.create_stream(_INDEX_FILE, "rb") as file:
            index: Metadata = _IndexUnpickler(file).load()
        # torch reads tensors with weights_only=True, but other entries without it.
        if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it holds something other than tensors")
        return index


class _Writer(FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Leaves out the folder's path, since checkpoints are moved and shared."""
        return StorageMeta()


class _SaveProgress(DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__()
        self._done, self._show = count(), slow_progress(not dist.is_initialized() or dist.get_rank() == 0)

    def resolve_data(self, write_item: Any) -> Any:
        self._show("Saving", next(self._done), len(self.plan.items))
        return super().resolve_data(write_item)


class _LoadProgress(DefaultLoadPlanner):
    def finish_plan(self, new_plan: Any) -> Any:
        self._done, self._total = count(), len(new_plan.items)
        self._show = slow_progress(not dist.is_initialized() or dist.get_rank() == 0)
        return new_plan

    def commit_tensor(self, read_item: Any, tensor: Tensor) -> None:
        self._show("Loading the checkpoint", next(self._done), self._total)


def save_tensors(tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup | None) -> None:
    """Each rank of `group` writes its shard. If one fails, all raise OSError."""
    try:
        save(
            tensors, storage_writer=_Writer(folder), planner=_SaveProgress(), process_group=group, no_dist=group is None
        )
    except CheckpointException as error:
        raise OSError(_cause(error)) from error


def _read_index(folder: Location) -> dict[str, Any]:
    with _reading(folder):
        return _Reader(folder).read_metadata().state_dict_metadata


def saved_weights(folder: Location) -> frozenset[str]:
    """The names of the model's weights that the checkpoint holds."""
    return frozenset(key.removeprefix("model.") for key in _read_index(folder) if key.startswith("model."))


def load_tensors(tensors: dict[str, Tensor], folder: Location, group: dist.ProcessGroup | None) -> None:
    """Fills `tensors` in place, in their dtype and sharding. They have to include every saved weight."""
    require_all_weights_used(folder, [key.removeprefix("model.") for key in tensors])
    load_some_tensors(tensors, folder, group)


def require_all_weights_used(folder: Location, names: list[str]) -> None:
    with _reading(folder):
        if unused := sorted(saved_weights(folder).difference(names, map(text_only_name, names))):
            raise pickle.UnpicklingError(f"this model has no place for model.{unused[0]}")


def load_some_tensors(tensors: dict[str, Tensor], folder: Location, group: dist.ProcessGroup | None = None) -> None:
    saved = _read_index(folder)
    with _reading(folder):
        load(
            {_saved_key(key, saved): tensor for key, tensor in tensors.items()},
            storage_reader=_Reader(folder),
            planner=_LoadProgress(),
            process_group=group,
            no_dist=group is None,
        )


def _saved_key(key: str, saved: Container[str]) -> str:
    return text_only_name(key) if key not in saved and text_only_name(key) in saved else key


def model_tensors(model: nn.Module, average: Average = None, prefix: str = "model.") -> dict[str, Tensor]:
    """The trained weights by checkpoint key. Frozen weights are not saved, since the base model has them."""
    trained = average or {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    return without_padding(model, {prefix + name: tensor for name, tensor in trained.items()})


def optimizer_tensors(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """The optimizer's state, by checkpoint key."""
    state = {
        key: holder[index]
        for key, (holder, index) in _state_slots(model, optimizer).items()
        # A group entry that still has its default value is a setting, which a resumed run takes from its config.
        if key.startswith("optimizer.") or holder[index] is not optimizer.defaults.get(index)
    }
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    if values := {key: value for key, value in state.items() if key not in tensors}:
        tensors[_VALUES] = torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)
    return tensors


def training_tensors(model: nn.Module, optimizer: Optimizer, average: Average = None) -> dict[str, Tensor]:
    """The trained weights and the optimizer's state."""
    tensors = optimizer_tensors(model, optimizer)
    if type(optimizer) is AdamW:  # the format holds AdamW's moments even before the first update
        fresh = {weight for weight in _optimized(optimizer) if not optimizer.state.get(weight)}
        for name, weight in model.named_parameters():
            if weight in fresh:
                tensors |= {f"optimizer.{name}.{key}": torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
    live = model_tensors(model, prefix=_LIVE) if average else {}
    return model_tensors(model, average) | live | without_padding(model, tensors)


def load_training_state(
    model: nn.Module,
    optimizer: Optimizer,
    folder: Location,
    group: dist.ProcessGroup | None,
    *,
    updates: int,
    average: Average = None,
) -> None:
    """Loads the weights and a new optimizer's state from a checkpoint that was saved after `updates` updates."""
    saved = _read_index(folder)
    weights = model_tensors(model, prefix=_LIVE if any(key.startswith(_LIVE) for key in saved) else "model.")
    require_all_weights_used(folder, [key.partition(".")[2] for key in weights])
    if average:
        load_some_tensors(model_tensors(model, average), folder, group)
    state = _optimizer_state_to_load(model, optimizer, folder, saved, updates) if updates else {}
    load_some_tensors(weights | without_padding(model, state), folder, group)


def _optimizer_state_to_load(
    model: nn.Module, optimizer: Optimizer, folder: Location, saved: dict[str, Any], updates: int
) -> dict[str, Tensor]:
    """Creates the optimizer's state, restores its non-tensor values, and returns its tensors by checkpoint key."""
    values = {}
    if _VALUES in saved:
        text = torch.empty(saved[_VALUES].size, dtype=torch.uint8)
        with _reading(folder):
            load({_VALUES: text}, storage_reader=_Reader(folder), no_dist=True)
        values = json.loads(bytes(text.tolist()))
    _create_state(optimizer)
    if type(optimizer) is AdamW:
        for state in optimizer.state.values():
            state["step"].fill_(updates)

    keys = {key for key in saved if not key.startswith(("model.", _LIVE)) and key != _VALUES} | values.keys()
    now = _state_slots(model, optimizer)
    names = {_saved_key(key, keys): key for key in now}
    slots = {key: now[name] for key, name in names.items()}
    if differing := sorted(
        (keys - slots.keys()) | {key for key in slots.keys() - keys if key.startswith("optimizer.")}
    ):
        raise InputError(
            f"{folder} holds other state than this {type(optimizer).__name__} keeps, such as {differing[0]}. "
            "Resume with the optimizer and the arguments that saved it, or use a new run_dir."
        )
    tensors = {}
    for key, (holder, index) in slots.items():
        if key in values:
            holder[index] = values[key]
        elif key in keys:
            tensors[names[key]] = holder[index]
    return tensors


def _optimized(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def _state_slots(model: nn.Module, optimizer: Optimizer) -> dict[str, tuple[Any, Any]]:
    """For each checkpoint key, the dict or list that holds the value, and its index there."""

    def walk(key: str, holder: Any, index: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
        value = holder[index]
        if isinstance(value, dict | list):
            for inner in value if isinstance(value, dict) else range(len(value)):
                yield from walk(f"{key}.{inner}", value, inner)
        else:
            yield key, (holder, index)

    names: dict[Any, str] = {weight: name for name, weight in model.named_parameters()}
    slots: dict[str, tuple[Any, Any]] = {}
    for owner in optimizer.state:
        slots.update(walk(f"optimizer.{names.get(owner, owner)}", optimizer.state, owner))
    if type(optimizer) is AdamW:  # its step counters all equal the run's count of updates
        return {key: slot for key, slot in slots.items() if slot[1] != "step"}
    for number, group in enumerate(optimizer.param_groups):  # some optimizers keep their running estimates here
        slots |= {f"optimizer_group.{number}.{name}": (group, name) for name in group if name not in _GROUP_SETTINGS}
    return slots


def _create_state(optimizer: Optimizer) -> None:
    """Makes the optimizer create its state, with a step whose learning rate and gradients are zero.

    Only the optimizer knows the dtypes, devices and sharding of that state. The step changes no weight.
    """
    groups = [dict(group) for group in optimizer.param_groups]
    gradients = {weight: weight.grad for weight in _optimized(optimizer)}
    for weight, gradient in gradients.items():
        weight.grad = torch.zeros_like(weight) if gradient is None else gradient.zero_()
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * 0
    optimizer.step()
    for group, before in zip(optimizer.param_groups, groups, strict=True):
        group.update(before)
    for weight, gradient in gradients.items():
        weight.grad = gradient


@contextmanager
def _reading(folder: Location) -> Iterator[None]:
    try:
        yield
    except (CheckpointException, pickle.UnpicklingError) as error:
        for failure, _ in error.failures.values() if isinstance(error, CheckpointException) else ():
            if isinstance(failure, CommandError):  # a bucket is out of reach
                raise failure from None
        cause = _cause(error) if isinstance(error, CheckpointException) else error
        raise InputError(f"{folder} cannot be loaded: {cause}. Use another checkpoint, or a new run_dir.") from error


def _cause(error: CheckpointException) -> str:
    failure = next(iter(error.failures.values()))[0]
    # torch.save reports a failed write as a wrong file position, with the system's error behind it.
    cause = failure.__context__ if isinstance(failure.__context__, OSError) else failure
    return (cause.strerror if isinstance(cause, OSError) else None) or str(cause).partition("\n")[0]
