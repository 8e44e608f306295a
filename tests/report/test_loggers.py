"""The shipped loggers as Lightning's: several at once, and open to a user's callback."""

import csv
import importlib.util
import re
import shutil

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import WandbLogger

import sft_app
from sft_app.lightning.loggers.mlflow_run import _allowed
from sft_app.storage.mirror import mirrored
from tests.helpers import read_jsonl, write_jsonl
from tests.report.wandb_helpers import isolated_wandb, logged_runs

QUICK = ["verify.at_start=false", "checkpoint.every_steps=2", "checkpoint.keep_best=false"]


def csv_lines(run_dir):
    with (run_dir / "csv" / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def train_with_a_repeated_step(words, run_dir):
    assert sft_app.main([*words, "trainer.max_steps=3"]) == 0
    shutil.rmtree(max((run_dir / "checkpoints").iterdir()))  # as if killed before the last save
    assert sft_app.main([*words, "trainer.max_steps=4"]) == 0


def test_csv_loses_nothing_on_a_stop(watched_run):
    assert csv_lines(watched_run.run_dir) == watched_run.metrics


def test_csv_has_each_step_once_after_a_resume_that_repeats_steps(overrides, tmp_path):
    train_with_a_repeated_step(["train", *overrides, *QUICK, "logger=csv"], tmp_path / "run")
    lines = csv_lines(tmp_path / "run")
    assert [line["step"] for line in lines if "train/loss" in line] == [1, 2, 3, 4]
    assert lines == read_jsonl(tmp_path / "run" / "metrics.jsonl")


def test_a_finished_or_refused_command_opens_no_logger(watched_run, tmp_path):
    def files():
        paths = watched_run.run_dir.rglob("*")
        return {path: path.stat().st_mtime_ns for path in paths if path.name != ".lock" and path.suffix != ".log"}

    before, words = files(), [*watched_run.words, "logger=[wandb,csv,tensorboard]"]
    with isolated_wandb(tmp_path):
        assert sft_app.main(words) == 0
        assert sft_app.main([*words, "seed=123"]) == 2
    assert files() == before


def test_what_a_callback_gives_the_wandb_run_joins_its_step(overrides, tmp_path):
    class Own(Callback):
        def setup(self, trainer, pl_module, stage):
            if stage == "fit":
                trainer.logger.log_hyperparams({"own": "setting"})

        def on_train_batch_end(self, trainer, *_):
            trainer.logger.experiment.log({"own/step": trainer.global_step})

        def on_fit_end(self, trainer, pl_module):
            trainer.logger.log_metrics({"own/score": 0.5})

    config = sft_app.load_config([*overrides, *QUICK, "logger=[wandb,csv]", "trainer.max_steps=2"])
    module, data = sft_app.SftModule(config), sft_app.SftDataModule(config)
    with isolated_wandb(tmp_path):
        trainer = sft_app.make_trainer(config, callbacks=[Own(), LearningRateMonitor("step")])
        trainer.fit(module, datamodule=data)
        trainer.validate(module, datamodule=data, verbose=False)

    assert isinstance(trainer.logger, WandbLogger)
    (run,) = logged_runs(tmp_path / "run")
    assert (run.config["own"], run.config["runtime"]["device"], run.summary["own/score"]) == ("setting", "cpu", 0.5)
    assert [row["_step"] for row in run.history] == [line["step"] for line in csv_lines(tmp_path / "run")] == [0, 1, 2]
    for row in run.history[1:]:
        assert row["own/step"] == row["_step"]
        assert {value for name, value in row.items() if name.startswith("lr-")} == {row["train/lr"]}


def test_wandb_of_a_run_in_a_bucket_is_named_and_can_be_synced_from_any_node(overrides, tmp_path, monkeypatch, capsys):
    words = [*overrides, *QUICK, "logger=wandb", f"run_dir=file://{tmp_path}/bucket/first"]
    with isolated_wandb(tmp_path):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node1"))
        config = sft_app.load_config([*words, "trainer.max_steps=1"])
        sft_app.make_trainer(config).fit(sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config))
        assert [run.exit_code for run in logged_runs(tmp_path / "bucket/first")] == [0]
        with mirrored("", fetch=False):  # forgets the working folder, as the end of a process does
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node2"))
        assert sft_app.main(["train", *words, "trainer.max_steps=2"]) == 0

    folder = re.findall(r"wandb sync --include-online (.*)/wandb/\*run-\*", capsys.readouterr().out)[-1]
    for runs in (logged_runs(tmp_path / folder), logged_runs(tmp_path / "bucket/first")):
        assert [row["_step"] for run in runs for row in run.history] == [0, 1, 2]
        assert {run.run.display_name for run in runs} == {"sft/first"}


