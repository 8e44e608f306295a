"""`logger=mlflow`."""

import os
import posixpath
import re
import time
from collections.abc import Sequence
from typing import Any

from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.fabric.utilities.logger import _convert_params, _flatten_dict
from lightning.pytorch.loggers import MLFlowLogger

from sft_app.config import Config
from sft_app.console import warn
from sft_app.training.loggers.background import BackgroundCalls
from sft_app.training.loggers.base import RunLogger, numbers, require_package

_RUN_TAG = "sft_app.run_id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_SECONDS_TO_FINISH = 60.0
_PARAMETER_LENGTH = 250  # Lightning cuts values to this


class MlflowRun(RunLogger, MLFlowLogger):
    """Lightning's logger, with one MLflow run over all resumes. Training never waits for MLflow."""

    def __init__(self, config: Config) -> None:
        # Lightning's constructor would create the store already, so `_connect` calls it.
        require_package("mlflow")
        self._folder, self._run_id, self._experiment_id = config.run_folder.resolve(), None, None
        self._experiment_name = config.logger.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "sft-app"
        self._run_name = f"{config.name}/{self._folder.name}"
        self._calls = BackgroundCalls("MLflow")

    @property
    def name(self) -> str:
        return "mlflow"

    @property
    def version(self) -> str | None:
        return getattr(self, "_run_id_of_folder", None)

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
        return self._mlflow_client if self._calls.is_connected() else _DummyExperiment()

    def _connect(self) -> None:
        uri, artifacts = os.environ.get("MLFLOW_TRACKING_URI"), None
        if not uri:
            (store := self._folder / "mlflow").mkdir(exist_ok=True)
            uri, artifacts = f"sqlite:///{store / 'mlflow.db'}", (store / "artifacts").as_uri()
        MLFlowLogger.__init__(self, self._experiment_name, self._run_name, uri, {_RUN_TAG: self.version})
        client, name = self._mlflow_client, self._experiment_name
        found = client.get_experiment_by_name(name)
        self._experiment_id = found.experiment_id if found else client.create_experiment(name, artifacts)
        if earlier := client.search_runs([self._experiment_id], f"tags.`{_RUN_TAG}` = '{self.version}'"):
            self._run_id = earlier[0].info.run_id
            client.update_run(self._run_id, status="RUNNING")
        else:
            self._run_id = client.create_run(self._experiment_id, tags=self.tags, run_name=self._run_name).info.run_id

    def _add_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        flat = {_allowed(key): str(value) for key, value in _flatten_dict(_convert_params(params)).items()}

        def add() -> None:
            logged = self._mlflow_client.get_run(self._run_id).data.params
            MLFlowLogger.log_hyperparams(self, {key: value for key, value in flat.items() if key not in logged})
            for key in flat.keys() & logged.keys():  # MLflow refuses a new value for a parameter
                if flat[key][:_PARAMETER_LENGTH] != logged[key]:
                    self._mlflow_client.set_tag(self._run_id, f"changed/{key}", flat[key][:_PARAMETER_LENGTH])

        self._calls.put(add)

    def _add_json(self, name: str, content: dict[str, Any]) -> None:
        self._calls.put(lambda: self._mlflow_client.log_dict(self._run_id, content, f"{name}.json"))

    def _write_row(self, row: dict[str, Any], step: int) -> None:
        now = int(time.time() * 1000)

        def add() -> None:
            # Lightning's own would delete the letters of a domain's name that are not ASCII.
            from mlflow.entities import Metric

            metrics = [Metric(_allowed(name), value, now, step) for name, value in numbers(row).items()]
            self._mlflow_client.log_batch(self._run_id, metrics)

        self._calls.put(add)

    def _close(self, late: dict[str, Any]) -> None:
        self._write_row(late, self._module.state.step)
        self._calls.put(lambda: self._mlflow_client.set_terminated(self._run_id, _STATUS[self.outcome]))
        if not self._calls.finish(_SECONDS_TO_FINISH):
            warn("MLflow did not take all of the run in time. metrics.jsonl has every step.")


def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a plain relative path."""
    return posixpath.normpath(re.sub(r"[^\w./ -]", "_", name))
