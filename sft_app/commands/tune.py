"""`tune`: find the learning rate."""

import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from sft_app.autotune.hyperparameters import prepare_for, with_hyperparameters
from sft_app.checkpoint.run_folder import EXPORT, require_writable
from sft_app.commands.sweep import guarded, refuse_launcher, with_values
from sft_app.config import Config
from sft_app.config.compose import compose_command
from sft_app.config.fields import literal, picked
from sft_app.config.saved import holds_run
from sft_app.console import say, tokenizing_progress
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError, RunError, Stopped
from sft_app.evaluation.compare import read_runs
from sft_app.packing.plan import Plan
from sft_app.packing.planning import plan_run
from sft_app.rate_search import cards
from sft_app.rate_search.rounds import FEWEST_STEPS, Losses, candidate_rates, search
from sft_app.rate_search.trials import RESULT_FILE, Trials, search_identity
from sft_app.report.tune import PAGE, describe_cost, show_search, write_search
from sft_app.signals import resume_command, stop_signals
from sft_app.storage.mirror import mirrored
from sft_app.storage.urls import location, spelled

Argv = Callable[[str, list[str]], list[str]]  # makes a command line from a command and its words
Train = Callable[[list[str]], int]  # runs a job in this process, and returns its exit code


def run_search(words: list[str], folders: Sequence[Path], argv: Argv, train: Train) -> int:
    refuse_launcher("tune")
    config = compose_command("tune", words, folders)[0]
    try:
        with mirrored(config.run_dir, fetch=False):
            with stop_signals():
                prepared = _Search(config, words, argv, train)
            prepared.run()
    except Stopped:
        raise Stopped(f"To resume the search:\n{resume_command(argv('tune', words), config.run_dir)}") from None
    return 0


def _planned(config: Config) -> tuple[Config, PreparedData, Plan]:
    """The full run, with numbers in place of `auto`."""
    if holds_run(location(config.run_dir)):
        raise InputError(
            f"{config.run_dir} holds a run, and `tune` needs a folder for its trials. Set another run_dir."
        )
    if config.checkpoint.resume_from or config.trainer.stop_at_step or (config.trainer.num_nodes or 1) > 1:
        raise InputError(
            "`tune` starts and stops its own trials, on one node. "
            "Leave out checkpoint.resume_from, trainer.stop_at_step and trainer.num_nodes."
        )
    require_writable(config.run_folder, RESULT_FILE, PAGE)
    with tokenizing_progress() as progress:
        data = prepare_for(config, progress=progress)
    config = with_hyperparameters(config, data)
    plan = plan_run(config.planning, data)
    if not len(data.validation):
        raise InputError(
            "`tune` compares validation losses, and no row is held out. Set data.val_fraction or val_path."
        )
    if plan.total_steps < FEWEST_STEPS:
        raise InputError(f"The run has {plan.total_steps} steps, too few to stop a trial early. Make it longer.")
    return config, data, plan


class _Search:
    def __init__(self, asked: Config, words: list[str], argv: Argv, train: Train) -> None:
        self._config, data, self._plan = _planned(asked)
        self._words, self._argv, self._train = words, argv, train
        self._trials = Trials(asked, self._plan.total_steps, search_identity(self._config, data, self._plan))
        self._cards = cards.visible_cards(asked)
        count = len(self._cards)
        self._unit = cards.cards_per_trial(self._config, data, self._plan, count) if count > 1 else 1

    @property
    def resume_command(self) -> str:
        return resume_command(self._argv("tune", self._words), self._config.run_dir)

    def run(self) -> None:
        config, trials, middle = self._config, self._trials, picked(self._config.optimizer.lr)
        say(describe_cost(candidate_rates(middle), self._plan, at_once=len(self._cards) // self._unit))
        trials.save()
        rounds = search(middle, self._plan.total_steps, self._advance, trials.drop)
        best = rounds[-1].ranked[0]
        if not math.isfinite(rounds[-1].losses[best]):
            raise RunError(f"Every trial diverged. Search again in a new run_dir, with optimizer.lr={middle / 64:.2g}.")
        values = {"optimizer.lr": best, "run_dir": literal(f"{config.run_dir}-best")}
        command = shlex.join(["sft-app", *self._argv("train", with_values(self._words, values))])
        trials.save(lr=best, command=command, run_dir=str(trials.folder(best)))
        runs = read_runs([spelled(trials.folder(rate)) for rate in sorted(rounds[0].losses)])
        write_search(config.run_folder / PAGE, rounds, middle, runs, command)
        show_search(rounds, middle)
        say(f"Its model is finished: {trials.folder(best) / EXPORT}")
        say(f"The plots are in {config.shown(config.run_folder / PAGE)}")
        say(f"To train with this rate:\n{command}")

    def _advance(self, rates: Sequence[float], step: int) -> Losses:
        """Trains those of the trials that have yet to reach `step`."""
        if due := {f"{rate:g}": rate for rate in rates if self._trials.loss(rate, step) is None}:
            say(f"Training to step {step:,} of {self._plan.total_steps:,}: optimizer.lr={', '.join(due)}", style="bold")
            jobs = {label: self._job(rate, step) for label, rate in due.items()}
            self._run_jobs(jobs, lambda label: self._trials.loss(due[label], step) is None)
        return {rate: loss for rate in rates if (loss := self._trials.loss(rate, step)) is not None}

    def _job(self, rate: float, step: int) -> list[str]:
        """Two trials finish, so each exports into its own folder alone."""
        values = {"optimizer.lr": rate, "trainer.stop_at_step": step, "export.path": "null", "export.hub_id": "null"}
        folder = literal(spelled(self._trials.folder(rate)))
        return with_values(self._words, values | {"export.hub_private": None, "run_dir": folder})

    def _run_jobs(self, jobs: dict[str, list[str]], has_failed: Callable[[str], bool]) -> None:
        if len(self._cards) >= 2 * self._unit:
            groups = cards.share_out(self._cards, len(jobs), self._unit, may_grow=not self._config.trainer.devices)
            commands = {label: self._argv("train", job) for label, job in jobs.items()}
            codes, is_stopped = cards.run_side_by_side(commands, groups, has_failed)
        else:
            codes, is_stopped = _run_in_turn(jobs, self._train, has_failed)
        if is_stopped:
            raise Stopped
        for label in filter(has_failed, codes):
            kind = {InputError.exit_code: InputError, Stopped.exit_code: Stopped}.get(codes[label], RunError)
            raise kind(
                f"The trial of optimizer.lr={label} failed (exit {codes[label]}). To go on:\n{self.resume_command}"
            )


def _run_in_turn(
    jobs: dict[str, list[str]], train: Train, has_failed: Callable[[str], bool]
) -> tuple[dict[str, int], bool]:
    codes = {}
    for label, job in jobs.items():
        codes[label], is_stopped = guarded(train, job)
        if is_stopped or has_failed(label):
            return codes, is_stopped
    return codes, False
