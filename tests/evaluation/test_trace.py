import json

import pytest

import sft_app
from tests.helpers import random_chats, read_jsonl, write_jsonl
from tests.training import faults

QUICK = ("verify.at_start=false", "logger.report=false", "logger.generations=0", "trainer.max_steps=9")


@pytest.fixture
def data(tmp_path):
    """Row n has the id "[b]n" and is on line n + 1."""
    path = write_jsonl(
        tmp_path / "rows.jsonl", [chat | {"id": f"[b]{n}"} for n, chat in enumerate(random_chats(40), 1)]
    )
    path.write_text("\n" + path.read_text())
    return path


@pytest.fixture
def run_dir(overrides, data, tmp_path):
    """Three steps done, of nine that span two epochs."""
    with pytest.MonkeyPatch.context() as patch:
        faults.Signal(3)(patch)
        assert sft_app.main(["train", *overrides, f"data.path={data}", "data.val_fraction=0.1", *QUICK]) == 75
    return tmp_path / "run"


def trace(run_dir, word):
    assert sft_app.main(["trace", f"run_dir={run_dir}", word]) == 0
    name = word.removeprefix("step=").replace("=", "-").replace(":", "_")
    return json.loads((run_dir / f"trace-{name}.json").read_text())


def test_a_step_leads_to_its_rows_and_adds_up_to_its_metrics(run_dir, data, capsys):
    result, logged = trace(run_dir, "step=2"), read_jsonl(run_dir / "metrics.jsonl")[2]
    samples = result["samples"]
    assert sum(sample["tokens"] for sample in samples) == logged["tokens/per_step"]
    loss = sum(sample["loss"] * sample["supervised_tokens"] for sample in samples)
    assert loss / logged["tokens/supervised_per_step"] == pytest.approx(logged["train/loss"], rel=1e-6)
    lines, printed = data.read_text().split("\n"), capsys.readouterr().out
    for sample in samples:
        assert json.loads(lines[sample["line"] - 1])["id"] == sample["user_id"] == f"[b]{sample['id'][5:]}"
        assert (sample["file"], sample["domain"], sample["rank"]) == (str(data), "data", 0)
        assert sample["user_id"] in printed
    assert result["template_hash"] in printed


def test_a_sample_leads_to_its_steps_both_trained_and_to_come(run_dir, overrides, data):
    sample = trace(run_dir, "step=1")["samples"][0]["id"]
    found, to_come = trace(run_dir, f"sample={sample}"), trace(run_dir, "step=5")["samples"]
    assert [entry["loss"] is None for entry in found["samples"]][:2] == [False, True]

    assert sft_app.main(["train", *overrides, f"data.path={data}", "data.val_fraction=0.1", *QUICK]) == 0
    record = read_jsonl(run_dir / "samples.jsonl")
    assert found["steps"] == [line["step"] for line in record if sample in line["samples"]["id"]]
    assert [entry["id"] for entry in to_come] == record[4]["samples"]["id"]


def test_after_the_file_is_edited_no_line_is_guessed(run_dir, data, capsys):
    before = trace(run_dir, "step=2")["samples"]
    write_jsonl(data, random_chats(40, seed=9))
    after = trace(run_dir, "step=2")["samples"]
    assert "Changed since the run began" in capsys.readouterr().err
    assert [(entry["id"], entry["loss"]) for entry in after] == [(entry["id"], entry["loss"]) for entry in before]
    assert {entry["line"] for entry in after} == {None}


def test_what_cannot_be_traced_is_explained(run_dir, tmp_path, capsys):
    cases = {
        (): "either step=N or sample=ID",
        ("step=10",): "step=1 to 9",
        ("sample=data:999",): "No sample has the id",
        ("step=1", f"run_dir={tmp_path / 'none'}"): "holds no run",
    }
    for words, message in cases.items():
        assert sft_app.main(["trace", f"run_dir={run_dir}", *words]) == 2
        assert message in capsys.readouterr().err
    used = {sample for step in range(1, 7) for sample in (e["id"] for e in trace(run_dir, f"step={step}")["samples"])}
    held_out = min({f"data:{row}" for row in range(1, 41)} - used)
    assert trace(run_dir, f"sample={held_out}")["warnings"] == [f"{held_out} is held out for validation."]
