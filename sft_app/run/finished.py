"""What `train` says of a run that has no step left, and the commands that go on from it."""

import shlex
from dataclasses import asdict

from sft_app.checkpoint.identity import portable
from sft_app.checkpoint.resume import Resumption, next_stage_command
from sft_app.config.compose.consent import consent_words
from sft_app.config.fields import picked
from sft_app.config.saved import read_saved
from sft_app.config.training import ExportConfig
from sft_app.errors import InputError, RunError
from sft_app.export.destinations import export_location, runs_built_on
from sft_app.notices import Notice
from sft_app.run.spec import RunSpec
from sft_app.storage.urls import location

_LENGTHS = ("max_steps", "max_tokens", "epochs")


def finished_notice(spec: RunSpec, step: int) -> Notice:
    run_dir = location(spec.config.run_dir)
    return Notice(
        "finished",
        f"The run in {run_dir} has finished, at step {step}.\n"
        f"To train it longer: {_longer(spec, 2 * max(step, spec.plan.total_steps))}\n"
        f"To train its model on other data: {next_stage_command(run_dir)}",
    )


def diverged_error(spec: RunSpec, finding: str) -> RunError:
    lower = picked(spec.config.optimizer.lr) / 10
    export = shlex.join(["sft-app", "export", f"run_dir={spec.config.run_dir}"])
    return RunError(
        f"The run diverged: {finding}. Nothing was exported or uploaded. Train again in a new run_dir, with a lower "
        f"rate such as optimizer.lr={lower:.2g}; if steps were skipped, spikes.jsonl names their rows. "
        f"The checkpoints stay. To export one all the same: {export}"
    ).as_collective()


def refuse_changes(spec: RunSpec, resumption: Resumption) -> None:
    """No step is left, so a new setting would change nothing."""
    config, step = spec.config, resumption.record.finished_step or resumption.state.step
    saved = read_saved(config.run_folder) or {}
    if changed := [name for name in resumption.changes if name != "total steps"]:
        raise InputError(
            f"The run in {config.run_dir} has finished, so the new {', '.join(changed)} would have no effect. "
            "Use a new run_dir, or give this run more steps as well, as with: "
            f"trainer.max_steps={2 * step} trainer.epochs=null trainer.max_tokens=null"
        )
    if resumption.record.finished_step is None:
        return
    before, now = saved.get("trainer") or {}, asdict(config.trainer)
    longer = [key for key in _LENGTHS if now[key] and now[key] > (before.get(key) or 0)]
    if longer and any(now[key] for key in _LENGTHS if key not in longer):
        raise InputError(
            f"trainer.{longer[0]}={now[longer[0]]:g} has no effect, since of several lengths the shortest holds. "
            f"To train longer: {_longer(spec, now['max_steps'] if 'max_steps' in longer else 2 * step)}"
        )
    exported, defaults = saved.get("export") or {}, asdict(ExportConfig())
    words = [
        f"export.{key}={value}"
        for key, value in asdict(config.export).items()
        if key not in ("path", "overwrite", "llama_cpp") and value not in (exported.get(key), defaults[key])
    ]
    if words:
        words += [f"export.llama_cpp={config.export.llama_cpp}"] * bool(config.export.llama_cpp)
        command = shlex.join(["sft-app", "export", f"run_dir={config.run_dir}", *words])
        raise InputError(f"The run is exported already. For the new settings of its export: {command}")


def _longer(spec: RunSpec, steps: int) -> str:
    config = portable(spec.config, spec.data)
    words = [f"run_dir={spec.config.run_dir}", f"trainer.max_steps={steps}", *consent_words(config)]
    if runs_built_on(folder := export_location(config)):
        words = [*(word for word in words if not word.startswith("export.path=")), f"export.path={folder}-{steps}"]
    return shlex.join(["sft-app", "train", *words])
