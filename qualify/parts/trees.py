"""Prefixes held across micro-batches, and the work that no target depends on left out, against the reference model."""

from qualify import reference
from qualify.commands import Run
from qualify.context import Context, require
from qualify.data import WORDS, random_chats, write_jsonl
from qualify.small_runs import PRECISION_NAMES, compare_curves, make_inputs

_SYSTEM = " ".join(WORDS * 10)  # most of a micro-batch


def run(context: Context) -> None:
    inputs, half, expected = make_inputs(context), context.machine.half_precision, None
    write_jsonl(inputs.chats, random_chats(400, system=_SYSTEM))
    write_jsonl(inputs.held_out, random_chats(8, seed=1, system=_SYSTEM))
    sizes = ["batch.tokens_per_step=2048", "batch.tokens_per_micro_batch=256", f"trainer.precision={half}"]
    for name, setting in {
        "plain": "model.gradient_checkpointing=false",
        "recomputed": "model.gradient_checkpointing=true",
    }.items():
        with context.check(f"held prefixes, {name}, {PRECISION_NAMES[half]}") as check:
            trained = Run(context, name, [*inputs.overrides, *sizes, setting]).command("train")
            require("failed the check" not in trained.output, "a part failed the check before step 1")
            # A held prefix has the step's first pass to itself.
            passes = [min(step["samples"]["micro_batch"]) for step in trained.lines("samples.jsonl")]
            require(all(passes), "a step did not hold its prefix")
            expected = expected or context.call(reference.train_like, trained, inputs)
            compare_curves(check, trained, expected, half)
