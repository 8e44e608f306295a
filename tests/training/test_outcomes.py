"""What a run ends with: which step is exported, a divergence, and the commands that go on from it."""

import json
import re
import shlex

import pytest

import sft_app
from tests.helpers import random_chats, write_jsonl
from tests.training import faults
from tests.training.support import Run


def exported_step(run):
    return json.loads((run.folder / "export" / ".sft_app.json").read_text())["step"]


def named_command(text, lead):
    return shlex.split(re.search(rf"{lead}: sft-app (.*)", text)[1])


def with_val_losses(patch, *losses):
    values = iter(losses)
    patch.setattr("sft_app.run.run.validation_metrics", lambda *_: {"val/loss": next(values), "val/token_accuracy": 0})


@pytest.mark.parametrize("words", [(), ("data.val_fraction=0",)], ids=["validated", "not validated"])
def test_a_diverged_run_has_no_export_until_one_is_asked_for(run, capsys, words):
    run = run.at("run", "optimizer.lr=3", "trainer.max_steps=2", *words)
    assert run.train() == 1 and run.train() == 1
    said = capsys.readouterr().err
    assert said.count("The run diverged: its loss on the rows of step 1") == 2
    assert not (run.folder / "export").exists() and run.checkpoints() == [2]
    assert sft_app.main([*named_command(said, "all the same"), "export.check=false"]) == 0 and run.weights()


def test_a_run_whose_steps_were_all_skipped_has_no_export(run, monkeypatch, capsys):
    faults.InfiniteGradient((1, 2))(monkeypatch)
    assert run.train("trainer.max_steps=2") == 1
    assert "every step was skipped" in capsys.readouterr().err and not (run.folder / "export").exists()


def test_overfitting_is_no_divergence(run, tmp_path):
    rows = [{"prompt": f"question {number}", "response": "red cat sleeps"} for number in range(4)]
    others = [{"prompt": "another", "response": "ZQXJKW#@%&"}]
    files = [
        f"data.path={write_jsonl(tmp_path / 'a.jsonl', rows)}",
        f"data.val_path={write_jsonl(tmp_path / 'b.jsonl', others)}",
    ]
    assert run.train(*files, "data.val_fraction=0", "optimizer.lr=3e-2", "trainer.max_steps=20") == 0
    first, last = run.series("val/loss")
    assert last > 1.3 * first and exported_step(run) == 20


def test_early_stopping_exports_the_best_step_and_evaluate_takes_any(run, monkeypatch):
    with_val_losses(monkeypatch, 4, 3, 2, 2.5, 2.6)
    stopping = ("callbacks=early_stopping", "callbacks.early_stopping.patience=2", "trainer.val_every_steps=1")
    assert run.train(*stopping) == 0
    assert run.checkpoints() == [2, 4] and exported_step(run) == 2

    def evaluated(*words):
        assert sft_app.main(["evaluate", f"run_dir={run.folder}", "evaluate.max_new_tokens=0", *words]) == 0
        result = json.loads((run.folder / "evaluation.json").read_text())
        return result["step"], result["models"]["tuned"]["overall"]["loss"]

    best, last = evaluated(), evaluated("export.checkpoint=last")
    assert (best[0], last[0], exported_step(run)) == (2, 4, 2) and last[1] < best[1]
    assert sft_app.main(["export", f"run_dir={run.folder}", "export.checkpoint=last"]) == 0
    assert evaluated() == last


@pytest.mark.parametrize(("length", "exports_best"), [((), True), (("trainer.epochs=4",), False)])
def test_an_automatic_length_exports_the_best_epoch(run, tmp_path, monkeypatch, length, exports_best):
    with_val_losses(monkeypatch, 4, 3, 1, 2, 2.5)
    words = [word for word in run.words if not word.startswith(("trainer.max_steps", "data.val_fraction"))]
    run = Run(run.folder, (*words, f"data.path={write_jsonl(tmp_path / 'few.jsonl', random_chats(10))}"))
    assert run.train("batch.tokens_per_step=1024", "trainer.val_every_steps=1", *length) == 0
    assert run.series("step")[-1] == 4 and exported_step(run) == (2 if exports_best else 4)


def test_the_named_commands_go_on_from_a_finished_run(run, tmp_path, capsys):
    few = write_jsonl(tmp_path / "few.jsonl", random_chats(12))
    words = [word for word in run.words if not word.startswith("trainer.max_steps")]
    run = Run(run.folder, (*words, f"data.path={few}", "trainer.epochs=1"))
    assert run.train() == 0
    steps = exported_step(run)
    assert run.train("optimizer.lr=5e-4") == 2 and "would have no effect" in capsys.readouterr().err
    assert run.train("trainer.max_steps=5") == 2
    assert sft_app.main(named_command(capsys.readouterr().err, "To train longer")) == 0
    assert steps < exported_step(run) == 5

    assert run.train() == 0
    stage_2 = named_command(capsys.readouterr().out, "other data")
    quick = [word for word in run.words if not word.startswith(("model.name", "data.path"))]
    assert sft_app.main([*(word.replace("FILE", str(few)) for word in stage_2), *quick]) == 0
    base = run.weights()
    assert run.train("trainer.epochs=9") == 2 and "base model of the run" in capsys.readouterr().err
    assert run.train() == 0
    assert sft_app.main(named_command(capsys.readouterr().out, "To train it longer")) == 0
    assert run.series("step")[-1] == 10 and all(weight.equal(base[name]) for name, weight in run.weights().items())
    assert sft_app.main(["export", f"run_dir={run.folder}-2"]) == 0
