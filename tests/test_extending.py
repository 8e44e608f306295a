"""Runs the examples of docs/extending.md, on a tiny model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import sft_app
from tests.helpers import read_jsonl

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


def test_the_examples_run(base_words, chat_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copy(chat_file, "my.jsonl")
    tiny = [word for word in base_words if not word.startswith(("data.path", "trainer.max_steps", "optimizer"))]
    load_config = sft_app.load_config
    monkeypatch.setattr(sft_app, "load_config", lambda words: load_config([*tiny, *words]), raising=False)

    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if named := re.match(r"# (\S+\.(yaml|py))\n", code):
            Path(named[1]).write_text(code)
        elif language == "bash":
            words = shlex.split(code.replace("\\\n", "").partition("sft-app ")[2])
            assert sft_app.main([*words, *tiny, "trainer.max_steps=5"]) == 0
        else:
            exec(code, {})

    assert list(Path("logs").rglob("metrics.csv"))
    steps = read_jsonl(Path("runs/mine/metrics.jsonl"))[1:]
    assert steps[-1]["budget/left"] <= 0 < steps[-2]["budget/left"]
    assert all(step["train/objective"] < step["train/loss"] for step in steps)
    printed = [float(loss) for loss in re.findall(r"(?m)^[123] (\d\.\d+)$", capsys.readouterr().out)]
    assert printed == pytest.approx([step["train/loss"] for step in read_jsonl(Path("runs/api/metrics.jsonl"))[1:]])
    for folder in ("runs/sgd/export", "runs/mine/export", "runs/api/export", "tuned"):
        assert Path(folder, "model.safetensors").is_file()
