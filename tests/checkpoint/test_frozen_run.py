"""Runs that a release stopped have to resume. make_frozen_run.py says how such a folder is made."""

import json
import shutil
from pathlib import Path

import pytest

import sft_app
from tests.checkpoint import make_default_run
from tests.checkpoint.make_frozen_run import STOPPED_AT, results
from tests.training.support import Run

HERE = Path(__file__).parent


@pytest.mark.parametrize(("name", "ranks"), [("frozen_run", 1), ("frozen_lora_fsdp", 2)])
def test_a_run_of_an_earlier_version_exports_traces_evaluates_and_resumes(name, ranks, tmp_path, monkeypatch, capsys):
    # All use the model and the data of the first.
    shutil.copytree(HERE / "frozen_run", tmp_path / name, ignore=shutil.ignore_patterns("run"))
    monkeypatch.chdir(shutil.copytree(HERE / name, tmp_path / name, dirs_exist_ok=True))
    expected = json.loads(Path("expected.json").read_text())

    assert sft_app.main(["export", "run_dir=run"]) == 0
    assert sft_app.main(["trace", "run_dir=run", "step=2"]) == 0
    assert all(sample["line"] for sample in json.loads(Path("run/trace-2.json").read_text())["samples"])
    assert sft_app.main(["evaluate", "run_dir=run", "data.path=chats.jsonl", "evaluate.max_new_tokens=2"]) == 0

    run = Run(Path("run"), tuple(expected["command"][1:]))
    assert run.train() == 0 if ranks == 1 else run.train_on_ranks(ranks) == [0] * ranks
    said = capsys.readouterr().out
    assert f"Resuming from run/checkpoints/step-{STOPPED_AT:08d}" in said
    assert "Changed from" not in said
    assert results(Path("run")) == [pytest.approx(line, rel=1e-4) for line in expected["results"]]


@pytest.mark.parametrize("release", ["50c931a", "6c44cae"])
def test_a_run_under_a_releases_defaults_resumes_with_the_same_command(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / f"defaults_{release}", tmp_path / release))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    make_default_run.write_inputs()
    assert sft_app.main([*make_default_run.COMMAND, "run_dir=run", "logger.report=false"]) == 0
    expected = json.loads(Path("expected.json").read_text())
    assert len(expected) > 3 and results(Path("run")) == [pytest.approx(line, rel=1e-5) for line in expected]
