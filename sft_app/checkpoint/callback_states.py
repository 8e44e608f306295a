"""The `state_dict` of each Lightning callback, in a file that is read back without running any code."""

import io
import pickle
from collections.abc import Iterable
from pathlib import Path

import torch
from lightning.pytorch import Callback

from sft_app.errors import InputError

CALLBACKS_FILE = "callbacks.pt"


def dump_states(callbacks: Iterable[Callback]) -> bytes | None:
    """None if no callback has a state."""
    states = {callback.state_key: state for callback in callbacks if (state := callback.state_dict())}
    for name, state in states.items():
        try:
            torch.load(io.BytesIO(_dumps(state)), map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise InputError(
                f"The state_dict of the callback {name} could not be restored on a resume. Keep to tensors, numbers, "
                "strings, lists and dicts, or allow its classes with torch.serialization.add_safe_globals."
            ).on_all_ranks() from error
    return _dumps(states) if states else None


def restore_states(callbacks: Iterable[Callback], folder: Path) -> None:
    """A callback that was added since the save starts afresh."""
    path = folder / CALLBACKS_FILE
    try:
        states = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds an object whose class is not allowed here. Allow it with "
            "torch.serialization.add_safe_globals, as the run that saved it did."
        ) from error
    for callback in callbacks:
        if callback.state_key in states:
            callback.load_state_dict(states[callback.state_key])


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()
