"""State dicts in a checkpoint's `.pt` files, which are read back without running any code."""

import io
import pickle
from typing import Any

import torch

from sft_app.errors import InputError
from sft_app.storage.urls import Location

KEEP_IT_PLAIN = (
    "Keep to tensors, Python's numbers, strings, lists and dicts, or use torch.serialization.add_safe_globals."
)


def to_bytes(state: object) -> bytes:
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def is_restorable(state: object) -> bool:
    try:
        _from_bytes(to_bytes(state))
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def read_state(path: Location) -> dict[str, Any]:
    """Loads a state dict, or returns an empty one if the checkpoint has no such file."""
    try:
        return _from_bytes(path.read_bytes()) if path.exists() else {}
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds an object whose class is not allowed here. Allow it with "
            "torch.serialization.add_safe_globals, as the run that saved it did."
        ) from error


def _from_bytes(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