def test_mlflow_names_are_valid_and_stay_apart():
    domains = ["C#", "C*", "C_", "日本語", "x" * 300, "x" * 301, "..", "../../..", "a//b", "a/b", "a/b/"]
    names = [_allowed(f"val/loss/{domain}") for domain in domains]
    assert len(set(names)) == len(domains)
    assert {"val/loss/C_", "val/loss/日本語", "val/loss/a/b"} <= set(names)
    assert all(re.fullmatch(r"[\w./ -]{1,250}", name) and not {"", ".", ".."} & set(name.split("/")) for name in names)


@pytest.mark.extras
def test_mlflow_of_a_run_in_a_bucket_keeps_its_artifacts_and_odd_domains(overrides, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow

    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"a {n}", "response": "b", "topic": ["C#", "C*", "x" * 300][n % 3]} for n in range(90)]
    words = [*overrides, *QUICK, "logger=mlflow", f"run_dir=file://{tmp_path}/first", "data.columns.domain=topic"]
    words.append(f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}")
    assert sft_app.main(["train", *words, "trainer.max_steps=1"]) == 0
    next(tmp_path.glob("first/mlflow/artifacts/*/artifacts/mix.json")).unlink()
    assert sft_app.main(["train", *words, "trainer.max_steps=2"]) == 0
    assert "MLflow" not in capsys.readouterr().err

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/first/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("sft-app").experiment_id])
    assert (run.info.run_name, run.info.status) == ("sft/first", "FINISHED")
    assert "mix.json" in [file.path for file in client.list_artifacts(run.info.run_id)]
    assert len([name for name in run.data.metrics if name.startswith("train/loss/")]) == 3
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "train/loss")) == [1, 2]


@pytest.mark.parametrize("name", ["mlflow", "tensorboard"])
def test_a_missing_package_is_named_before_any_work(overrides, tmp_path, monkeypatch, capsys, name):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda own, *rest: None if own == name else find(own, *rest))
    assert sft_app.main(["train", *overrides, f"logger={name}"]) == 2
    assert f"pip install {name}" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.extras
@pytest.mark.parametrize("has_own_store", [False, True])
def test_mlflow_has_one_run_over_a_resume(overrides, tmp_path, monkeypatch, capsys, has_own_store):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    monkeypatch.chdir(tmp_path)
    run_dir = tmp_path / "run"
    uri = f"sqlite:///{tmp_path / 'own.db' if has_own_store else run_dir / 'mlflow' / 'mlflow.db'}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri if has_own_store else "")
    train_with_a_repeated_step(["train", *overrides, *QUICK, "logger=mlflow"], run_dir)
    assert "MLflow" not in capsys.readouterr().err

    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("sft-app").experiment_id])
    history = sorted(client.get_metric_history(run.info.run_id, "train/loss"), key=lambda point: point.timestamp)
    expected = {line["step"]: line["train/loss"] for line in read_jsonl(run_dir / "metrics.jsonl")[1:]}
    assert {point.step: point.value for point in history} == expected
    assert run.info.status == "FINISHED"
    assert (run.data.params["trainer/max_steps"], run.data.tags["changed/trainer/max_steps"]) == ("3", "4")
    assert "mix.json" in [file.path for file in client.list_artifacts(run.info.run_id)]
    assert (run_dir / "mlflow").exists() != has_own_store
