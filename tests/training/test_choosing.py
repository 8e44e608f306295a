"""Further validation sets, intervals in epochs, and scoring every checkpoint."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from tests.helpers import random_chats, read_jsonl, write_jsonl
from tests.training.support import Run, assert_same_curve, encode


@torch.no_grad()
def plain_loss(folder, chats):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [encode(tokenizer, chat) for chat in chats]
    losses = [model(ids, labels=labels).loss.item() for ids, labels in rows]
    return np.average(losses, weights=[int((labels >= 0).sum()) for _, labels in rows])


def unseen(count, word):
    turns = ([("user", f"{word} {n}"), ("assistant", f"red {n}")] for n in range(count))
    return [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]


def test_each_set_has_its_own_loss_without_the_trained_rows(run, unbroken, tiny_model, chat_file, tmp_path, capsys):
    trained = read_jsonl(chat_file)[int(unbroken.lines("samples.jsonl")[0]["samples"]["id"][0].split(":")[1]) - 1]
    sets = {"first": unseen(5, "one"), "second": unseen(40, "two")}
    for name, chats in sets.items():
        path = write_jsonl(tmp_path / f"{name}.jsonl", [*chats, trained])
        run = Run(run.folder, (*run.words, f"data.val_sets.{name}.path={path}"))
    assert run.train("logger.report=true") == 0
    assert_same_curve(run, unbroken)
    for name, chats in sets.items():
        wanted = [plain_loss(folder, chats) for folder in (tiny_model, run.folder / "export")]
        assert run.series(f"val/{name}/loss") == pytest.approx(wanted, rel=1e-5)
    shown = capsys.readouterr()
    assert "1 of the 6 samples of data.val_sets.first have a prompt or a chat that is trained on" in shown.err
    assert "step 10: second loss" in shown.out
    assert "further validation sets" in (run.folder / "report.html").read_text()


def test_a_resume_may_add_a_set_which_gets_the_system_prompt(run, tmp_path):
    chats, system = unseen(4, "one"), {"role": "system", "content": "the hill"}
    words = "data.val_fraction=0", "data.system=the hill"
    assert run.train(*words, "trainer.max_steps=1") == 0
    path = write_jsonl(tmp_path / "set.jsonl", chats)
    assert run.train(*words, "trainer.max_steps=2", f"data.val_sets.mine.path={path}") == 0
    wanted = plain_loss(run.folder / "export", [{"messages": [system, *chat["messages"]]} for chat in chats])
    assert (run.series("val/mine/loss")[-1], run.series("val/loss")) == (pytest.approx(wanted, rel=1e-5), [])
    path.unlink()
    assert sft_app.main(["trace", f"run_dir={run.folder}", "step=1"]) == 0


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("data.val_sets.loss.path=x", "not a metric's"),
        ("data.val_sets.mine.system=x", "has no path"),
        ("data.val_sets.mine.path=/no/file.jsonl", "data.val_sets.mine.path=/no/file.jsonl does not exist"),
        ("data.val_sets.mine.pth=x", "Did you mean data.val_sets.mine.path"),
        ("checkpoint.keep=every", "is not a whole number, or all"),
    ],
)
def test_a_wrong_setting_is_named(run, capsys, word, cause):
    assert run.train(word) == 2
    assert cause in capsys.readouterr().err


def test_every_epoch_is_validated_kept_and_scored(run, tmp_path, capsys):
    data = write_jsonl(tmp_path / "few.jsonl", random_chats(40))
    words = f"data.path={data}", "trainer.max_steps=null", "trainer.epochs=3", "data.val_fraction=0.2"
    assert run.train(*words, "trainer.val_every_epochs=1", "checkpoint.every_epochs=1", "checkpoint.keep=all") == 0
    seen = np.cumsum([len(line["samples"]["id"]) for line in run.lines("samples.jsonl")])
    ends = (np.flatnonzero(seen % (seen[-1] // 3) == 0) + 1).tolist()
    assert len(ends) == 3
    assert [line["step"] for line in run.lines() if "val/loss" in line] == [0, *ends]
    assert run.checkpoints() == ends
    first = run.at("first", *words, "checkpoint.every_epochs=1", f"export.checkpoint=step-{ends[0]:08d}")
    assert (first.train(), first.train("checkpoint.keep=all")) == (2, 0)

    def losses(choice):
        assert sft_app.main(["evaluate", f"run_dir={run.folder}", "evaluate.max_new_tokens=2", choice]) == 0
        models = json.loads((run.folder / "evaluation.json").read_text())["models"]
        return {label: model["overall"]["loss"] for label, model in models.items()}

    names = [f"step-{step:08d}" for step in ends]
    wanted = dict(zip(["base", *names], run.series("val/loss"), strict=True))
    assert losses("evaluate.checkpoint=all") == pytest.approx(wanted, rel=1e-5)
    assert f"export.checkpoint={min(names, key=wanted.get)}" in capsys.readouterr().out
    assert losses(f"evaluate.checkpoint={names[0]}")["tuned"] == pytest.approx(wanted[names[0]], rel=1e-5)
    assert not list(run.folder.glob(".sft_app-*"))
