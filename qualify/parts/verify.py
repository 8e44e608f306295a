"""`sft-app verify` accepts correct kernels, and finds every fast path in use."""

import json
from dataclasses import replace

from qualify.commands import Run
from qualify.context import Context, require
from qualify.machine import FP16
from qualify.results import CheckResult
from qualify.small_runs import PRECISION_NAMES, Inputs, backend_labels, make_inputs, small_shape


def run(context: Context) -> None:
    half, shape = context.machine.half_precision, small_shape(context)
    labels, dense = backend_labels(context, half), make_inputs(context)
    first = next(iter(labels.values()))
    for name, label in labels.items():
        with context.check(f"{name}, {PRECISION_NAMES[half]}, recomputation") as check:
            _verify(context, check, dense, label, half, f"model.attention={name}", "model.gradient_checkpointing=true")
    with context.check("auto, fp16") as check:
        _verify(context, check, dense, first, FP16)
    with context.check(f"auto, {PRECISION_NAMES[half]}, large scores") as check:
        _verify(context, check, make_inputs(context, replace(shape, name="large"), large_scores=True), first, half)
    with context.check(f"auto, {PRECISION_NAMES[half]}, experts") as check:
        settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": shape.hidden}
        experts = make_inputs(context, replace(shape, name="experts", family="qwen3_moe", settings=settings))
        _verify(context, check, experts, first, half)


def _verify(context: Context, check: CheckResult, inputs: Inputs, label: str, precision: str, *overrides: str) -> None:
    words = [*inputs.overrides, f"trainer.precision={precision}", "verify.packs=1", *overrides]
    folder = Run(context, str(len(context.recorded())), words).command("verify").folder
    report = json.loads((folder / "verify.json").read_text(encoding="utf-8"))
    expected = {"passed": True, "mode": "packed", "attention": label, "share_prefixes": True, "lean_layers": True}
    for key, value in expected.items():
        require(report[key] == value, f"verify.json has {key}={report[key]}, not {value}")
    for verdict in report["verdicts"]:
        check.figures[verdict["title"]] = {
            found["name"]: {"value": found["value"], "tolerance": found["tolerance"]}
            for found in verdict["checks"]
            if found["tolerance"]
        }
    check.detail = f"packed, with shared prefixes and lean layers; {label}"
