"""Lightning's own callbacks that would do nothing, or the wrong thing, in a run of one long epoch."""

from collections.abc import Iterator, Sequence

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)

from sft_app.errors import InputError
from sft_app.lightning import internals
from sft_app.lightning.ema import EMA

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_AVERAGING = "its average would reach neither the checkpoints nor the export. Use callbacks=ema, or sft_app.EMA()"
_REFUSED: dict[type, str] = {
    WeightAveraging: _AVERAGING,
    StochasticWeightAveraging: _AVERAGING,
    LearningRateFinder: "Tuner.lr_find cannot rewind a run. Keep optimizer.lr=auto, or compare short runs, as in: "
    "sft-app train -m optimizer.lr=1e-5,1e-4,1e-3 trainer.max_steps=30",
    BatchSizeFinder: "a step is planned in tokens. batch.tokens_per_micro_batch=auto finds what fits the memory",
    GradientAccumulationScheduler: "a step is planned in tokens. Set batch.tokens_per_step",
    BaseFinetuning: "the trained weights are the same for a whole run. Set model.freeze",
}


def check_callbacks(callbacks: Sequence[Callback], *, validates: bool, is_sharded: bool) -> None:
    if problems := [problem for callback in callbacks for problem in _problems(callback, validates, is_sharded)]:
        raise InputError("\n".join(problems)).as_collective()
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and not validates:
            internals.save_without_validation(callback)


def refuse_what_reads_weights(module: LightningModule, callbacks: Sequence[Callback], strategy: str) -> None:
    """Under an engine, the model has no gradients and only rounded weights. A hook would silently do nothing."""
    problems = ["cannot keep an average of the weights" for callback in callbacks if isinstance(callback, EMA)]
    for owner, base in ((module, LightningModule), *((callback, Callback) for callback in callbacks)):
        hooks = (name for name in _GRADIENT_HOOKS if getattr(type(owner), name) is not getattr(base, name))
        problems += [f"has no gradients to show {type(owner).__name__}.{name}" for name in hooks]
    if problems:
        raise InputError(f"trainer={strategy} {problems[0]}. Leave that out, or use trainer=fsdp.").as_collective()


def _problems(callback: Callback, validates: bool, is_sharded: bool) -> Iterator[str]:
    name, monitor = type(callback).__name__, str(getattr(callback, "monitor", None))
    if reason := next((reason for kind, reason in _REFUSED.items() if isinstance(callback, kind)), None):
        yield f"{name} is not supported: {reason}"
    elif isinstance(callback, ModelCheckpoint) and is_sharded:
        yield (
            "No Trainer could load what ModelCheckpoint writes under FSDP or DeepSpeed. Leave it out: the run saves "
            "its own checkpoints, by checkpoint.every_steps, checkpoint.keep and checkpoint.keep_best."
        )
    elif isinstance(callback, ModelCheckpoint) and internals.saves_by_the_clock(callback):
        yield (
            "ModelCheckpoint(train_time_interval) never saves under manual optimization. Use every_n_train_steps, "
            "or checkpoint.every_minutes with make_trainer."
        )
    elif not validates and (isinstance(callback, EarlyStopping) or monitor.startswith("val/")):
        yield (
            f"{name} looks at {monitor} after each validation, and this run has no validation samples. "
            "Raise data.val_fraction, or set data.val_path."
        )
