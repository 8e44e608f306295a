"""The settings that `auto` takes from the model, the method and the data."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml

import sft_app
from sft_app.autotune import hyperparameters
from sft_app.autotune.hyperparameters import choose_learning_rate, prepare_for, with_hyperparameters
from sft_app.config.compose import compose_config
from sft_app.errors import InputError
from sft_app.packing.planning import plan_run
from tests.checkpoint.test_resume import stop_at
from tests.helpers import random_chats, save_tiny_model, write_jsonl
from tests.training import faults
from tests.training.support import Run, assert_same_curve

LONG = {"messages": [{"role": "user", "content": "sing"}, {"role": "assistant", "content": "the bird sings " * 1000}]}


@pytest.fixture
def planned(tiny_model, tmp_path):
    def plan(rows, *words):
        files = [f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", f"data.cache_dir={tmp_path / 'cache'}"]
        config = compose_config([f"model.name={tiny_model}", *files, *words])
        config = with_hyperparameters(config, data := prepare_for(config))
        return config, data, plan_run(config.planning, data)

    return plan


def sizes(plan):
    return [len(step.samples) for step in plan.spread_steps(plan.total_steps)]


@pytest.mark.parametrize(("rows", "held_out"), [(40, 8), (300, 30), (1500, 100)])
def test_a_small_file_gets_about_100_steps_and_a_validation_split(planned, rows, held_out):
    config, data, plan = planned(random_chats(rows))
    assert 90 <= plan.total_steps <= 200
    assert len(np.unique(data.validation.numbers("group"))) == held_out
    assert not plan.notices
    assert planned(random_chats(rows), f"data.val_fraction={config.data.val_fraction}")[1].identity == data.identity


def test_one_long_row_is_trained_and_leaves_the_steps_small(planned):
    _, _, without = planned(random_chats(300), "data.val_fraction=0")
    _, data, plan = planned([*random_chats(300), LONG], "data.val_fraction=0")
    assert data.train.lengths[-1] > 3000 and len(plan.steps_with(300)) == 4
    assert plan.total_steps == pytest.approx(without.total_steps, rel=0.2)
    assert planned([*random_chats(300), LONG], "trainer.max_steps=400")[2].total_steps == 400


def test_a_row_past_the_context_stops_the_run_and_no_advice_goes_past_it(planned, tmp_path):
    model = f"model.name={save_tiny_model(tmp_path / 'short', max_position_embeddings=256)}"
    with pytest.raises(InputError, match=r"(?s)context of 256.*rows\.jsonl:21.*data\.max_length=256\."):
        planned([*random_chats(20), LONG], model)
    assert len(planned([*random_chats(20), LONG], model, "data.max_length=256")[1].kept) == 20
    assert planned([*random_chats(20), LONG], model, "data.overflow=truncate")[1].kept.lengths[-1] == 256
    with pytest.raises(InputError, match="does not hold them all") as refusal:
        planned([*random_chats(2), LONG], model, "data.max_length=200")
    assert "keeps 99%" not in str(refusal.value)


@pytest.mark.parametrize("samples", [2, 8, 32])
def test_samples_per_step_is_the_mean(planned, samples):
    plan = planned(random_chats(600), f"batch.samples_per_step={samples}", "trainer.epochs=1")[2]
    assert np.mean(sizes(plan)[:-1]) == pytest.approx(samples, rel=0.08)


def test_the_hardware_changes_nothing(planned):
    plain = planned(random_chats(100))[0]
    cluster = planned(random_chats(100), "trainer=fsdp", "trainer.devices=8", "trainer.num_nodes=4")[0]
    assert (cluster.optimizer, cluster.planning) == (plain.optimizer, plain.planning)


def test_the_old_numbers_give_the_old_plan(planned):
    plan = planned(random_chats(100), "data.max_length=2048", "batch.tokens_per_step=16384", "trainer.epochs=1")[2]
    assert plan.options.pack_length is None and plan.total_steps == 1


def test_large_models_and_files_get_the_published_ranges(planned):
    assert 5e-6 <= choose_learning_rate(4096, None) <= 2e-5 and 2e-4 <= choose_learning_rate(4096, 32) <= 5e-4
    assert choose_learning_rate(4096, 128) < choose_learning_rate(4096, 32)
    assert hyperparameters.choose_epochs(10**6, 3 * 10**8) == 1
    assert 256 <= hyperparameters.choose_samples_per_step(10**6) <= 1024
    with pytest.raises(InputError, match=r"Give torch\.optim\.SGD an optimizer\.lr"):
        planned(random_chats(5), "optimizer._target_=torch.optim.SGD")


def test_rows_of_the_validation_file_are_not_trained(planned, tmp_path):
    rows = [{"prompt": f"word {number}", "response": "red", "case": number} for number in range(20)]
    others = write_jsonl(tmp_path / "val.jsonl", [rows[3] | {"response": "blue"}, rows[5] | {"case": 99}])
    for words, left_out in (((), {3, 5}), (("data.columns.group=case",), {3, 5})):
        data = planned(rows, f"data.val_path={others}", *words)[1]
        assert set(range(20)) - set(data.train.rows.tolist()) == left_out and len(data.validation) == 2
    with pytest.raises(InputError, match="held-out rows are not trained on"):
        planned(rows[3:6], f"data.val_path={others}")


def test_defaults_are_saved_kept_on_a_resume_and_the_same_on_two_ranks(run, tmp_path, monkeypatch, capsys):
    typed = ("data.max_length", "data.val_fraction", "batch.", "optimizer.lr", "trainer.max_steps")
    data = f"data.path={write_jsonl(tmp_path / 'few.jsonl', random_chats(10))}"
    run = Run(run.folder, (*(word for word in run.words if not word.startswith(typed)), data))
    two = run.at("two")
    assert two.train_on_ranks(2) == [0, 0]
    stop_at(run, 3)
    saved = yaml.safe_load((run.folder / "config.yaml").read_text())
    numbers = (saved["optimizer"]["lr"], saved["batch"]["tokens_per_step"], saved["trainer"]["epochs"])
    assert (
        "optimizer.lr={:g}, batch.tokens_per_step={} ".format(*numbers) in capsys.readouterr().out and numbers[2] == 4
    )
    for rule in ("choose_learning_rate", "choose_epochs", "choose_samples_per_step"):  # as in a later version
        monkeypatch.setattr(hyperparameters, rule, lambda *_: 2)
    assert run.train() == 0
    assert_same_curve(run, two)


def test_an_attempt_that_took_no_step_passes_no_number_on(run, monkeypatch):
    run = Run(run.folder, (*run.words, "optimizer.lr=auto", "trainer.max_steps=1"))
    with monkeypatch.context() as patch:
        faults.before_step(patch, lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert run.train() == 1 and run.series("step") == [0]
    assert run.train("lora=default") == 0
    assert run.series("train/lr") == [choose_learning_rate(32, 32)]


def test_evaluate_has_room_for_long_answers_and_judges_long_rows(unbroken, tmp_path):
    answer = {"messages": [{"role": "user", "content": "sing"}, {"role": "assistant", "content": "a bird " * 70}]}
    folder, test = shutil.copytree(unbroken.folder, tmp_path / "run"), write_jsonl(tmp_path / "test.jsonl", [answer])
    assert sft_app.main(["evaluate", f"run_dir={folder}", f"data.path={test}"]) == 0
    result = json.loads((folder / "evaluation.json").read_text())
    overall = result["models"]["tuned"]["overall"]
    assert result["max_new_tokens"] > overall["supervised_tokens"] > 128 and not result["warnings"]
