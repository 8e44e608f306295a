"""`retain=replay` in half precision, against the same run in fp32 on the same answers."""

from qualify.commands import Run
from qualify.context import Context, require
from qualify.data import WORDS, write_jsonl
from qualify.machine import FP32
from qualify.small_runs import PRECISION_NAMES, compare_curves, curves, make_inputs


def run(context: Context) -> None:
    inputs, half = make_inputs(context), context.machine.half_precision
    prompts = write_jsonl(inputs.model.with_name("general.jsonl"), [{"prompt": word} for word in WORDS])
    words = [*inputs.overrides, "retain=replay", f"retain.path={prompts}"]
    with context.check(f"replay, {PRECISION_NAMES[half]}") as check:
        # The first run samples the answers into the cache, and the second reads them.
        trained = Run(context, "half", [*words, f"trainer.precision={half}"]).command("train")
        expected = curves(Run(context, "fp32", [*words, f"trainer.precision={FP32}"]).command("train"))
        require("failed the check" not in trained.output, "a part failed the check before step 1")
        compare_curves(check, trained, expected, half)
