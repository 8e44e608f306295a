"""checkpoint.background: the weights go on changing while a snapshot is written."""

import json
import threading

import pytest

from sft_app.checkpoint import checkpoints
from tests.training import faults
from tests.training.support import assert_identical

WORDS = ("checkpoint.background=true", "checkpoint.every_steps=2")


def test_a_save_that_lasts_for_steps_holds_its_own_step_and_a_signal_waits_for_it(run, unbroken, monkeypatch):
    released, write, seen = threading.Event(), checkpoints.save_tensors, []

    def slow_write(tensors, folder, group):
        assert released.wait(60)
        write(tensors, folder, group)

    def release(module, step):
        seen.append(run.checkpoints())
        if step == 5:
            threading.Timer(0.3, released.set).start()

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_tensors", slow_write)
        faults.before_step(patch, release)
        faults.Signal(5)(patch)
        assert run.train(*WORDS, "checkpoint.every_steps=3") == 75
    assert (seen, run.checkpoints()) == ([[]] * 5, [3, 5])
    (run.folder / "checkpoints" / "step-00000005" / "state.json").unlink()
    assert run.train(*WORDS) == 0
    assert_identical(run, unbroken)


def test_a_failed_write_is_reported_at_the_next_step_and_costs_no_checkpoint(run, monkeypatch, capsys):
    def refuse(*args):
        raise OSError("No space left")

    def plan(module, step):
        for thread in threading.enumerate():
            if thread.name == "checkpoint":
                thread.join()
        if step == 4:
            monkeypatch.setattr(checkpoints, "save_tensors", refuse)

    faults.before_step(monkeypatch, plan)
    assert run.train(*WORDS, "checkpoint.keep=1") == 1
    assert "No space left" in capsys.readouterr().err
    assert (run.checkpoints(), run.series("step")[-1]) == ([2], 5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_that_are_killed_in_a_background_save_resume_bit_for_bit(run, strategy):
    whole, words = run.at("whole"), (f"trainer={strategy}", "trainer.max_steps=6")
    assert whole.train_on_ranks(2, *words) == [0, 0]
    assert run.train_on_ranks(2, *words, *WORDS, fault=faults.KillInSave(4))[0] == -9
    assert run.checkpoints() == [2]
    assert run.train_on_ranks(2, *words, *WORDS) == [0, 0]
    assert_identical(run, whole)


def test_any_changed_digit_of_the_state_is_corruption(unbroken, tmp_path):
    text = (unbroken.folder / "checkpoints" / "step-00000004" / "state.json").read_text()
    for place in [index for index, character in enumerate(text) if character.isdigit()][::3]:
        changed = text[:place] + chr(ord(text[place]) ^ 1) + text[place + 1 :]
        (tmp_path / "state.json").write_text(changed)
        try:
            checkpoints.read_checkpoint(tmp_path)
        except checkpoints.CorruptCheckpointError:
            continue
        assert json.loads(changed) == json.loads(text)  # the last digit of a float may not count
