"""Each stage of ZeRO on every card, against one device in fp32."""

from importlib.util import find_spec

from qualify import reference
from qualify.commands import Run
from qualify.context import Context, require
from qualify.machine import BF16, FP32
from qualify.results import NOT_RUN, CheckResult
from qualify.small_runs import PRECISION_NAMES, compare_curves, curves, make_inputs, train_kill_and_resume


def run(context: Context) -> None:
    if not find_spec("deepspeed"):
        context.record(CheckResult("ZeRO", NOT_RUN, "needs deepspeed"))
        return
    machine, inputs = context.machine, make_inputs(context)
    ranks, half = max(machine.cards, 2), BF16 if machine.has_bf16 else FP32
    expected = curves(Run(context, "one", [*inputs.overrides, f"trainer.precision={FP32}"]).command("train"))
    words = [*inputs.overrides, "trainer=deepspeed", f"trainer.precision={half}", "checkpoint.every_steps=3"]
    for stage, offloads in ((1, False), (2, False), (3, False), (2, True), (3, True)):
        title = (
            f"stage {stage}{', offloaded' * offloads}, {PRECISION_NAMES[half]}, {ranks} ranks over {machine.transport}"
        )
        with context.check(title) as check:
            options = [f"trainer.zero_stage={stage}", f"trainer.cpu_offload={offloads}"]
            trained = Run(context, f"{stage}-{offloads}", [*words, *options], ranks)
            trained = train_kill_and_resume(trained) if (stage, offloads) == (3, False) else trained.command("train")
            require("failed" not in trained.output, "a part failed the check before step 1")
            reference.check_export(check, trained, inputs, half)
            compare_curves(check, trained, expected, half)
