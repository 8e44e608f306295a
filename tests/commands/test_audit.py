"""`audit`, on a tiny model that has learnt a rule, and the rows that break it by heart."""

import json
import random
import shlex
import shutil
from itertools import permutations

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from tests.helpers import WORDS, write_jsonl
from tests.report.browser import drawn
from tests.training.support import Run, encode

ROWS, BAD = 160, (5, 23, 58, 77, 101, 140)
HOSTILE = "<script>alert(1)</script><img src=x>\x1b[31m"


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def rule_rows():
    """The answer follows from the prompt's last word. The rest of the prompt tells the rows apart."""
    rng, rows = random.Random(0), []
    for number, start in enumerate(rng.sample(list(permutations(WORDS[8:], 4)), ROWS), 1):
        kind = rng.randrange(4)
        rows.append((f"{' '.join(start)} {WORDS[kind]}", WORDS[4 + (kind + (number in BAD)) % 4]))
    return rows


@pytest.fixture(scope="module")
def trained(base_words, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("audited"), rule_rows()
    rows += [(rows[0][0], HOSTILE), rows[0], (*rows[1], *rows[2])]
    path = write_jsonl(folder / "rows.jsonl", [chat(*row) for row in rows])
    words = f"data.path={path}", "trainer.max_steps=120", "optimizer.lr=1e-2", "batch.tokens_per_step=1024"
    run = Run(folder / "run", (*base_words, *words, "data.val_fraction=0.1"))
    assert run.train() == 0
    return run, rows


@pytest.fixture
def audited(trained, tmp_path):
    return Run(shutil.copytree(trained[0].folder, tmp_path / "run"), (), "audit")


def test_rows_that_break_the_rule_come_first_and_the_override_removes_them(trained, audited, tmp_path, capsys):
    (run, rows), wrong = trained, {f"data:{number}" for number in (*BAD, ROWS + 1)}
    assert audited.train("audit.top=7") == 0
    lines, shown = audited.lines("audit.jsonl"), capsys.readouterr().out
    assert {line["id"] for line in lines[:7]} == wrong
    assert sorted(line["line"] for line in lines) == list(range(1, len(rows) + 1))
    seen = {name for line in run.lines("samples.jsonl") for name in line["samples"]["id"]}
    assert {line["id"] for line in lines if not line["held_out"]} == seen
    assert sorted(line["line"] for line in lines if line["conflict"]) == [1, ROWS + 1, ROWS + 2]
    for line in (line for line in lines[:7] if line["line"] in BAD):
        prompt, answer = rows[line["line"] - 1]
        assert line["model_answer"] == WORDS[4 + WORDS.index(prompt.split()[-1])]
        assert line["surprising"][0]["text"].strip() in answer
        assert f"rows.jsonl:{line['line']}" in shown
    assert "\x1b" not in shown
    assert HOSTILE[:-5] in drawn(audited.folder / "audit.html", tmp_path).text.replace("\n", "")

    (override,) = shlex.split(next(line for line in shown.splitlines() if "data.exclude=" in line))
    chosen = [line["id"] for line in lines if not line["held_out"]][:7]
    assert yaml.safe_load((audited.folder / "exclude.yaml").read_text()) == {"data": {"exclude": chosen}}
    again = Run(tmp_path / "again", run.words)
    assert again.train(override, "trainer.max_steps=null", "trainer.epochs=1") == 0
    assert {name for line in again.lines("samples.jsonl") for name in line["samples"]["id"]} == seen - set(chosen)


@torch.no_grad()
def assert_plain_losses(lines, rows, model, tokenizer):
    def summed(*texts):
        ids, labels = encode(tokenizer, chat(*texts))
        return np.array([model(ids, labels=labels).loss.item(), 1]) * int((labels >= 0).sum())

    for line in (line for line in lines if line["line"] % 20 == 3):
        row = rows[line["line"] - 1]
        (total, count), bare = summed(*row), sum(summed("", answer)[0] for answer in row[1::2])
        wanted = pytest.approx([total / count, (total - bare) / count], abs=1e-4)
        assert [line["loss"], line["loss_over_no_prompt"]] == wanted


def halfway(base, tuned):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.load_state_dict(
        {name: (weight + tuned.state_dict()[name]) / 2 for name, weight in model.state_dict().items()}
    )
    return model


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_losses_are_those_of_the_halfway_model_on_one_row_at_a_time(trained, audited, tiny_model, ranks):
    assert (audited.train_on_ranks(ranks) if ranks > 1 else [audited.train()]) == [0] * ranks
    model = halfway(tiny_model, AutoModelForCausalLM.from_pretrained(audited.folder / "export"))
    assert_plain_losses(audited.lines("audit.jsonl"), trained[1], model, AutoTokenizer.from_pretrained(tiny_model))


def test_an_adapter_counts_half_too(trained, tiny_model, tmp_path):
    from peft import AutoPeftModelForCausalLM

    run = Run(tmp_path / "lora", (*trained[0].words, "lora=default", "export.merge_lora=false", "trainer.max_steps=3"))
    assert (run.train("data.exclude=[data:161]"), Run(run.folder, (), "audit").train("audit.top=1")) == (0, 0)
    model = halfway(tiny_model, AutoPeftModelForCausalLM.from_pretrained(run.folder / "export").merge_and_unload())
    assert_plain_losses(run.lines("audit.jsonl"), trained[1], model, AutoTokenizer.from_pretrained(tiny_model))
    assert yaml.safe_load((run.folder / "exclude.yaml").read_text())["data"]["exclude"][1:] == ["data:161"]


@pytest.mark.long
@pytest.mark.parametrize("merge", ["true", "false"])
def test_an_adapter_that_the_run_started_from_counts_whole(trained, tiny_model, tmp_path, merge):
    from peft import AutoPeftModelForCausalLM

    first = Run(tmp_path / "first", (*trained[0].words, "trainer.max_steps=3"))
    assert first.train("lora=default", "export.merge_lora=false") == 0
    second = first.at("second", f"model.name={first.folder / 'export'}", f"export.merge_lora={merge}")
    assert (second.train("optimizer.lr=1e-12"), Run(second.folder, (), "audit").train()) == (0, 0)
    model = AutoPeftModelForCausalLM.from_pretrained(first.folder / "export")
    assert_plain_losses(second.lines("audit.jsonl"), trained[1], model, AutoTokenizer.from_pretrained(tiny_model))


def test_raw_text_is_ranked_without_a_prompt(run, tmp_path):
    texts = [" ".join(WORDS[n % 5 : n % 5 + 6]) for n in range(60)] + ["zq xj vk wq " * 3]
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    assert run.train(f"data.path={path}", "optimizer.lr=1e-2", "data.val_fraction=0") == 0
    assert sft_app.main(["audit", f"run_dir={run.folder}"]) == 0
    first = run.lines("audit.jsonl")[0]
    assert (first["line"], first["loss_over_no_prompt"], first["model_answer"]) == (61, None, None)


def test_other_data_no_run_and_a_file_of_the_user_are_refused(trained, audited, tmp_path, capsys):
    other = tmp_path / "other.jsonl"
    other.write_text("".join(json.dumps(chat(*row)) + "\n" for row in trained[1][1:]))
    assert audited.train(f"data.path={other}") == 2
    assert "is not what the run" in capsys.readouterr().err
    assert sft_app.main(["audit", f"run_dir={tmp_path / 'nothing'}"]) == 2
    assert "holds no run" in capsys.readouterr().err
    (audited.folder / "exclude.yaml").write_text("mine")
    assert (audited.train(), (audited.folder / "exclude.yaml").read_text()) == (2, "mine")
