"""Lightning's own callbacks that would do nothing, or the wrong thing, in a run of one long epoch."""

from collections.abc import Iterator, Sequence

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging, WeightAveraging

from sft_app.errors import InputError


def adopt_callbacks(callbacks: Sequence[Callback], *, validates: bool) -> None:
    if problems := [problem for callback in callbacks for problem in _problems(callback, validates)]:
        raise InputError("\n".join(problems)).on_all_ranks()
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and not validates and callback._save_on_train_epoch_end is None:
            callback._save_on_train_epoch_end = True  # it would wait for a validation


def _problems(callback: Callback, validates: bool) -> Iterator[str]:
    name, monitor = type(callback).__name__, str(getattr(callback, "monitor", None))
    if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
        yield f"{name} is not supported: its average would reach neither the checkpoints nor the export. Leave it out."
    elif isinstance(callback, ModelCheckpoint) and callback._train_time_interval:
        yield (
            "ModelCheckpoint(train_time_interval) never saves under manual optimization. Use every_n_train_steps, "
            "or checkpoint.every_minutes with make_trainer."
        )
    elif not validates and (isinstance(callback, EarlyStopping) or monitor.startswith("val/")):
        yield (
            f"{name} looks at {monitor} after each validation, and this run has no validation samples. "
            "Raise data.val_fraction, or set data.val_path."
        )
