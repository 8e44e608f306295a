"""A hybrid, a mixture of experts and QLoRA: `verify` on each fast path, and half-precision training against fp32."""

import json
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from qualify.commands import Run
from qualify.context import Context, NotRun, require
from qualify.machine import FP32
from qualify.results import CheckResult
from qualify.small_runs import PRECISION_NAMES, Inputs, compare_curves, curves, make_inputs, small_shape

_KERNELS = {"qwen3_5_text": ("fla", "causal_conv1d"), "bamba": ("mamba_ssm", "causal_conv1d")}
_LEARNING_RATE = "optimizer.lr=1e-3"  # at the usual one, adapters and delta nets learn too little in so few steps


def run(context: Context) -> None:
    shape, half = small_shape(context), PRECISION_NAMES[context.machine.half_precision]
    head = shape.hidden // shape.heads
    families: dict[str, dict[str, Any]] = {
        "qwen3_5_text": {
            "layer_types": ["linear_attention", "full_attention"] * (shape.layers // 2),
            "head_dim": head,
            **{f"linear_{name}_head_dim": head for name in ("key", "value")},
            **{f"linear_num_{name}_heads": shape.heads for name in ("key", "value")},
        },
        "bamba": {
            "attn_layer_indices": [1],
            "mamba_n_heads": 2 * shape.heads,
            "mamba_d_state": 16,
            "mamba_chunk_size": 64,
        },
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": shape.hidden},
    }
    inputs = {
        name: make_inputs(context, replace(shape, name=name, family=name, settings=own))
        for name, own in families.items()
    }
    with context.check(f"qwen3_5_text, context parallelism, 2 ranks over {context.machine.transport}") as check:
        words = [*inputs["qwen3_5_text"].overrides, _LEARNING_RATE]
        expected = curves(Run(context, "whole", [*words, f"trainer.precision={FP32}"]).command("train"))
        split = Run(context, "split", [*words, "trainer.context_parallel=2"], 2).command("train")
        compare_curves(check, split, expected, context.machine.half_precision)
    for family, own in inputs.items():
        with context.check(f"{family}, {half}") as check:
            _verify_and_train(context, check, own, family)
        if family in _KERNELS:
            with context.check(f"{family}, boundaries in its kernels") as check:
                if not (context.machine.cards and all(map(find_spec, _KERNELS[family]))):
                    raise NotRun(f"needs a GPU, with {' and '.join(_KERNELS[family])} installed")
                # `verify` fails if it had to drop the kernels. Shared prefixes would go round some of them.
                words = [*own.overrides, "packing.share_prefixes=false", "verify.packs=1"]
                output = Run(context, f"{family}-kernels", words).command("verify").output
                require("slow, plain PyTorch" not in output, "a kernel does not import, or takes no boundaries")
    for name, own in (("dense", make_inputs(context)), ("experts", inputs["qwen3_moe"])):
        with context.check(f"QLoRA, {name}, {half}") as check:
            if not find_spec("bitsandbytes"):
                raise NotRun("needs bitsandbytes")
            _verify_and_train(context, check, own, f"qlora-{name}", "lora=qlora")


def _verify_and_train(context: Context, check: CheckResult, inputs: Inputs, name: str, *overrides: str) -> None:
    half, words = context.machine.half_precision, [*inputs.overrides, _LEARNING_RATE, *overrides]
    trained = Run(context, name, [*words, f"trainer.precision={half}", "verify.packs=1"])
    report = json.loads((trained.command("verify").folder / "verify.json").read_text(encoding="utf-8"))
    require(report["share_prefixes"] and report["mode"] == "packed", "it was not packed with shared prefixes")
    expected = curves(Run(context, f"{name}-fp32", [*words, f"trainer.precision={FP32}"]).command("train"))
    compare_curves(check, trained.command("train"), expected, half)
