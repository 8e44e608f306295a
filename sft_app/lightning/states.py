"""The states that Lightning would put into a checkpoint of its own: of callbacks, the data module and the hooks."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping

from sft_app.checkpoint.plain_state import KEEP_IT_PLAIN, is_restorable, read_state
from sft_app.storage.urls import Location

CALLBACKS_FILE = "callbacks.pt"


def collect_states(trainer: Any, *, with_hooks: bool) -> tuple[dict[str, Any], list[str]]:
    """Returns rank 0's states by key, and what is wrong with each one that had to be left out."""
    states = {key: holder.state_dict() for key, holder in _holders(trainer).items() if trainer.is_global_zero}
    given, problems = {"global_step": trainer.global_step, "epoch": 0}, []
    for key, owner, arguments in _hook_owners(trainer) if with_hooks else ():  # on every rank, as Lightning calls them
        try:
            type(owner).on_save_checkpoint(owner, *arguments, checkpoint := dict(given))
            states[key] = checkpoint if checkpoint.keys() != given.keys() else {}
        except Exception as error:  # it may expect a whole .ckpt file, and must not cost the run its checkpoint
            problems.append(f"{key} failed ({error!r}). A run's checkpoint gives it only global_step and epoch.")
    unrestorable = [key for key, state in states.items() if state and not is_restorable(state)]
    problems += [f"The state of {key} could not be restored on a resume. {KEEP_IT_PLAIN}" for key in unrestorable]
    return {key: state for key, state in states.items() if state and key not in unrestorable}, problems


def restore_states(trainer: Any, folder: Location) -> None:
    """A callback that was added since the save starts afresh."""
    states = read_state(folder / CALLBACKS_FILE)
    for key, owner, arguments in _hook_owners(trainer):
        if key in states:
            type(owner).on_load_checkpoint(owner, *arguments, states[key])
    for key, holder in _holders(trainer).items():
        if key in states:
            # EarlyStopping saves this argument among its state, which would undo a change of it.
            typed = {"patience": holder.patience} if isinstance(holder, EarlyStopping) else {}
            holder.load_state_dict(states[key] | typed)


def _holders(trainer: Any) -> dict[str, Any]:
    return {callback.state_key: callback for callback in trainer.callbacks} | {"datamodule": trainer.datamodule}


def _hook_owners(trainer: Any) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """Each gets a dict of its own, so that one's failure costs the others nothing."""
    yield "SftModule.on_save_checkpoint", trainer.lightning_module, ()
    for callback in trainer.callbacks:
        yield f"{callback.state_key}.on_save_checkpoint", callback, (trainer, trainer.lightning_module)
