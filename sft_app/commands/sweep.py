"""`-m`: one command for each combination of values, one after another."""

import gc
import os
import shlex
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sft_app.config import Config
from sft_app.config.compose import READ_SAVED_CONFIG, compose_command
from sft_app.config.compose.overrides import is_file, key_of
from sft_app.config.compose.sweep import sweep_jobs
from sft_app.config.compose.unused import NoEffect
from sft_app.config.fields import literal
from sft_app.config.saved import holds_run
from sft_app.console import say, show_table
from sft_app.errors import InputError, RunError, Stopped
from sft_app.signals import stop_signals
from sft_app.storage.urls import location, spelled


def plan_sweep(command: str, words: Sequence[str], folders: Sequence[Path]) -> tuple[list[list[str]], list[str]]:
    """Checks every job's config. Returns each job's arguments with its `run_dir`, and those that resume the sweep."""
    jobs, configs = _composed(command, sweep_jobs(words, folders), folders)
    run_dirs = [config.run_dir for config in configs]
    for key in ("path", "hub_id") if command == "train" else ():
        places = [place for config in configs if (place := getattr(config.export, key))]
        if len(set(places)) < len(places):
            raise InputError(f"The jobs would overwrite each other's export.{key}. Leave it out, and export the best.")
    if len(jobs) > 1 and all(run_dirs) and len(set(run_dirs)) == len(jobs):
        return list(jobs.values()), list(words)  # the user gave each job a folder
    if command in READ_SAVED_CONFIG and all(run_dir and holds_run(location(run_dir)) for run_dir in run_dirs):
        return list(jobs.values()), list(words)
    if not any(run_dirs):
        folder = compose_command(command, next(iter(jobs.values())), folders)[0].run_dir
        run_dirs, words = [folder] * len(jobs), _in_folder(words, folder)
    if taken := next((run_dir for run_dir in run_dirs if holds_run(location(run_dir))), None):
        raise InputError(f"{taken} holds a run, and a sweep needs a folder for its jobs. Set another run_dir.")
    placed = zip(jobs.items(), run_dirs, strict=True)
    return [_in_folder(job, spelled(location(run_dir) / name)) for (name, job), run_dir in placed], list(words)


def named_run_dirs(command: str, words: Sequence[str], folders: Sequence[Path], *, is_sweep: bool) -> list[str]:
    """Returns each `run_dir` that a file, recipe or override sets for the command's jobs."""
    configs = _composed(command, sweep_jobs(words, folders) if is_sweep else {"": list(words)}, folders)[1]
    return list(dict.fromkeys(config.run_dir for config in configs if config.run_dir))


def _composed(
    command: str, jobs: dict[str, list[str]], folders: Sequence[Path]
) -> tuple[dict[str, list[str]], list[Config]]:
    """Composes each job, and drops an override from those where it has no effect (`lora=none,default lora.rank=8`)."""
    configs, refusals = {}, {}
    for name, job in jobs.items():
        try:
            configs[name] = compose_command(command, job, folders, new_run_dir=False)[0]
        except NoEffect as refusal:
            refusals[name] = refusal
    for name, error in refusals.items():
        if any(
            len(refusals) == len(jobs) and all(key in other.keys for other in refusals.values()) for key in error.keys
        ):
            raise error
        jobs = jobs | {name: [word for word in jobs[name] if is_file(word) or key_of(word) not in error.keys]}
        configs[name] = compose_command(command, jobs[name], folders, new_run_dir=False)[0]
    return jobs, [configs[name] for name in jobs]


def run_sweep(jobs: Sequence[list[str]], run_job: Callable[[list[str]], int], resume: Sequence[str]) -> int:
    """Runs the jobs in turn. `run_job` prints any error and returns the exit code. `resume` is the command line."""
    refuse_launcher("-m")
    shared = set(jobs[0]).intersection(*jobs) if len(jobs) > 1 else set()
    labels = [shlex.join(word for word in job if word not in shared) for job in jobs]
    codes: list[int] = []
    for number, (job, label) in enumerate(zip(jobs, labels, strict=True), start=1):
        say(f"Job {number} of {len(jobs)}: {label}", style="bold")
        code, is_signalled = guarded(run_job, job)
        codes.append(Stopped.exit_code if is_signalled else code)
        if codes[-1] == Stopped.exit_code:
            say(f"To resume the whole sweep:\n{shlex.join(['sft-app', *resume])}", stderr=True)
            return codes[-1]
    outcomes = [f"failed (exit {code})" if code else "done" for code in codes]
    show_table("Sweep", ["result", "job"], zip(outcomes, labels, strict=True))
    # 2 tells a scheduler that another try is useless, so it is given only if that holds for every failure.
    return min((code for code in codes if code), default=0)


def refuse_launcher(what: str) -> None:
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1:
        raise InputError(
            f"{what} cannot run under a launcher of several ranks, which would fall out of step when a job fails. "
            "On one node, leave the launcher out: each job starts its own ranks. On more, launch once for each job."
        )


def guarded(run_job: Callable[[list[str]], int], job: list[str]) -> tuple[int, bool]:
    """The exit code, and whether a stop signal came. A job that is on its last step by then still finishes."""
    try:
        with stop_signals() as stop:
            gc.collect()  # frees the previous job's model
            code = run_job(job)
    except Stopped:
        return Stopped.exit_code, True
    except Exception:  # a bug in one job must not stop the others
        say(traceback.format_exc(), stderr=True)
        code = RunError.exit_code
    return code, stop.received


def with_values(words: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """The words with these overrides in place of any for the same keys. None only removes one."""
    kept = (word for word in words if is_file(word) or key_of(word) not in values)
    return [*kept, *(f"{key}={value}" for key, value in values.items() if value is not None)]


def _in_folder(words: Sequence[str], run_dir: str) -> list[str]:
    return with_values(words, {"run_dir": literal(run_dir)})
