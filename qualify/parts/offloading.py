"""Offloaded activations change no bit. A copy that races with the layers would."""

from qualify.commands import Run
from qualify.context import Context, require
from qualify.small_runs import PRECISION_NAMES, curves, make_inputs


def run(context: Context) -> None:
    half = context.machine.half_precision
    words = [*make_inputs(context).overrides, f"trainer.precision={half}", "trainer.deterministic=true"]
    words += ["model.gradient_checkpointing=true", "batch.tokens_per_micro_batch=512"]
    with context.check(f"offloaded against recomputed, {PRECISION_NAMES[half]}") as check:
        kept, offloaded = (
            curves(Run(context, str(offloads), [*words, f"model.offload_activations={offloads}"]).command("train"))
            for offloads in (False, True)
        )
        require(kept == offloaded, f"the losses and gradient norms differ: {offloaded}, not {kept}")
        check.detail = "losses and gradient norms are bit-equal"
