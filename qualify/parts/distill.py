"""Learning from a teacher in half precision, against the same run in fp32."""

from dataclasses import replace

from qualify.commands import Run
from qualify.context import Context, require
from qualify.machine import FP32
from qualify.small_runs import PRECISION_NAMES, compare_curves, curves, make_inputs, small_shape


def run(context: Context) -> None:
    shape, half = small_shape(context), context.machine.half_precision
    teacher = make_inputs(context, replace(shape, name="teacher", layers=shape.layers + 1)).model
    words = [*make_inputs(context).overrides, f"distill.teacher={teacher}", "distill.weight=0.1"]
    with context.check(f"a teacher, {PRECISION_NAMES[half]}") as check:
        expected = curves(Run(context, "fp32", [*words, f"trainer.precision={FP32}"]).command("train"))
        trained = Run(context, "half", [*words, f"trainer.precision={half}"]).command("train")
        require("failed the check" not in trained.output, "a part failed the check before step 1")
        compare_curves(check, trained, expected, half)
