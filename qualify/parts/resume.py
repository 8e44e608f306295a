"""Train, SIGKILL, the same command again, and `export`, against a run that was never broken."""

import shutil

from qualify import reference
from qualify.commands import Run
from qualify.context import Context, require
from qualify.data import Row
from qualify.small_runs import make_inputs, train_kill_and_resume


def run(context: Context) -> None:
    inputs, half = make_inputs(context), context.machine.half_precision
    words = [*inputs.overrides, f"trainer.precision={half}", "trainer.deterministic=true", "checkpoint.every_steps=3"]
    unbroken = Run(context, "unbroken", [*words, "checkpoint.background=true"])
    resumed = Run(context, "resumed", words)
    with context.check("killed and resumed, against unbroken") as check:
        train_kill_and_resume(resumed)
        unbroken.command("train")
        for ours, theirs in zip(resumed.lines(), unbroken.lines(), strict=True):
            differing = [
                f"{key} {ours.get(key)}, not {value}" for key, value in _untimed(theirs) if ours.get(key) != value
            ]
            require(not differing, f"step {theirs['step']} has {'; '.join(differing[:2])}")
        require(_weights(resumed) == _weights(unbroken), "the metrics are equal, but the exported weights differ")
        check.detail = "metrics and exported weights are bit-equal"
    with context.check("resumed from a background save") as check:
        branch = f"checkpoint.resume_from={unbroken.folder / 'checkpoints' / 'step-00000006'}"
        branched = Run(context, "branched", [*words, branch]).command("train")
        require(_weights(branched) == _weights(unbroken), "the exported weights differ")
    with context.check("`export`, loaded by transformers") as check:
        shutil.rmtree(resumed.folder / "export", ignore_errors=True)
        reference.check_export(check, resumed.command("export"), inputs, half)


def _untimed(line: Row) -> list[tuple[str, float]]:
    return [(key, value) for key, value in line.items() if not key.startswith("throughput/")]


def _weights(trained: Run) -> bytes:
    return (trained.folder / "export" / "model.safetensors").read_bytes()
