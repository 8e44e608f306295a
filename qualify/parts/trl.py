"""Tokens/s against TRL's SFTTrainer at its best, by benchmarks/throughput.py."""

import json
import random
import subprocess
import sys
from importlib.util import find_spec

from qualify import models
from qualify.context import Context, NotRun, require
from qualify.data import WORDS, Row, write_jsonl
from qualify.machine import ROOT

_STEPS, _PACKS, _CHATS = 5, 8, 2000


def run(context: Context) -> None:
    machine = context.machine
    shape, pack = (models.QWENS[-1], 4096) if machine.cards else (models.TOY, 256)
    with context.check(f"full: {shape.name}, {_PACKS * pack:,} tokens a step") as check:
        if not all(map(find_spec, ("trl", "datasets"))):
            raise NotRun("needs trl and datasets")
        model, results = context.scratch / shape.name, context.scratch / "rates.json"
        context.call(models.save_config, model, shape)
        context.call(models.save_weights, model, shape, "cpu")
        words = [
            f"model.name={model}",
            f"model.compile={bool(machine.cards)}",  # as `auto` has it in a run of real length
            f"data.path={write_jsonl(context.scratch / 'chats.jsonl', _chats(pack // 8))}",
            f"data.cache_dir={context.scratch / 'cache'}",
            f"data.max_length={pack}",
            f"batch.tokens_per_step={_PACKS * pack}",
            "packing.share_prefixes=false",
            "logger=none",
        ]
        options = [f"--steps={_STEPS}", f"--json={results}"] + ["--trl=packed-sdpa"] * (not machine.cards)
        command = [sys.executable, "-m", "benchmarks.throughput", "own", *words, *options]
        require(subprocess.run(command, cwd=ROOT, check=False).returncode == 0, "the benchmark failed; see the log")
        rates = json.loads(results.read_text())
        check.figures["tokens_per_s"] = dict(rates)
        ours, best = rates.pop("sft_app"), max(rates, key=rates.get)
        check.detail = f"{ours:,.0f} tokens/s, {ours / rates[best]:.2f}× {best}"


def _chats(most_words: int) -> list[Row]:
    rng = random.Random(0)

    def turn(role: str, most: int) -> Row:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(most // 8, most)))}

    return [{"messages": [turn("user", most_words // 2), turn("assistant", most_words)]} for _ in range(_CHATS)]
