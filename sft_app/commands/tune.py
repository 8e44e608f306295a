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
from sft_app.rate_search.trials import RESULT_FILE, Trials, require_same_search, search_identity
from sft_app.report.tune import PAGE, describe_cost, show_search, write_search
from sft_app.signals import resume_command, stop_signals
from sft_app.storage import finite
from sft_app.storage.mirror import mirrored, push
from sft_app.storage.ownership import write_json
from sft_app.storage.urls import location, spelled

Argv = Callable[[str, list[str]], list[str]]  # makes a command line from a command and its words
Train = Callable[[list[str]], int]  # runs a job in this process, and returns its exit code


def run_search(words: list[str], folders: Sequence[Path], argv: Argv, train: Train) -> int:
    refuse_launcher("tune")
    config = compose_command("tune", words, folders)[0]
    try:
        with mirrored(config.run_dir, fetch=False):
            _search(config, words, argv, train)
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


def _search(asked: Config, words: list[str], argv: Argv, train: Train) -> None:
    with stop_signals():
        config, data, plan = _planned(asked)
        identity, at_hand = search_identity(config, data, plan), cards.visible_cards(config)
        require_same_search(config, identity)
        unit = cards.cards_per_trial(config, data, plan, len(at_hand)) if len(at_hand) > 1 else 1
    trials, middle = Trials(asked, plan.total_steps), picked(config.optimizer.lr)
    say(describe_cost(candidate_rates(middle), plan, at_once=max(1, len(at_hand) // unit)))
    write_json(config.run_folder / RESULT_FILE, {"identity": identity})
    push(config.run_dir)

    def job(rate: float, step: int) -> list[str]:
        values = {"optimizer.lr": rate, "trainer.stop_at_step": step, "run_dir": literal(spelled(trials.folder(rate)))}
        # Two trials finish, so each exports into its own folder alone.
        return with_values(words, values | {"export.path": "null", "export.hub_id": "null", "export.hub_private": None})

    def advance(rates: Sequence[float], step: int) -> Losses:
        due = {f"{rate:g}": rate for rate in rates if trials.loss(rate, step) is None}
        if due:
            say(f"Training to step {step:,} of {plan.total_steps:,}: optimizer.lr={', '.join(due)}", style="bold")

        def has_failed(label: str) -> bool:
            return trials.loss(due[label], step) is None

        jobs = {label: job(rate, step) for label, rate in due.items()}
        if len(at_hand) >= 2 * unit and due:
            groups = cards.share_out(at_hand, len(due), unit, may_grow=not config.trainer.devices)
            commands = {label: argv("train", each) for label, each in jobs.items()}
            codes, is_stopped = cards.run_side_by_side(commands, groups, has_failed)
        else:
            codes, is_stopped = _run_in_turn(jobs, train, has_failed)
        if is_stopped:
            raise Stopped
        for label, code in codes.items():
            if has_failed(label):
                error = {InputError.exit_code: InputError, Stopped.exit_code: Stopped}.get(code, RunError)
                raise error(
                    f"The trial of optimizer.lr={label} failed (exit {code}). The same command goes on from it."
                )
        return {rate: loss for rate in rates if (loss := trials.loss(rate, step)) is not None}

    rounds = search(middle, plan.total_steps, advance, trials.drop)
    best = rounds[-1].ranked[0]
    if not math.isfinite(rounds[-1].losses[best]):
        raise RunError(f"Every trial diverged. Search again in a new run_dir, with optimizer.lr={middle / 64:.2g}.")
    command = shlex.join(["sft-app", *argv("train", with_values(words, {"run_dir": None, "optimizer.lr": best}))])
    losses = [
        {"step": one.step, "val_loss": {f"{r:g}": finite(loss) for r, loss in one.losses.items()}} for one in rounds
    ]
    result = {"lr": best, "command": command, "run_dir": str(trials.folder(best)), "rounds": losses}
    write_json(config.run_folder / RESULT_FILE, result | {"identity": identity})
    runs = read_runs([spelled(trials.folder(rate)) for rate in sorted(rounds[0].losses)])
    write_search(config.run_folder / PAGE, rounds, middle, runs, command)
    show_search(rounds, middle)
    say(f"Its model is finished: {trials.folder(best) / EXPORT}")
    say(f"The plots are in {config.shown(config.run_folder / PAGE)}")
    say(f"To train with this rate:\n{command}")


def _run_in_turn(
    jobs: dict[str, list[str]], train: Train, has_failed: Callable[[str], bool]
) -> tuple[dict[str, int], bool]:
    codes = {}
    for label, job in jobs.items():
        codes[label], is_stopped = guarded(train, job)
        if is_stopped or has_failed(label):
            return codes, is_stopped
    return codes, False
