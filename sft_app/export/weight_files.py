"""Writes tensors into safetensors files one by one, so that they never all have to be in memory."""

import json
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

# A model up to this size is one file. A larger one has about 16, so that a file is a small part of it.
ONE_FILE_BYTES = 2**30
_FILES, _LARGEST_FILE = 16, 2**32
_WEIGHTS = "model.safetensors"


class WeightFiles:
    def __init__(self, folder: Path, total_bytes: int) -> None:
        self._folder = folder
        self._limit = min(total_bytes // _FILES, _LARGEST_FILE) if total_bytes > ONE_FILE_BYTES else 4 * ONE_FILE_BYTES
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = 0
        self._written: list[list[str]] = []

    def add(self, name: str, tensor: Tensor) -> None:
        """Queues a copy of the tensor, since a file cannot hold two tensors that share memory."""
        self._pending[name] = tensor.contiguous().clone()
        self._pending_bytes += tensor.nbytes
        if self._pending_bytes >= self._limit:
            self._flush()

    def close(self) -> None:
        self._flush()
        count, weight_map = len(self._written), dict[str, str]()
        for number, names in enumerate(self._written, 1):
            file = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else _WEIGHTS
            (self._folder / f"{number}.part").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            (self._folder / f"{_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    def _flush(self) -> None:
        if self._pending:
            self._written.append(list(self._pending))
            save_file(self._pending, self._folder / f"{len(self._written)}.part", {"format": "pt"})
            self._total_bytes += self._pending_bytes
            self._pending, self._pending_bytes = {}, 0
