"""Stopping, resuming, extending and branching."""

import json
import random
import shlex
import shutil
import signal
from dataclasses import asdict

import pytest
import yaml

import sft_app
from sft_app.checkpoint import identity
from sft_app.checkpoint.run_folder import locked
from sft_app.config import Config
from sft_app.run import inputs
from tests.helpers import random_chats, save_tiny_model, write_jsonl
from tests.training import faults
from tests.training.support import assert_identical, untimed


@pytest.fixture
def finished(run, unbroken):
    """A copy of the unbroken run, with checkpoints at 2, 4, 6, 8 and 10."""
    shutil.copytree(unbroken.folder, run.folder)
    return run


def stop_at(run, step, *words, number=signal.SIGTERM):
    with pytest.MonkeyPatch.context() as patch:
        faults.Signal(step, number)(patch)
        assert run.train(*words) == 75


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "lock" not in path.name}


@pytest.mark.parametrize("extra", [(), ("lora=default", "lora.dropout=0.1")], ids=["full", "lora"])
def test_stops_within_at_the_end_of_and_after_an_epoch_change_nothing(run, tmp_path, extra):
    data = write_jsonl(tmp_path / "few.jsonl", random_chats(30))
    run = run.at("broken", f"data.path={data}", "model.dropout=0.1", "trainer.val_every_steps=2", *extra)
    reference = run.at("reference")
    assert reference.train() == 0
    seen, epoch_end = set(), 0
    for line in reference.lines("samples.jsonl"):
        if seen.isdisjoint(line["samples"]["id"]):
            seen.update(line["samples"]["id"])
            epoch_end = line["step"]
    assert 2 < epoch_end < 8

    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]
    run_ids = set()
    for step, number in ((2, signal.SIGTERM), (epoch_end, signal.SIGUSR1), (epoch_end + 1, signal.SIGINT)):
        stop_at(run, step, number=number)
        assert run.checkpoints()[-1] == step
        run_ids.add(json.loads((run.folder / "run.json").read_text())["run_id"])
    assert run.train() == 0
    assert_identical(run, reference)
    assert len(run_ids) == 1
    assert handlers == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]


@pytest.mark.slow
def test_kills_at_seeded_moments_leave_the_weights_bit_equal(run, unbroken):
    """The long form is benchmarks/kill_resume.py."""
    steps = sorted(random.Random(0).sample(range(4, 10), 2))
    kills = [faults.Signal(2, signal.SIGKILL), faults.KillInSave(3)]
    kills += [*(faults.Signal(step, signal.SIGKILL) for step in steps), faults.KillInSave(10)]
    for kill in kills:
        assert run.train_on_ranks(1, "checkpoint.every_steps=3", fault=kill) == [-signal.SIGKILL]
    with (run.folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 11, "train/lo')
    assert run.train() == 0
    assert_identical(run, unbroken)
    assert not list(run.folder.rglob("*.partial"))


def test_the_printed_command_resumes(run, unbroken, capsys):
    run = run.at("it's a run; $HOME")
    stop_at(run, 4)
    program, *words = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert program == "sft-app"
    assert sft_app.main(words) == 0
    assert_identical(run, unbroken)


def test_a_signal_before_training_exits_at_once(run, monkeypatch):
    monkeypatch.setattr(inputs, "plan_run", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run.train() == 75
    assert not run.folder.exists()


def test_a_finished_run_says_so_and_is_left_alone(finished, monkeypatch, capsys):
    before = contents(finished.folder)
    faults.no_weights(monkeypatch)
    assert finished.train() == 0
    assert "has finished" in capsys.readouterr().out
    assert contents(finished.folder) == before


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(finished, capsys):
    shutil.rmtree(finished.folder / "checkpoints")
    before = contents(finished.folder)
    assert finished.train() == 0
    assert finished.train("trainer.max_steps=12") == 2
    assert "no valid checkpoint" in capsys.readouterr().err
    assert contents(finished.folder) == before


def test_a_missing_export_is_made_again(finished, unbroken):
    shutil.rmtree(finished.folder / "export")
    assert finished.train() == 0
    assert_identical(finished, unbroken)


def test_more_steps_extend_a_run_without_a_jump_in_the_rate(finished, unbroken):
    assert finished.train("trainer.max_steps=14") == 0
    assert finished.lines()[:11] == unbroken.lines()
    assert finished.series("step") == list(range(15))
    last, following = finished.series("train/lr")[9:11]
    assert 0.9 * last < following <= last


def test_changed_optimizer_settings_are_used_printed_and_recorded(run, unbroken, capsys):
    stop_at(run, 4)
    assert run.train("optimizer.lr=2e-3") == 0
    assert "optimizer.lr was 0.001, is now 0.002" in capsys.readouterr().out
    assert run.lines("changes.jsonl") == [{"step": 5, "setting": "optimizer.lr", "old": 0.001, "new": 0.002}]
    assert run.series("train/lr")[4:] == pytest.approx([2 * lr for lr in unbroken.series("train/lr")[4:]])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed"),
        ("batch.tokens_per_step=256", "tokens_per_step"),
        ("data.train_on=all", "data.train_on"),
        ("lora=default", "lora"),
        ("data", "data of source"),
        ("model", "model: was"),
    ],
)
def test_another_model_data_or_plan_is_refused_by_name(finished, tmp_path, monkeypatch, capsys, change, named):
    if change == "data":
        change = f"data.path={write_jsonl(tmp_path / 'chats.jsonl', random_chats(201))}"
    elif change == "model":
        change = f"model.name={finished.folder / 'export'}"
    before = contents(finished.folder)
    faults.no_weights(monkeypatch)
    assert finished.train(change, "trainer.max_steps=12") == 2
    assert named in capsys.readouterr().err.partition("plan:")[2]
    assert contents(finished.folder) == before


