"""LoRA in half precision with recomputation, against LoRA in fp32. Then its merged export."""

from qualify import reference
from qualify.commands import Run
from qualify.context import Context
from qualify.machine import FP32
from qualify.small_runs import PRECISION_NAMES, backend_labels, compare_curves, curves, make_inputs, require_fast_path


def run(context: Context) -> None:
    inputs, half = make_inputs(context), context.machine.half_precision
    words = [*inputs.overrides, "lora=default", "optimizer.lr=1e-3"]
    trained = Run(context, "half", [*words, f"trainer.precision={half}", "model.gradient_checkpointing=true"])
    with context.check(f"{PRECISION_NAMES[half]} against fp32") as check:
        require_fast_path(trained.command("train"), next(iter(backend_labels(context, half).values())))
        expected = Run(context, "fp32", [*words, f"trainer.precision={FP32}"]).command("train")
        compare_curves(check, trained, curves(expected), half)
    with context.check("merged export, loaded by transformers") as check:
        reference.check_export(check, trained, inputs, half)
