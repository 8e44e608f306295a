"""`tune`: the search on known losses, and the command against a full grid of ordinary runs."""

import json
import math
import os
import shlex
import signal

import numpy as np
import pytest

import sft_app
from sft_app.rate_search import cards
from sft_app.rate_search.rounds import candidate_rates, search, steps_needed
from sft_app.run.run import Run as ProductRun
from tests.report.browser import drawn
from tests.training import faults
from tests.training.support import Run, assert_identical


@pytest.mark.parametrize("steps", [4, 5, 7, 112, 1001])
@pytest.mark.parametrize("best", range(7))
def test_the_search_finds_the_bottom_of_a_bowl_for_three_runs_at_most(best, steps):
    rates, reached, dropped = candidate_rates(1e-3), {}, []

    def train(chosen, step):
        assert not set(chosen) & set(dropped)
        reached.update(dict.fromkeys(chosen, step))
        # Early on, the next lower rate looks best, and rates far too high diverge.
        bottom = best - 0.6 * (step < steps / 3)
        return {r: abs(rates.index(r) - bottom) if rates.index(r) < best + 2 else math.inf for r in chosen}

    rounds = search(1e-3, steps, train, lambda rate, _: dropped.append(rate))
    assert (rounds[-1].step, rounds[-1].ranked[0]) == (steps, rates[best])
    assert sum(reached.values()) <= steps_needed(steps)[1] <= 3 * steps
    assert sorted(dropped) == sorted(rate for rate, step in reached.items() if step < steps)


@pytest.fixture
def tuned(run):
    return Run(run.folder.with_name("rates"), (*run.words, "trainer.max_steps=8", "optimizer.lr=0.004"), "tune")


def result_of(tuned):
    return json.loads((tuned.folder / "tune.json").read_text())


def trials_of(tuned):
    return {float(path.name.partition("=")[2]): Run(path, ()) for path in tuned.folder.glob("optimizer.lr=*")}


def test_it_picks_the_best_of_a_grid_and_its_command_gives_that_model(tuned, tmp_path, capsys):
    assert tuned.train("data.system=<script>alert(1)</script>, $(x)", f"export.path={tmp_path / 'mine'}") == 0
    shown, result, trials = capsys.readouterr().out, result_of(tuned), trials_of(tuned)
    assert shown.index("This takes 20 to 24 steps") < shown.index("Training to step 2 of 8")
    assert shown.rstrip().endswith(result["command"])
    assert sum(len(trial.series("train/loss")) for trial in trials.values()) <= 24
    assert [rate for rate, trial in trials.items() if trial.checkpoints()] == [
        rate for rate, trial in trials.items() if len(trial.series("train/loss")) == 8
    ]
    assert not (tmp_path / "mine").exists()

    _, command, *words = shlex.split(result["command"])
    words = [word for word in words if not word.startswith(("export.path", "run_dir"))]
    grid = {
        rate: Run(tmp_path / str(rate), (*words, f"optimizer.lr={rate}"), command) for rate in candidate_rates(4e-3)
    }
    assert [run.train("trainer.val_every_steps=2") for run in grid.values()] == [0] * 7
    assert result["lr"] == min(grid, key=lambda rate: grid[rate].series("val/loss")[-1]) != 0.004
    assert trials[result["lr"]].series("train/loss") == grid[result["lr"]].series("train/loss")
    for one in result["rounds"]:
        wanted = {rate: grid[float(rate)].series("val/loss")[one["step"] // 2] for rate in one["val_loss"]}
        assert one["val_loss"] == wanted
    page = drawn(tuned.folder / "tune.html", tmp_path)
    assert result["command"] in page.text
    assert sft_app.main(["compare", str(tuned.folder)]) == 0


@pytest.mark.long
def test_a_stopped_search_resumes_and_a_finished_one_trains_nothing(tuned, monkeypatch, capsys):
    whole, steps, train = Run(tuned.folder.with_name("whole"), tuned.words, "tune"), [], ProductRun.train

    def counted(self, *arguments):
        steps.append(1)
        if len(steps) == 7 and "whole" not in self.spec.config.run_dir:
            os.kill(os.getpid(), signal.SIGTERM)
        return train(self, *arguments)

    monkeypatch.setattr(ProductRun, "train", counted)
    assert tuned.train() == 75
    resume = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert (resume[1], len(steps)) == ("tune", 7)
    assert sft_app.main(resume[1:]) == 0
    needed = len(steps)
    assert (whole.train(), len(steps)) == (0, 2 * needed)
    best = result_of(whole)["lr"]
    assert result_of(tuned)["rounds"] == result_of(whole)["rounds"]
    assert_identical(trials_of(tuned)[best], trials_of(whole)[best])

    faults.no_weights(monkeypatch)
    assert (tuned.train(), tuned.train("seed=1", "optimizer.weight_decay=0.1")) == (0, 2)
    assert "optimizer.weight_decay: was 0.0, is now 0.1\n  seed: was 0, is now 1" in capsys.readouterr().err


def test_a_trial_that_diverges_loses_and_one_that_fails_ends_the_search(tuned, monkeypatch, capsys):
    train, save = ProductRun.train, ProductRun.save

    def failing(self, *arguments, **options):
        if self.spec.config.optimizer.lr == 0.002:
            raise OSError("the disk is gone")
        return save(self, *arguments, **options)

    def diverging(self, *arguments):
        for weight in self.model.parameters() if self.spec.config.optimizer.lr > 0.005 else ():
            weight.data.fill_(np.nan)
        return train(self, *arguments)

    monkeypatch.setattr(ProductRun, "save", failing)
    assert tuned.train() == 1
    assert "The trial of optimizer.lr=0.002 failed" in capsys.readouterr().err
    monkeypatch.undo()
    monkeypatch.setattr(ProductRun, "train", diverging)
    assert tuned.train() == 0
    assert (result_of(tuned)["lr"], result_of(tuned)["rounds"][0]["val_loss"]["0.008"]) == (0.004, None)
    assert "diverged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("data.val_fraction=0", "no row is held out"),
        ("trainer.max_steps=3", "too few"),
        ("trainer.num_nodes=2", "one node"),
    ],
)
def test_what_cannot_be_searched_is_refused(tuned, capsys, word, cause):
    assert tuned.train(word) == 2
    assert cause in capsys.readouterr().err