def test_weights_replaced_in_place_are_noticed_and_a_moved_model_is_not(run, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    stop_at(run, 1, f"model.name={model}")
    moved = model.rename(tmp_path / "moved")
    stop_at(run, 2, f"model.name={moved}")
    other = save_tiny_model(tmp_path / "other", initializer_range=0.2)
    shutil.copy(other / "model.safetensors", moved)
    assert run.train(f"model.name={moved}") == 2


def test_a_folder_of_another_program_is_not_overwritten(run, capsys):
    run.folder.mkdir()
    (run.folder / "config.yaml").write_text("mine: 1\n")
    assert run.train() == 2
    assert "would overwrite" in capsys.readouterr().err
    assert (run.folder / "config.yaml").read_text() == "mine: 1\n"


def test_two_jobs_cannot_share_a_run_dir(run):
    with locked(run.folder):
        assert run.train_on_ranks(1) == [2]
    assert "Another job" in run.output()
    assert run.train("trainer.max_steps=1") == 0


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "missing shard", "bad state"])
def test_a_damaged_checkpoint_is_passed_over(finished, unbroken, capsys, damage):
    newest = finished.folder / "checkpoints" / "step-00000010"
    shard = newest / "__0_0.distcp"
    data = bytearray(shard.read_bytes())
    if damage == "flipped bit":
        data[len(data) // 2] ^= 1
        shard.write_bytes(data)
    elif damage == "cut short":
        shard.write_bytes(data[:1000])
    elif damage == "missing shard":
        shard.unlink()
    else:
        (newest / "state.json").write_text("{")
    export = contents(finished.folder / "export")
    assert finished.train() == 0 and "has finished" in capsys.readouterr().out
    assert sft_app.main(["export", f"run_dir={finished.folder}"]) == 2
    assert "only copy of step 10" in capsys.readouterr().err
    assert contents(finished.folder / "export") == export

    shutil.rmtree(finished.folder / "export")
    assert finished.train() == 0
    printed = capsys.readouterr()
    assert "step-00000010, which is corrupt" in printed.err
    assert "step-00000008" in printed.out
    assert_identical(finished, unbroken)


def test_a_checkpoint_of_a_later_format_is_refused_not_passed_over(finished, capsys):
    state = finished.folder / "checkpoints" / "step-00000010" / "state.json"
    state.write_text(json.dumps({"format": 99}))
    assert finished.train() == 2
    assert "Upgrade" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["", "facts", "progress", "progress.schedule", "run.json"])
def test_a_field_of_a_newer_version_is_not_taken_for_damage(finished, capsys, place):
    path = finished.folder / ("run.json" if place == "run.json" else "checkpoints/step-00000010/state.json")
    part = content = json.loads(path.read_text())
    for name in filter(None, place.removesuffix("run.json").split(".")):
        part = part[name]
    part["novelty"] = 1
    path.write_text(json.dumps(content))
    before = contents(finished.folder)
    assert finished.train("trainer.max_steps=12") == 2
    assert "newer version" in capsys.readouterr().err
    assert contents(finished.folder) == before


def halved(log_probs):
    return -log_probs * SCALE


SCALE = 0.5


def test_a_change_in_what_the_loss_computes_is_recorded(run, monkeypatch):
    run = run.at("run", f"loss._target_={__name__}.halved", "trainer.max_steps=3")
    stop_at(run, 1)
    stop_at(run, 2)
    assert not (run.folder / "changes.jsonl").exists()
    monkeypatch.setitem(globals(), "SCALE", 0.6)
    assert run.train() == 0
    assert [(line["step"], line["setting"]) for line in run.lines("changes.jsonl")] == [(3, identity.LOSS_CURVE)]


