"""The `state_dict` of each Lightning callback, in a file that is read back without running any code."""

import io
import pickle
from collections.abc import Iterable

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from sft_app.errors import InputError
from sft_app.storage.urls import Location

CALLBACKS_FILE = "callbacks.pt"


def dump_states(callbacks: Iterable[Callback]) -> tuple[bytes | None, list[str]]:
    """The file's content, if any callback has a state, and what is wrong with each state that had to be left out."""
    states, problems = {}, []
    for callback in callbacks:
        if not (state := callback.state_dict()):
            continue
        try:
            torch.load(io.BytesIO(_dumps(state)), map_location="cpu", weights_only=True)
            states[callback.state_key] = state
        except (pickle.PickleError, TypeError, AttributeError):
            problems.append(
                f"The state_dict of the callback {callback.state_key} could not be restored on a resume. Keep to "
                "tensors, Python's numbers, strings, lists and dicts, or use torch.serialization.add_safe_globals."
            )
    return _dumps(states) if states else None, problems


def restore_states(callbacks: Iterable[Callback], folder: Location) -> None:
    """A callback that was added since the save starts afresh."""
    path = folder / CALLBACKS_FILE
    try:
        states = (
            torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True) if path.exists() else {}
        )
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds an object whose class is not allowed here. Allow it with "
            "torch.serialization.add_safe_globals, as the run that saved it did."
        ) from error
    for callback in callbacks:
        if callback.state_key in states:
            # EarlyStopping saves this argument among its state, which would undo a change of it.
            arguments = {"patience": callback.patience} if isinstance(callback, EarlyStopping) else {}
            callback.load_state_dict(states[callback.state_key] | arguments)


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()
