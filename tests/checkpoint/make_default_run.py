"""Writes a tiny run that a release stopped under its default settings, and the results that it would have reached.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/checkpoint/make_default_run.py tests/checkpoint/defaults_RELEASE

It uses the model of `frozen_run`, and rows that are made again from a seed.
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
from tests.checkpoint.make_frozen_run import results
from tests.helpers import random_chats, write_jsonl
from tests.training.faults import Signal

COMMAND = ["train", "model.name=model", "data.path=chats.jsonl", "trainer.precision=32-true", "logger=none"]


def write_inputs():
    shutil.copytree(Path(__file__).with_name("frozen_run") / "model", "model")
    dropped = {"messages": [{"role": "user", "content": "sing"}, {"role": "assistant", "content": "a bird " * 1100}]}
    write_jsonl(Path("chats.jsonl"), [*random_chats(900), dropped])


def main(target):
    with tempfile.TemporaryDirectory() as name, chdir(name):
        os.environ["XDG_CACHE_HOME"] = name
        write_inputs()
        assert sft_app.main([*COMMAND, "run_dir=unbroken"]) == 0
        Signal(1)(pytest.MonkeyPatch())
        assert sft_app.main([*COMMAND, "run_dir=run"]) == 75
        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
        shutil.copytree("run", target / "run", ignore=shutil.ignore_patterns(".lock", "report.html"))
        (target / "expected.json").write_text(json.dumps(results(Path("unbroken")), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
