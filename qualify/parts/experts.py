"""Expert parallelism on every card, against one device in fp32."""

from dataclasses import replace

from qualify import reference
from qualify.commands import Run
from qualify.context import Context, require
from qualify.machine import BF16, FP32
from qualify.small_runs import PRECISION_NAMES, compare_curves, curves, make_inputs, small_shape, train_kill_and_resume


def run(context: Context) -> None:
    machine, shape = context.machine, small_shape(context)
    ranks, half = max(machine.cards, 2), BF16 if machine.has_bf16 else FP32
    # With so many experts, some get no token.
    settings = {"num_experts": 16 * ranks, "num_experts_per_tok": 2, "moe_intermediate_size": shape.hidden}
    inputs = make_inputs(context, replace(shape, name="experts", family="qwen3_moe", settings=settings))
    alone = [*inputs.overrides, f"trainer.precision={FP32}"]
    expected = curves(Run(context, "one", alone).command("train"))
    spread, where = [*alone, f"trainer.expert_parallel={ranks}"], f"{ranks} ranks over {machine.transport}"
    with context.check(f"fp32, {where}") as check:
        compare_curves(check, Run(context, "fp32", spread, ranks).command("train"), expected, FP32)
    with context.check(f"{PRECISION_NAMES[half]}, recomputed, resumed, {where}") as check:
        words = [f"trainer.precision={half}", "model.gradient_checkpointing=true", "checkpoint.every_steps=3"]
        words += [f"model.compile={bool(machine.cards)}"]
        resumed = train_kill_and_resume(Run(context, "half", [*spread, *words], ranks))
        require("failed" not in resumed.output, "a part failed the check before step 1")
        reference.check_export(check, resumed, inputs, half)
        compare_curves(check, resumed, expected, half)
    with context.check(f"LoRA, {PRECISION_NAMES[half]}, two holders, 4 ranks over {machine.transport}") as check:
        lora = [*alone, "lora=default", "optimizer.lr=1e-3"]
        expected = curves(Run(context, "lora-one", lora).command("train"))
        words = ["trainer.expert_parallel=2", f"trainer.precision={half}"]
        compare_curves(check, Run(context, "lora", [*lora, *words], 4).command("train"), expected, half)
