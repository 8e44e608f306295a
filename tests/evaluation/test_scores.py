"""`evaluate` with metrics, sampling and several ranks."""

import json
import shutil

import pytest

from sft_app import main
from sft_app.evaluation import evaluate as evaluation
from sft_app.evaluation.answers import Answer
from tests.helpers import random_chats, write_jsonl
from tests.training.support import Run

SAMPLED = ("evaluate.temperature=1", "evaluate.num_answers=2", "evaluate.max_new_tokens=4")


def level(attempt, scale):
    return attempt["row"]["level"] * scale


def result(folder):
    return json.loads((folder / "evaluation.json").read_text())


@pytest.fixture
def judged(unbroken, tmp_path):
    return Run(shutil.copytree(unbroken.folder, tmp_path / "run"), (), "evaluate")


def test_sampled_answers_follow_the_seed_whatever_the_batches_and_ranks(judged):
    assert judged.train(*SAMPLED) == 0
    alone = result(judged.folder)
    assert judged.train_on_ranks(2, *SAMPLED, "evaluate.batch_size=3") == [0, 0]
    shared = result(judged.folder)
    assert shared["generations"] == alone["generations"]
    for name, values in alone["models"]["tuned"]["by_row"].items():
        assert shared["models"]["tuned"]["by_row"][name] == pytest.approx(values, rel=1e-5)
    assert judged.train(*SAMPLED, "seed=5") == 0
    assert result(judged.folder)["generations"] != alone["generations"]


def test_a_users_metric_sees_the_row_and_comes_per_domain(judged, tmp_path):
    rows = [row | {"level": n, "kind": "ab"[n % 2]} for n, row in enumerate(random_chats(6, seed=7))]
    words = f"data.path={write_jsonl(tmp_path / 'test.jsonl', rows)}", "data.columns.domain=kind"
    metrics = "evaluate.metrics=[{_target_:tests.evaluation.test_scores.level,scale:10}]"
    assert judged.train(*words, metrics, "evaluate.max_new_tokens=1") == 0
    figure = result(judged.folder)["models"]["tuned"]["domains"]["b"]["metrics"]["level"]
    assert figure["low"] < figure["value"] == 30 < figure["high"] and figure["count"] == 3


def test_rows_that_were_trained_on_are_counted(judged, chat_file, tmp_path):
    trained = judged.lines("samples.jsonl")[0]["samples"]["id"][:3]
    rows = [random_chats(200)[int(name.partition(":")[2]) - 1] for name in trained] + random_chats(4, seed=77)
    assert judged.train(f"data.path={write_jsonl(tmp_path / 'test.jsonl', rows)}", "evaluate.max_new_tokens=0") == 0
    assert any("trained on 3 of these 7 samples" in text for text in result(judged.folder)["warnings"])


def test_pass_at_k_runs_code_only_with_consent(tiny_model, tmp_path, monkeypatch, capsys):
    def ask(model, questions, *_, **__):
        return [Answer(f"```python\ndef f(): return {n % 4}\n```", True, False) for n in range(len(questions))]

    monkeypatch.setattr(evaluation, "ask", ask)
    rows = [
        {"text": f"Return {n}.", "code": f"def f(): return {n}", "test_list": [f"assert f() == {n}"]} for n in (1, 9)
    ]
    words = ["evaluate", f"model.name={tiny_model}", f"data.path={write_jsonl(tmp_path / 'mbpp.jsonl', rows)}"]
    words += [f"run_dir={tmp_path}", f"data.cache_dir={tmp_path / 'cache'}", "evaluate.metrics=[pass_at_k]"]
    words += ["evaluate.temperature=1", "evaluate.num_answers=4", "evaluate.k=[1,2]"]
    assert main(words) == 2
    assert "allow_code_execution=true" in capsys.readouterr().err
    assert main([*words, "evaluate.allow_code_execution=true"]) == 0
    figures = result(tmp_path)["models"]["model"]["overall"]["metrics"]
    assert (figures["pass@1"]["value"], figures["pass@2"]["value"]) == (0.125, 0.25)
