"""The states that Lightning would put into a checkpoint of its own: of callbacks, the data module and the hooks."""

from typing import Any

from lightning.pytorch.callbacks import EarlyStopping

from sft_app.checkpoint.plain_state import KEEP_IT_PLAIN, is_restorable, read_state
from sft_app.storage.urls import Location

CALLBACKS_FILE = "callbacks.pt"
_HOOKS = "on_save_checkpoint"


def collect_states(trainer: Any, *, with_hooks: bool) -> tuple[dict[str, Any], list[str]]:
    """The states by key, and what is wrong with each one that had to be left out."""
    states, problems = {key: holder.state_dict() for key, holder in _holders(trainer).items()}, []
    if with_hooks:
        module, given = trainer.lightning_module, {"global_step": trainer.global_step, "epoch": 0}
        checkpoint = dict(given)
        for owner, arguments in (*((callback, (trainer, module)) for callback in trainer.callbacks), (module, ())):
            try:
                type(owner).on_save_checkpoint(owner, *arguments, checkpoint)
            except KeyError as error:
                name = f"{type(owner).__name__}.on_save_checkpoint"
                problems.append(f"{name} reads {error}, and a run's checkpoint gives it only global_step and epoch.")
        states[_HOOKS] = checkpoint if checkpoint.keys() != given.keys() else {}
    unrestorable = [key for key, state in states.items() if state and not is_restorable(state)]
    problems += [f"The state of {key} could not be restored on a resume. {KEEP_IT_PLAIN}" for key in unrestorable]
    return {key: state for key, state in states.items() if state and key not in unrestorable}, problems


def restore_states(trainer: Any, folder: Location) -> None:
    """A callback that was added since the save starts afresh."""
    states, module = read_state(folder / CALLBACKS_FILE), trainer.lightning_module
    if checkpoint := states.get(_HOOKS):
        type(module).on_load_checkpoint(module, checkpoint)
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, module, checkpoint)
    for key, holder in _holders(trainer).items():
        if key in states:
            # EarlyStopping saves this argument among its state, which would undo a change of it.
            arguments = {"patience": holder.patience} if isinstance(holder, EarlyStopping) else {}
            holder.load_state_dict(states[key] | arguments)


def _holders(trainer: Any) -> dict[str, Any]:
    return {callback.state_key: callback for callback in trainer.callbacks} | {"datamodule": trainer.datamodule}
