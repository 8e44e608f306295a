"""The trials' folders: how far each has come, and its loss."""

import json
import math
from dataclasses import dataclass

from sft_app.autotune.hyperparameters import has_automatic_length
from sft_app.checkpoint.checkpoints import checkpoint_folders, prune
from sft_app.checkpoint.identity import changeable_settings, differences, run_identity
from sft_app.checkpoint.run_folder import EXPORT, METRICS_FILE, read_record
from sft_app.config import Config
from sft_app.data.general.replay import PROMPTS, prompts_fingerprint
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError
from sft_app.export.destinations import read_manifest
from sft_app.packing.plan import Plan
from sft_app.run.health import MAX_SKIPPED_IN_A_ROW
from sft_app.storage import read_lines
from sft_app.storage.mirror import pull
from sft_app.storage.urls import Location, location

RESULT_FILE = "tune.json"


@dataclass(frozen=True)
class Trials:
    config: Config  # as the user gave it. Its `run_dir` holds a folder for each trial, named as in a sweep
    total_steps: int

    def folder(self, rate: float) -> Location:
        return location(self.config.run_dir) / f"optimizer.lr={rate:g}"

    def loss(self, rate: float, step: int) -> float | None:
        """The validation loss of the model that the trial would export at `step`. None if it has yet to get there."""
        local = pull(folder := self.folder(rate))
        if (record := read_record(local)) is None:
            return None
        lines = [line for line in read_lines(local / METRICS_FILE) if 0 < line["step"] <= step]
        skips = [line.get("train/skipped") for line in lines[-MAX_SKIPPED_IN_A_ROW:]]
        if skips == [1] * MAX_SKIPPED_IN_A_ROW or (record.diverged and step == self.total_steps):
            return math.inf
        # A line leaves out a value that is not finite, but still has the accuracy.
        losses = {line["step"]: float(line.get("val/loss", math.inf)) for line in lines if "val/token_accuracy" in line}
        if record.finished_step is not None and record.finished_step <= step:
            exported = losses.get(read_manifest(folder / EXPORT).get("step"))
            return losses[max(losses)] if exported is None else exported
        if step == self.total_steps or step not in losses:
            return None
        exports_best = has_automatic_length(self.config) and self.config.checkpoint.keep_best
        return min(losses.values()) if exports_best else losses[step]

    def drop(self, rate: float, step: int) -> None:
        """Deletes the trial's checkpoints, unless the user has trained it further."""
        if max(checkpoint_folders(self.folder(rate)), default=0) <= step:
            prune(self.folder(rate), keep=0, best_step=None)


def search_identity(config: Config, data: PreparedData, plan: Plan) -> dict[str, str]:
    """What all trials have in common, with the rate that they lie around."""
    identity = run_identity(config, data, plan)
    identity |= {name: json.dumps(value, default=str) for name, value in changeable_settings(config, plan).items()}
    identity["validation samples"] = data.validation.fingerprint
    if config.retain.replays:
        identity[PROMPTS] = prompts_fingerprint(config.retain.path, config.data)
        identity["retain.fraction"] = str(config.retain.fraction)
    return identity


def require_same_search(config: Config, identity: dict[str, str]) -> None:
    """Finished trials are not run again, so nothing else would notice that the settings have changed."""
    if not (path := location(config.run_dir) / RESULT_FILE).is_file():
        return
    try:
        changed = differences(json.loads(path.read_bytes())["identity"], identity)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt, or is not this program's. Use another run_dir.") from error
    if listing := "".join(f"\n  {line}" for line in changed):
        raise InputError(
            f"{config.run_dir} holds a search with other settings:{listing}\nRestore these, or use a new run_dir."
        )
