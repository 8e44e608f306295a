"""The tensors in a model's folder, under their names on disk. Each is read only when it is asked for."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from sft_app.hub.models import WEIGHT_FILES


class StoredTensors(Mapping[str, Tensor]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[str, Path | Tensor] = {}
        self._types: dict[str, str] = {}
        for path in _weight_files(folder):
            if path.suffix != ".safetensors":
                self._places |= load_state_dict(path)
                continue
            with safe_open(path, "pt") as file:
                self._places |= dict.fromkeys(names := file.keys(), path)
                self._types |= {name: file.get_slice(name).get_dtype() for name in names}

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(place := self._places[name], Tensor):
            return place
        with safe_open(place, "pt") as file:  # the file stays mapped only as long as the tensor lives
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def has_one_byte_values(self, name: str) -> bool:
        return self._types.get(name, "").startswith(("F8", "F4", "I8", "U8"))


def _weight_files(folder: Path) -> list[Path]:
    """The files of `folder` that transformers reads the weights from."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    for single in [named.removesuffix(".index.json")] if named else WEIGHT_FILES:
        if (folder / single).is_file():
            return [folder / single]
        if (index := folder / f"{single}.index.json").is_file():
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise FileNotFoundError(f"{folder} has no {' or '.join(WEIGHT_FILES)}")