def test_a_tokenizer_that_keeps_its_vocabulary_and_gives_other_ids_is_noticed(run, tmp_path, capsys):
    run = run.at("run", f"model.name={save_tiny_model(tmp_path / 'model')}")
    stop_at(run, 1)
    settings = json.loads((path := tmp_path / "model" / "tokenizer.json").read_text())
    settings["normalizer"] = {"type": "Replace", "pattern": {"String": "cat"}, "content": "dog"}
    path.write_text(json.dumps(settings))
    assert run.train() == 2
    assert "token ids: was" in capsys.readouterr().err


def test_a_full_disk_leaves_the_previous_checkpoint_whole(run, unbroken):
    words = ("checkpoint.every_steps=2", "checkpoint.keep=1")
    assert run.train_on_ranks(1, *words, fault=faults.SmallFilesOnly(3)) == [1]
    assert "File too large" in run.output()
    assert "Traceback" not in run.output()
    assert run.checkpoints() == [2]
    assert run.train() == 0
    assert_identical(run, unbroken)


def test_the_newest_and_the_best_checkpoints_are_kept(run, monkeypatch):
    val_losses = iter([4.0, 3.0, 1.0, 2.0, 2.5, 2.0])
    monkeypatch.setattr(
        "sft_app.run.run.validation_metrics", lambda *_: {"val/loss": next(val_losses), "val/token_accuracy": 0}
    )
    assert run.train("trainer.val_every_steps=2", "checkpoint.every_steps=3", "checkpoint.keep=2") == 0
    assert run.checkpoints() == [4, 9, 10]
    assert sft_app.main(["export", f"run_dir={run.folder}", "export.checkpoint=best"]) == 0
    assert "for 4 steps" in (run.folder / "export" / "README.md").read_text()


def test_saving_by_the_clock(run):
    assert run.train("trainer.max_steps=3", "checkpoint.every_minutes=1e-9", "checkpoint.keep=9") == 0
    assert run.checkpoints() == [1, 2, 3]


def test_a_branch_with_an_excluded_sample_leaves_the_other_steps_as_they_were(run, unbroken, capsys):
    source, before = unbroken.folder / "checkpoints" / "step-00000004", contents(unbroken.folder)
    planned = [line["samples"]["id"] for line in unbroken.lines("samples.jsonl")]
    culprit = planned[6][0]
    run = run.at("branch", f"checkpoint.resume_from={source}", f"data.exclude=[{culprit}]")
    stop_at(run, 8)
    assert run.train() == 0
    assert "step-00000008" in capsys.readouterr().out
    assert [line["samples"]["id"] for line in run.lines("samples.jsonl")] == [
        [sample for sample in step if sample != culprit] for step in planned
    ]
    assert untimed(run.lines()[:7]) == untimed(unbroken.lines()[:7])
    assert run.lines()[7]["train/loss"] != unbroken.lines()[7]["train/loss"]
    assert contents(unbroken.folder) == before


@pytest.mark.parametrize(
    ("source", "into", "extra", "message"),
    [
        ("run/checkpoints/step-00000004", "run", "seed=0", "inside run_dir"),
        ("run", "branch", "seed=0", "step-00000004"),
        ("run/checkpoints/step-00000010", "branch", "seed=0", "Raise trainer.max_steps"),
        ("run/checkpoints/step-00000004", "branch", "seed=1", "seed"),
    ],
)
def test_an_impossible_branch_is_explained(finished, tmp_path, capsys, source, into, extra, message):
    assert finished.at(into).train(f"checkpoint.resume_from={tmp_path / source}", extra) == 2
    assert message in capsys.readouterr().err


def test_a_branch_does_not_go_into_an_existing_run(finished, unbroken, capsys):
    assert finished.train(f"checkpoint.resume_from={unbroken.folder}/checkpoints/step-00000004") == 2
    assert "already holds a run" in capsys.readouterr().err


def test_the_saved_config_works_from_any_folder(run, tiny_model, chat_file, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copy(chat_file, tmp_path / "chats.jsonl")
    monkeypatch.chdir(tmp_path)
    assert run.train("model.name=model", "data.path=*.jsonl", "data.system=Be brief.", "trainer.max_steps=1") == 0
    saved = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert saved["model"]["name"] == str(tmp_path / "model")
    assert (saved["data"]["path"], saved["data"]["system"]) == (str(tmp_path / "*.jsonl"), "Be brief.")


def test_a_resume_keeps_the_hub_commits_that_the_run_began_with(monkeypatch):
    monkeypatch.setattr(identity, "fetch_model", lambda model: model.revision or "today")
    config = Config()
    config.data.path = "someone/chats"
    first = identity.with_pinned_revisions(config, None)
    assert first.model.revision == "today"

    first.model.revision, first.data.revision = "model commit", "data commit"
    resumed = identity.with_pinned_revisions(config, asdict(first))
    assert (resumed.model.revision, resumed.data.revision) == ("model commit", "data commit")
    config.model.name, config.data.path = "someone/other-model", "someone/other-chats"
    other = identity.with_pinned_revisions(config, asdict(first))
    assert (other.model.revision, other.data.revision) == ("today", None)
