"""A run that an earlier version stopped has to resume. make_frozen_run.py says how it was made."""

import json
import shutil
from pathlib import Path

import pytest

import sft_app
from tests.checkpoint.make_frozen_run import STOPPED_AT, results


@pytest.mark.parametrize("name", ["frozen_run"])
def test_a_run_of_an_earlier_version_exports_traces_and_resumes(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(name), tmp_path / name))
    expected = json.loads(Path("expected.json").read_text())

    assert sft_app.main(["export", "run_dir=run"]) == 0
    assert sft_app.main(["trace", "run_dir=run", "step=2"]) == 0
    assert all(sample["line"] for sample in json.loads(Path("run/trace-2.json").read_text())["samples"])

    assert sft_app.main(expected["command"]) == 0
    assert f"Resuming from run/checkpoints/step-{STOPPED_AT:08d}" in capsys.readouterr().out
    assert results(Path("run")) == [pytest.approx(line, rel=1e-4) for line in expected["results"]]
