"""Compiled float8 products, against the same run in fp32."""

from importlib.util import find_spec

import torch

from qualify.commands import Run
from qualify.context import Context, NotRun, require
from qualify.machine import BF16, FP32
from qualify.small_runs import FLOAT8, compare_curves, curves, make_inputs
from sft_app.model.patches.float8 import OLDEST_CARD


def run(context: Context) -> None:
    with context.check("float8 against fp32") as check:
        need_float8(context)
        words = make_inputs(context).overrides
        expected = curves(Run(context, "fp32", [*words, f"trainer.precision={FP32}"]).command("train"))
        options = [f"trainer.precision={BF16}", "model.float8=true", f"model.compile={bool(context.machine.cards)}"]
        trained = Run(context, "float8", [*words, *options]).command("train")
        require("failed" not in trained.output, "a part failed the check before step 1")
        compare_curves(check, trained, expected, FLOAT8)


def need_float8(context: Context) -> None:
    if not find_spec("torchao"):
        raise NotRun("needs torchao")
    if context.machine.cards and context.call(torch.cuda.get_device_capability) < OLDEST_CARD:
        raise NotRun("this card has no float8")
