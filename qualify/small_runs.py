"""The small model and data on which runs are compared, and what is asked of such a run."""

import math
from dataclasses import dataclass
from pathlib import Path

from qualify import models
from qualify.commands import Run
from qualify.context import Context, NotRun, require
from qualify.data import WORDS, random_chats, write_jsonl
from qualify.machine import BF16, FP16, FP32
from qualify.results import CheckResult
from sft_app.errors import InputError
from sft_app.model.attention.backends import AttentionNeeds, Backend, choose_backend

STEPS, LEARNING_RATE, FLOAT8 = 8, 5e-4, "float8"
PRECISION_NAMES = {FP32: "fp32", BF16: "bf16", FP16: "fp16"}
# The largest relative error of any step's loss, and of its gradient norm.
TOLERANCES = {FP32: (2e-4, 2e-3), BF16: (1e-2, 5e-2), FP16: (2e-3, 2e-2), FLOAT8: (2e-2, 1e-1)}
Curves = tuple[list[float], list[float]]  # the loss and the gradient norm, by step


@dataclass(frozen=True)
class Inputs:
    model: Path
    chats: Path
    held_out: Path
    overrides: tuple[str, ...]


def small_shape(context: Context) -> models.Shape:
    return models.SMALL if context.machine.cards else models.TOY


def make_inputs(context: Context, shape: models.Shape | None = None, *, large_scores: bool = False) -> Inputs:
    """The chats begin with one system prompt, which the runs have to compute once."""
    shape = shape or small_shape(context)
    model, system = context.scratch / shape.name, " ".join(WORDS * 3)
    context.call(models.save_config, model, shape)
    context.call(models.save_weights, model, shape, "cpu", large_scores)
    chats = write_jsonl(context.scratch / "chats.jsonl", random_chats(400, system=system))
    held_out = write_jsonl(context.scratch / "held_out.jsonl", random_chats(8, seed=1, system=system))
    overrides = (
        f"model.name={model}",
        f"data.path={chats}",
        f"data.val_path={held_out}",
        "data.max_length=256",
        f"batch.tokens_per_step={4096 if context.machine.cards else 1024}",
        "packing.require=true",
        "packing.share_prefixes=true",
        f"trainer.max_steps={STEPS}",
        f"optimizer.lr={LEARNING_RATE}",
        "scheduler=constant",
        "scheduler.warmup_steps=0",
    )
    return Inputs(model, chats, held_out, overrides)


def need_precision(context: Context, precision: str) -> None:
    if precision == BF16 and not context.machine.has_bf16:
        raise NotRun("this card has no bf16")


def backend(context: Context, name: str, precision: str) -> Backend:
    """Starts CUDA, so it belongs inside `context.call`."""
    need_precision(context, precision)
    try:
        return choose_backend(name, AttentionNeeds(64), context.machine.device, precision)[0]
    except InputError as error:
        raise NotRun(str(error).partition("cannot run: ")[2].partition(". Use")[0] or str(error)) from error


def backend_labels(context: Context, precision: str) -> dict[str, str]:
    """What a run calls each back end that can run here, by name. `auto` has to choose the first."""
    return context.call(_labels, context, precision)


def _labels(context: Context, precision: str) -> dict[str, str]:
    labels = {}
    for name in ("flash", "varlen", "portable"):
        try:
            labels[name] = backend(context, name, precision).label
        except NotRun as reason:
            print(f"{name} in {precision}: {reason}")
    return labels


def require_fast_path(run: Run, label: str) -> None:
    """That it packed is seen to by `packing.require=true`."""
    require(f", {label} attention," in run.output, f"the run did not use {label} attention")
    require(not run.series("train/skipped"), "the run skipped a step whose loss or gradient was not finite")


def curves(run: Run) -> Curves:
    return run.series("train/loss"), run.series("train/grad_norm")


def worst_error(found: list[float], wanted: list[float]) -> float:
    errors = [abs(ours / theirs - 1) for ours, theirs in zip(found, wanted, strict=True)]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def compare_curves(check: CheckResult, run: Run, wanted: Curves, precision: str) -> None:
    found = curves(run)
    require(len(found[0]) == len(found[1]) == STEPS, f"{len(found[1])} of {STEPS} steps had a finite gradient")
    loss, norm = map(worst_error, found, wanted)
    loss_limit, norm_limit = TOLERANCES[precision]
    check.figures |= {"loss_error": loss, "grad_norm_error": norm, "losses": found[0], "reference_losses": wanted[0]}
    check.detail = f"loss within {loss:.1e} (limit {loss_limit:.0e}), gradient norm {norm:.1e} ({norm_limit:.0e})"
    require(loss <= loss_limit and norm <= norm_limit, check.detail)
    before, *_, after = run.series("val/loss")
    require(after < 0.98 * before, f"nothing was learned: the held-out loss went from {before:.3f} to {after:.3f}")


def train_kill_and_resume(run: Run) -> Run:
    """`run` has to save every three steps."""
    speed = "throughput/effective_tokens_per_s"
    before = run.command("train", kill_in_step=6).series(speed)
    after = run.command("train").series(speed)
    # A run that began again would end with the same weights. Only the timings tell it from one that resumed.
    require(after[:3] == before[:3] and after[3] != before[3], "the run did not resume from the checkpoint of step 3")
    return run
