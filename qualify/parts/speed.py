"""Tokens/s, MFU and peak memory at real shapes, compiled and under `auto`, beside the simulated H100's."""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

from qualify import models
from qualify.commands import Run
from qualify.context import Context, NotRun, require
from qualify.data import WORDS, Row, write_jsonl
from qualify.machine import ROOT, Machine
from qualify.parts.float8 import need_float8
from qualify.results import NOT_RUN, CheckResult
from qualify.small_runs import backend_labels, require_fast_path

_WARM_UP_STEPS, _TIMED_STEPS, _PACKS = 2, 3, 8
_SUPERVISED = 0.65  # of a sample's tokens, as in the simulation
# Beside the weights and their optimizer: activations under recomputation, the loss, and the allocator's slack.
_LORA_SPARE_GIB, _FULL_SPARE_GIB = 6, 10
_CPU_LIMIT_GIB = 1  # without one, `auto` is off on a CPU


@dataclass(frozen=True)
class Workload:
    name: str
    shape: models.Shape
    tokens: int  # in a pack
    sample_tokens: int = 512
    lora: bool = False  # with one pack to a micro-batch, as other trainers' figures have it
    ranks: int = 1  # several run FSDP
    float8: bool = False

    @property
    def step_tokens(self) -> int:
        return _PACKS * self.tokens * self.ranks

    @property
    def needed_gib(self) -> float:
        """Full fine-tuning holds an fp32 weight, its gradient, two moments, and half-precision copies."""
        bytes_each, spare = (2, _LORA_SPARE_GIB) if self.lora else (20 / self.ranks, _FULL_SPARE_GIB)
        return self.shape.parameters * bytes_each / 2**30 + spare


def workloads(machine: Machine) -> list[Workload]:
    ranks = (machine.cards or 2) if machine.has_bf16 else 1
    full = [Workload("full", shape, 4096, ranks=ranks) for shape in models.QWENS]
    chosen = [
        Workload("LoRA", models.QWEN_7B, 4096, lora=True),
        Workload("float8", models.QWEN_7B, 4096, lora=True, float8=True),
        next((workload for workload in full if workload.needed_gib <= machine.free_gib), full[-1]),
        Workload("small", models.SMOLLM2, 2048),
    ]
    return chosen if machine.cards else [replace(w, shape=models.TOY, tokens=128, sample_tokens=64) for w in chosen]


def run(context: Context, name: str) -> None:
    machine = context.machine
    label = next(iter(backend_labels(context, machine.half_precision).values()))
    workload = next(workload for workload in workloads(machine) if workload.name.lower() == name)
    title = f"{workload.name}: {workload.shape.name}, {workload.ranks} × {_PACKS * workload.tokens:,} tokens a step"
    model, unpredicted = context.scratch / workload.shape.name, ""
    with context.check(title) as check:
        if machine.cards and workload.needed_gib > machine.free_gib:
            raise NotRun(f"needs {workload.needed_gib:.0f} GiB on a card, and {machine.free_gib:.0f} are free")
        if workload.float8:
            need_float8(context)
        context.call(models.save_config, model, workload.shape)
        simulation = _start_simulation(context, model, workload)
        try:
            _measure(context, check, model, workload, label)
            unpredicted = _add_prediction(check, simulation, patience=40 if machine.cards else 300)
        finally:
            simulation.kill()
            simulation.wait()
    if unpredicted:
        context.record(CheckResult(f"{workload.name}: the simulation's prediction", NOT_RUN, unpredicted))