def test_a_file_with_early_stopping_and_a_destination(tuned, tmp_path):
    """The highest rate stops early with a ruined model. No trial uploads, and the command has a folder of its own."""
    export = "export: {hub_id: me/model, hub_private: false}"
    (file := tmp_path / "job.yaml").write_text(f"run_dir: {tuned.folder}\ncallbacks: early_stopping\n{export}")
    words = "callbacks.early_stopping.patience=1", "trainer.val_every_steps=1", "trainer.max_steps=24"
    assert sft_app.main(["tune", str(file), *tuned.words, *words, "optimizer.lr=0.3"]) == 0
    result = result_of(tuned)
    assert result["rounds"][0]["val_loss"]["0.6"] is None
    assert result["command"].endswith(f"run_dir={tuned.folder}-best")
    assert sft_app.load_config(f"{result['run_dir']}/config.yaml").trainer.stop_at_step is None


def test_cards_are_shared_out_in_whole_units():
    eight = list("01234567")
    assert cards.share_out(eight, 3, 1, may_grow=True) == [["0", "1"], ["2", "3"], ["4", "5"], ["6", "7"]]
    assert cards.share_out(eight, 3, 3, may_grow=True) == [["0", "1", "2"], ["3", "4", "5"]]
    assert cards.share_out(eight[:2], 1, 1, may_grow=False) == [["0"], ["1"]]
    assert cards.share_out(eight, 1, 2, may_grow=True) == [eight]


@pytest.mark.long
def test_trials_run_side_by_side_on_their_own_cards_with_the_same_result(tuned, monkeypatch, capsys):
    """With no driver, the processes fall back to the CPU."""
    words = tuple(word for word in tuned.words if not word.startswith("trainer.devices"))
    spread, started, start = Run(tuned.folder.with_name("spread"), words, "tune"), [], cards._start
    assert tuned.train("optimizer.lr=0.016", "trainer.max_steps=4") == 0

    def recorded(argv, given, at_once):
        busy = [other for process, other in started if process.poll() is None]
        assert given not in busy
        overlaps.append(len(busy))
        started.append((start(argv, [""], at_once), given))
        return started[-1][0]

    overlaps = []
    monkeypatch.setattr(cards, "_start", recorded)
    monkeypatch.setattr(cards, "visible_cards", lambda _: ["2", "5"])
    monkeypatch.setattr(cards, "card_gib", lambda: 16.0)
    assert spread.train("optimizer.lr=0.016", "trainer.max_steps=4") == 0
    assert ([given for _, given in started[:2]], max(overlaps)) == ([["2"], ["5"]], 1)
    assert result_of(spread)["rounds"] == result_of(tuned)["rounds"]
    assert "[0.016] Saved step 1," in capsys.readouterr().out
