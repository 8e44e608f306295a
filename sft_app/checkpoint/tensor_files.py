"""Tensors to and from a `torch.distributed.checkpoint` folder, which any number of ranks can read."""

import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from sft_app.errors import InputError

_INDEX_FILE = ".metadata"
_INDEX_PARTS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle. Like `weights_only=True`, this builds the plain records it is made of and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _INDEX_PARTS:
            return super().find_class(module, name)
        if module in ("torch", Metadata.__module__) and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, torch.dtype) or (isinstance(found, type) and found.__module__ == Metadata.__module__):
                return found
        raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which no checkpoint needs")


class _Reader(FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / _INDEX_FILE).open("rb") as file:
            index: Metadata = _IndexUnpickler(file).load()
        # torch reads tensors with weights_only=True, but other entries without it.
        if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it holds something other than tensors")
        return index


class _Writer(FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Leaves out the folder's own path, since checkpoints are moved and shared."""
        return StorageMeta()


def save_tensors(tensors: dict[str, torch.Tensor], folder: Path, group: dist.ProcessGroup | None) -> None:
    """Each rank of `group` writes its share. If one fails, all raise OSError."""
    try:
        save(tensors, storage_writer=_Writer(folder), process_group=group, no_dist=group is None)
    except CheckpointException as error:
        raise OSError(_cause(error)) from error


def load_tensors(tensors: dict[str, torch.Tensor], folder: Path, group: dist.ProcessGroup | None) -> None:
    """Fill `tensors` in place, converting to their dtype and their sharding."""
    try:
        reader = _Reader(folder)
        saved = {key for key in reader.read_metadata().state_dict_metadata if key.startswith("model.")}
        if unused := sorted(saved - tensors.keys()):
            raise pickle.UnpicklingError(f"this model has no place for {unused[0]}")
        load(dict(tensors), storage_reader=reader, process_group=group, no_dist=group is None)
    except (CheckpointException, pickle.UnpicklingError) as error:
        cause = _cause(error) if isinstance(error, CheckpointException) else error
        raise InputError(f"{folder} cannot be loaded: {cause}. Use another checkpoint, or a new run_dir.") from error


def _cause(error: CheckpointException) -> str:
    failure = next(iter(error.failures.values()))[0]
    # torch.save reports a failed write as a wrong file position, with the system's error behind it.
    cause = failure.__context__ if isinstance(failure.__context__, OSError) else failure
    return (cause.strerror if isinstance(cause, OSError) else None) or str(cause).partition("\n")[0]
