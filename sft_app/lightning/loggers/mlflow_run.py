"""`logger=mlflow`."""

import hashlib
import json
import os
import posixpath
import re
import time
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.loggers import MLFlowLogger

from sft_app.config import Config
from sft_app.console import warn
from sft_app.lightning import internals
from sft_app.lightning.loggers.background import BackgroundCalls
from sft_app.lightning.loggers.base import RunLogger, numbers, require_package, run_name
from sft_app.storage import write_atomically
from sft_app.storage.urls import Url, location

_RUN_TAG = "sft_app.run_id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_SECONDS_TO_FINISH = 60.0
_PARAMETER_LENGTH = 250  # Lightning cuts values to this
_NAME_LENGTH = 250


class MlflowRun(RunLogger, MLFlowLogger):
    """Lightning's logger, with one MLflow run over all resumes. Training never waits for MLflow."""

    def __init__(self, config: Config) -> None:
        # Lightning's constructor would create the store already, so `_connect` calls it.
        require_package("mlflow")
        self._folder = config.run_folder.resolve()
        self._experiment_name = config.logger.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "sft-app"
        self._run_name = run_name(config)
        self._run_dir, self._tracking_server = location(config.run_dir), os.environ.get("MLFLOW_TRACKING_URI")
        self._calls = BackgroundCalls("MLflow")

    @property
    def name(self) -> str:
        return "mlflow"

    @property
    def version(self) -> str | None:
        return self.folder_id

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        """Weights are never uploaded."""

    def log_start(self, settings: dict[str, Any], runtime: dict[str, Any], check: dict[str, Any]) -> None:
        self._add_hyperparams(settings | {"runtime": runtime})
        self._add_json("startup_check", check)

    def add_table(self, name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self._add_json(name, {"columns": list(header), "data": [list(row) for row in rows]})

    def _open(self) -> None:
        self._calls.start(self._connect)

    def _opened_experiment(self) -> Any:
        return self._client if self._calls.is_connected() else internals.NoExperiment()

    def _connect(self) -> None:
        uri, artifacts = self._tracking_server, None
        if not uri:
            (store := self._folder / "mlflow").mkdir(exist_ok=True)
            uri, artifacts = f"sqlite:///{store / 'mlflow.db'}", (store / "artifacts").as_uri()
            if isinstance(self._run_dir, Url):  # the working folder ends with the command
                artifacts = str(self._run_dir / "mlflow/artifacts")
        MLFlowLogger.__init__(self, self._experiment_name, self._run_name, uri, {_RUN_TAG: self.version})
        self._client = client = internals.mlflow_client(self)
        name = self._experiment_name
        found = client.get_experiment_by_name(name)
        experiment_id = found.experiment_id if found else client.create_experiment(name, artifacts)
        if earlier := client.search_runs([experiment_id], f"tags.`{_RUN_TAG}` = '{self.version}'"):
            self._mlflow_id = earlier[0].info.run_id
            client.update_run(self._mlflow_id, status="RUNNING")
        else:
            self._mlflow_id = client.create_run(experiment_id, tags=self.tags, run_name=self._run_name).info.run_id
        internals.use_mlflow_run(self, experiment_id, self._mlflow_id)

    def _add_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        flat = {
            _allowed(key): str(value) for key, value in internals.flatten_dict(internals.convert_params(params)).items()
        }

        def add() -> None:
            logged = self._client.get_run(self._mlflow_id).data.params
            MLFlowLogger.log_hyperparams(self, {key: value for key, value in flat.items() if key not in logged})
            for key in flat.keys() & logged.keys():  # MLflow refuses a new value for a parameter
                if flat[key][:_PARAMETER_LENGTH] != logged[key]:
                    self._client.set_tag(self._mlflow_id, _allowed(f"changed/{key}"), flat[key][:_PARAMETER_LENGTH])

        self._calls.put(add)

    def _add_json(self, name: str, content: dict[str, Any]) -> None:
        def add() -> None:
            if self._tracking_server:
                self._client.log_dict(self._mlflow_id, content, f"{name}.json")
                return
            # MLflow would write to where the folder was at the run's first start.
            folder = self._folder / "mlflow" / "artifacts" / _allowed(str(self._mlflow_id)) / "artifacts"
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / f"{name}.json", json.dumps(content, indent=2, default=str))

        self._calls.put(add)

    def _write_row(self, row: dict[str, Any], step: int) -> None:
        now = int(time.time() * 1000)

        def add() -> None:
            # Lightning's own would delete the letters of a domain's name that are not ASCII.
            from mlflow.entities import Metric

            metrics = [Metric(_allowed(name), value, now, step) for name, value in numbers(row).items()]
            self._client.log_batch(self._mlflow_id, metrics)

        self._calls.put(add)

    def _close(self, late: dict[str, Any]) -> None:
        self._write_row(late, self._run.state.step)
        self._calls.put(lambda: self._client.set_terminated(self._mlflow_id, _STATUS[self._run.outcome]))
        if not self._calls.finish(_SECONDS_TO_FINISH):
            warn("MLflow did not take all of the run in time. metrics.jsonl has every step.")


def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a short, plain relative path.

    A name that has to change ends in a hash of the original, so that `C#` and `C*` stay apart.
    """
    plain = posixpath.normpath(re.sub(r"[^\w./ -]", "_", name)).lstrip("./")
    if plain == name and len(name) <= _NAME_LENGTH:
        return name
    suffix = f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    return plain[: _NAME_LENGTH - len(suffix)] + suffix
