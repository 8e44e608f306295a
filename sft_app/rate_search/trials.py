"""The trials' folders: how far each has come, and its loss."""

import json
import math
from collections import defaultdict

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
from sft_app.rate_search.rounds import Losses
from sft_app.redaction import masked_values
from sft_app.run.health import MAX_SKIPPED_IN_A_ROW
from sft_app.storage import finite, read_lines
from sft_app.storage.mirror import pull, push
from sft_app.storage.ownership import write_json
from sft_app.storage.urls import Location, location

RESULT_FILE = "tune.json"


class Trials:
    """`config` is the user's. Its `run_dir` holds tune.json, and a folder for each trial, named as in a sweep."""

    def __init__(self, config: Config, total_steps: int, identity: dict[str, str]) -> None:
        self._config, self._total_steps, self._identity = config, total_steps, identity
        self._losses = _saved_losses(location(config.run_dir), identity)  # by step, and then by rate

    def folder(self, rate: float) -> Location:
        return location(self._config.run_dir) / f"optimizer.lr={rate:g}"

    def loss(self, rate: float, step: int) -> float | None:
        """The validation loss of the model that the trial would export at `step`. None if it has yet to get there."""
        if rate not in self._losses[step] and (loss := self._loss_in_folder(rate, step)) is not None:
            self._losses[step][rate] = loss
            self.save()
        return self._losses[step].get(rate)

    def save(self, **result: object) -> None:
        rounds = [
            {"step": step, "val_loss": {f"{rate:g}": finite(losses[rate]) for rate in sorted(losses)}}
            for step, losses in sorted(self._losses.items())
        ]
        write_json(self._config.run_folder / RESULT_FILE, result | {"rounds": rounds, "identity": self._identity})
        push(self._config.run_dir)

    def _loss_in_folder(self, rate: float, step: int) -> float | None:
        local = pull(folder := self.folder(rate))
        if (record := read_record(local)) is None:
            return None
        lines = [line for line in read_lines(local / METRICS_FILE) if 0 < line["step"] <= step]
        # A line leaves out a value that is not finite, but still has the accuracy.
        losses = {line["step"]: float(line.get("val/loss", math.inf)) for line in lines if "val/token_accuracy" in line}
        skips = [line.get("train/skipped") for line in lines[-MAX_SKIPPED_IN_A_ROW:]]
        if record.diverged or skips == [1] * MAX_SKIPPED_IN_A_ROW or (losses and losses[max(losses)] == math.inf):
            return math.inf
        if record.finished_step is not None and record.finished_step <= step:
            return losses.get(read_manifest(folder / EXPORT).get("step"), losses[max(losses)])
        if step == self._total_steps or step not in losses or max(checkpoint_folders(folder), default=0) < step:
            return None
        exports_best = has_automatic_length(self._config) and self._config.checkpoint.keep_best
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
    return dict(masked_values(identity))


def _saved_losses(run_dir: Location, identity: dict[str, str]) -> defaultdict[int, Losses]:
    """Finished trials are not run again, so nothing else would notice that the settings have changed."""
    losses = defaultdict[int, Losses](dict)
    if not (path := run_dir / RESULT_FILE).is_file():
        return losses
    try:
        saved = json.loads(path.read_bytes())
        changed = differences(saved["identity"], identity)
        for one in saved["rounds"]:
            found = one["val_loss"].items()
            losses[one["step"]] = {float(rate): math.inf if loss is None else float(loss) for rate, loss in found}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt, or is not this program's. Use another run_dir.") from error
    if listing := "".join(f"\n  {line}" for line in changed):
        raise InputError(
            f"{run_dir} holds a search with other settings:{listing}\nRestore these, or use a new run_dir."
        )
    return losses