def _measure(context: Context, check: CheckResult, model: Path, workload: Workload, label: str) -> None:
    needed, free = 2 * workload.shape.parameters + 2**30, shutil.disk_usage(model).free
    if needed > free:
        raise NotRun(f"needs {needed / 2**30:.0f} GiB in {context.scratch.parent}; set TMPDIR to a larger disk")
    context.call(models.save_weights, model, workload.shape, context.machine.device)
    steps, step_tokens = _WARM_UP_STEPS + _TIMED_STEPS, workload.step_tokens
    chats = context.call(_chats, model, workload.sample_tokens, (steps + 2) * step_tokens // workload.sample_tokens)
    words = [
        f"model.name={model}",
        "model.compile=true",  # which `auto` would skip in so short a run
        f"model.float8={workload.float8}",
        f"lora={'default' if workload.lora else 'none'}",
        f"data.path={write_jsonl(model / 'chats.jsonl', chats)}",
        f"data.max_length={workload.tokens}",
        "data.val_fraction=0",
        f"batch.tokens_per_micro_batch={workload.tokens if workload.lora else 'auto'}",
        f"batch.tokens_per_step={step_tokens}",
        "packing.require=true",
        "packing.share_prefixes=false",
        f"trainer={'fsdp' if workload.ranks > 1 else 'auto'}",
        f"trainer.precision={context.machine.half_precision}",
        f"trainer.max_steps={steps + 2}",
    ]
    words += [] if context.machine.cards else [f"trainer.memory_limit_gib={_CPU_LIMIT_GIB}"]
    # Killed, because saving and exporting would take longer than the steps, and could fill the disk.
    trained = Run(context, workload.name, words, workload.ranks).command("train", kill_in_step=steps + 1)
    require_fast_path(trained, label)
    settings = trained.output.partition("Settings: ")[2].partition(".\n")[0]
    require(", compiled" in settings, "the layers were not compiled; the log says why")
    require(min(trained.series("tokens/per_step")) > 0.98 * step_tokens, "the steps were not full")
    speed, mfu, memory = (
        trained.series(f"throughput/{name}")[_WARM_UP_STEPS:]
        for name in ("effective_tokens_per_s", "mfu", "peak_memory_gib")
    )
    found = {"tokens_per_s": median(speed) / workload.ranks, "mfu": median(mfu), "peak_gib": max(memory)}
    check.figures["measured"] = found | {"attention": label, "settings": settings, "tokens_per_s_by_step": speed}
    check.detail = f"{found['tokens_per_s']:,.0f} tokens/s a rank, {found['mfu']:.1%} MFU, {found['peak_gib']:.1f} GiB"
    require(0 < found["mfu"] < 1, f"the MFU is impossible: {check.detail}")


def _chats(model: Path, length: int, count: int) -> list[Row]:
    """Of `length` tokens each, so that every pack is full."""
    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [word for word in WORDS if len(tokenizer.encode(f"{word} {word}")) == 2]
    template = len(tokenizer.encode("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"))
    answer = round(length * _SUPERVISED) - 1
    turns = {"user": length - template - answer, "assistant": answer}
    return [
        {"messages": [{"role": role, "content": " ".join(rng.choices(words, k=size))} for role, size in turns.items()]}
        for _ in range(count)
    ]


def _start_simulation(context: Context, model: Path, workload: Workload) -> subprocess.Popen[str]:
    """It needs one core and no card, so it runs beside the measurement."""
    command = [sys.executable, "-m", "benchmarks.simulate", str(model), "--json", f"--ranks={workload.ranks}"]
    command += [f"--tokens={workload.tokens}", f"--sample-tokens={workload.sample_tokens}"]
    command += ["--lora", "--compile"] if workload.lora else [f"--auto={workload.step_tokens}"]
    command += ["--float8"] * workload.float8
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def _add_prediction(check: CheckResult, simulation: subprocess.Popen[str], *, patience: float) -> str:
    """Returns why there is none, if so."""
    try:
        output, errors = simulation.communicate(timeout=patience)
    except subprocess.TimeoutExpired:
        return f"it had not ended {patience} s after the measurement"
    if simulation.returncode:
        print(errors)
        return errors.strip().rpartition("\n")[2] or f"it exited with code {simulation.returncode}"
    found = check.figures["simulated"] = json.loads(output)
    check.detail += (
        f"; simulated {found['card']}: at most {found['tokens_per_s']:,.0f} tokens/s and {found['mfu_ceiling']:.1%},"
        f" {found['peak_gib']:.1f} GiB"
    )
    return ""
