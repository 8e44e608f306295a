"""`sft-app train` in each precision, against the reference model trained in fp32 on one sample at a time."""

from qualify import reference
from qualify.commands import Run
from qualify.context import Context, require
from qualify.machine import BF16, FP16, FP32
from qualify.small_runs import (
    PRECISION_NAMES,
    backend_labels,
    compare_curves,
    make_inputs,
    need_precision,
    require_fast_path,
)


def run(context: Context) -> None:
    inputs, expected = make_inputs(context), None
    for precision in (FP32, BF16, FP16):
        with context.check(f"{PRECISION_NAMES[precision]} against the reference model") as check:
            need_precision(context, precision)
            label = next(iter(backend_labels(context, precision).values()))
            trained = Run(context, precision, [*inputs.overrides, f"trainer.precision={precision}"]).command("train")
            require_fast_path(trained, label)
            computed, effective = (sum(trained.series(f"tokens/{name}")) for name in ("computed_per_step", "per_step"))
            require(computed < effective, "the run did not share prefixes")
            expected = expected or context.call(reference.train_like, trained, inputs)
            compare_curves(check, trained, expected, precision)
            check.detail += f"; {label}"
