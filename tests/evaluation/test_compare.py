"""`compare`."""

import json

import pytest

from sft_app import main
from sft_app.evaluation.compare import compare
from tests.helpers import random_chats, read_jsonl, write_jsonl
from tests.report.browser import drawn

MARKUP = "<img src=x onerror=alert(1)> [bold]$x^$"


@pytest.fixture(scope="module")
def sweep(base_words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    marked = {"messages": [{"role": role, "content": MARKUP} for role in ("user", "assistant")]}
    held_out = write_jsonl(folder / "held_out.jsonl", [marked, *random_chats(11, seed=4)])
    words = [*base_words, f"data.val_path={held_out}", "trainer.max_steps=4", f"run_dir={folder / 'sweep'}"]
    assert main(["train", "-m", *words, "data.val_fraction=0", "optimizer.lr=1e-4,1e-2,1e-3"]) == 0
    runs = sorted(path.parent for path in folder.glob("sweep/*/run.json"))
    for run in runs[:2]:
        assert main(["evaluate", f"run_dir={run}", "evaluate.max_new_tokens=3"]) == 0
    return folder / "sweep", runs


def test_a_sweep_is_ranked_and_its_one_key_is_named(sweep):
    folder, runs = sweep
    comparison = compare([str(folder)])
    losses = {run.name: read_jsonl(run / "metrics.jsonl")[-1]["val/loss"] for run in runs}
    assert [run.name for run in comparison.runs] == sorted(losses, key=losses.get)
    assert comparison.tables["What differs in the config"][1] == [["optimizer.lr", "0.01", "0.001", "0.0001"]]
    assert not comparison.warnings and runs[2].name in comparison.notes[-1]

    first, second = (json.loads((run / "evaluation.json").read_text())["models"]["tuned"] for run in runs[:2])
    _, worse = (row for row in comparison.tables["Evaluation, with 95% intervals"][1] if row[0] == "loss")
    assert float(worse[3]) == pytest.approx(abs(first["overall"]["loss"] - second["overall"]["loss"]), abs=1e-4)
    assert float(worse[4]) < 0.01


def test_the_terminal_and_the_page_show_users_text_as_text(sweep, tmp_path, capsys):
    assert main(["compare", str(sweep[0])]) == 0
    assert "optimizer.lr" in capsys.readouterr().out
    assert MARKUP in [text.strip() for text in drawn(sweep[0] / "compare.html", tmp_path).texts]


def test_runs_validated_on_other_rows_are_not_ranked(sweep, unbroken, tmp_path, capsys):
    assert main(["compare", str(sweep[1][0]), str(unbroken.folder), "--output", str(tmp_path / "page.html")]) == 0
    assert "cannot be ranked" in "".join(capsys.readouterr())
    assert "validated on different rows" in (tmp_path / "page.html").read_text()
    assert main(["compare", str(unbroken.folder)]) == main(["compare", str(tmp_path), str(unbroken.folder)]) == 2
