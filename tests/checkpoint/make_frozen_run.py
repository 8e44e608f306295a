"""Writes a tiny stopped run, with the results that resuming it has to give.

    python -m tests.checkpoint.make_frozen_run tests/checkpoint/frozen_run

The committed folder stands for users' runs on disk. When its test fails, fix the code and not the folder. For a new
checkpoint format, make another folder beside it.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest

import sft_app
from tests.helpers import random_chats, read_jsonl, save_tiny_model, write_jsonl
from tests.training.faults import Signal

STOPPED_AT = 3
# Relative paths, so that the command works in any copy of the folder.
COMMAND = [
    *("train", "model.name=model", "data.path=chats.jsonl", "data.cache_dir=cache", "run_dir=run"),
    *("data.max_length=128", "data.val_fraction=0.1", "batch.tokens_per_step=384", "optimizer.lr=1e-2"),
    *("trainer.max_steps=8", "trainer.precision=32-true", "trainer.devices=1"),
    *("logger=none", "logger.report=false", "logger.generations=0"),
]
COMPARED = ("step", "train/loss", "train/grad_norm", "train/lr", "val/loss", "tokens/total")


def results(run_dir):
    return [{key: line[key] for key in COMPARED if key in line} for line in read_jsonl(run_dir / "metrics.jsonl")]


def main(target):
    with tempfile.TemporaryDirectory() as name, chdir(name):
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        save_tiny_model("model", num_hidden_layers=1, **sizes)
        write_jsonl(Path("chats.jsonl"), random_chats(30))
        assert sft_app.main([*COMMAND, "run_dir=unbroken"]) == 0
        expected = {"command": COMMAND, "results": results(Path("unbroken"))}
        Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        Signal(STOPPED_AT)(pytest.MonkeyPatch())
        assert sft_app.main(COMMAND) == 75

        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
        shutil.copytree(".", target, ignore=shutil.ignore_patterns("cache", "unbroken", ".lock"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
