"""DDP, FSDP2 and HSDP on every card, against one device in fp32."""

from qualify import reference
from qualify.commands import Run
from qualify.context import Context
from qualify.machine import BF16, FP32
from qualify.results import NOT_RUN, CheckResult
from qualify.small_runs import (
    PRECISION_NAMES,
    backend_labels,
    compare_curves,
    curves,
    make_inputs,
    need_precision,
    require_fast_path,
    train_kill_and_resume,
)


def run(context: Context) -> None:
    cards, half = context.machine.cards, context.machine.half_precision
    if not cards:
        context.record(CheckResult("several ranks over NCCL", NOT_RUN, "needs a card"))
    ranks, transport = max(cards, 2), context.machine.transport
    inputs = make_inputs(context)
    expected = curves(Run(context, "one", [*inputs.overrides, f"trainer.precision={FP32}"]).command("train"))
    labels = {precision: next(iter(backend_labels(context, precision).values())) for precision in (FP32, half)}

    def make_run(strategy: str, precision: str, launched: int, *overrides: str) -> Run:
        need_precision(context, precision)
        words = [*inputs.overrides, f"trainer={strategy}", f"trainer.precision={precision}", *overrides]
        return Run(context, f"{strategy}-{precision}-{len(context.recorded())}", words, launched)

    def judge(check: CheckResult, trained: Run, precision: str) -> None:
        require_fast_path(trained, labels[precision])
        compare_curves(check, trained, expected, precision)

    with context.check(f"ddp, fp32, {ranks} ranks over {transport}") as check:
        # Here the command starts its own ranks. The others are started as by torchrun, which saves their imports.
        launched, words = (ranks, []) if cards == 1 else (1, [f"trainer.devices={ranks}"])
        judge(check, make_run("ddp", FP32, launched, *words).command("train"), FP32)
    for strategy, precision in (("ddp", half), ("fsdp", FP32)):
        with context.check(f"{strategy}, {PRECISION_NAMES[precision]}, {ranks} ranks over {transport}") as check:
            judge(check, make_run(strategy, precision, ranks).command("train"), precision)
    with context.check(f"fsdp, bf16, {ranks} ranks over {transport}, resumed") as check:
        resumed = train_kill_and_resume(make_run("fsdp", BF16, ranks, "checkpoint.every_steps=3"))
        reference.check_export(check, resumed, inputs, BF16)
        judge(check, resumed, BF16)
    with context.check(f"context parallelism, bf16, {ranks} ranks over {transport}") as check:
        judge(check, make_run("fsdp", BF16, ranks, f"trainer.context_parallel={ranks}").command("train"), BF16)
    shards = max(cards // 2, 2)
    with context.check(f"hsdp, bf16, 2 × {shards} ranks over {transport}") as check:
        judge(check, make_run("hsdp", BF16, 2 * shards, f"trainer.shard_size={shards}").command("train"), BF16)
