import json
import re
import shlex
import subprocess
import threading

import pytest
import wandb

from sft_app import main
from sft_app.lightning.callbacks.recorder import Recorder
from sft_app.lightning.loggers.base import FILL_HISTOGRAM
from sft_app.lightning.loggers.wandb_dashboard import SECTIONS, Chart
from tests.helpers import read_jsonl, write_jsonl
from tests.report.wandb_helpers import LoggedRun, isolated_wandb, logged_runs, server

MADE_UP_KEY = "0" * 40


def as_metrics_lines(history):
    """Without what W&B adds to each row, and without the histogram."""
    own = [
        {name: value for name, value in row.items() if not name.startswith(("_", FILL_HISTOGRAM))} for row in history
    ]
    return [{"step": row["_step"]} | values for row, values in zip(history, own, strict=True)]


def test_one_run_across_a_resume_holds_the_values_of_metrics_jsonl(watched_run):
    first, second = logged_runs(watched_run.run_dir)
    assert first.run.run_id == second.run.run_id and second.run.resume
    assert as_metrics_lines(first.history + second.history) == watched_run.metrics
    assert [line["step"] for line in watched_run.metrics] == list(range(25))
    assert (first.summary["outcome"], second.summary["outcome"]) == ("stopped", "finished")


def test_a_stopped_run_is_marked_as_preempted(watched_run):
    assert [(run.preempting, run.exit_code) for run in logged_runs(watched_run.run_dir)] == [(True, 75), (False, 0)]


def test_with_no_key_the_printed_command_names_the_offline_folders(watched_run):
    command = re.search(r"wandb sync .*", watched_run.printed).group()
    *_, pattern = shlex.split(command)
    run_dir = watched_run.run_dir
    matched = run_dir.glob(pattern.removeprefix(f"{run_dir}/"))
    assert sorted(matched) == [run.folder for run in logged_runs(run_dir)]


def test_the_run_carries_config_tables_histogram_check_and_generations(watched_run):
    run = logged_runs(watched_run.run_dir)[-1]
    assert run.config["optimizer"]["lr"] == 0.02
    assert run.config["data"]["sources"]["pets"]["system"].startswith("private-system-prompt")
    assert {row["domain"]: row["target_share"] for row in run.table("mix")} == pytest.approx(
        {"pets": 0.6, watched_run.markup: 0.4}
    )
    assert "pets" in [row["domain"] for row in run.table("profile")]
    assert run.summary["startup_check"]["passed"] is True
    assert all(sum(row[FILL_HISTOGRAM]["values"]) >= 1 for row in run.history)
    generations = run.table("generations")
    assert len(generations) == 4
    assert any(row["after"] == row["reference"] != row["before"] for row in generations)


@pytest.mark.parametrize("send_text", [True, False])
def test_loggers_get_text_only_if_asked_and_never_a_secret(overrides, tmp_path, monkeypatch, send_text):
    rows = [{"prompt": f"private-row {number}", "response": "private-row"} for number in range(40)]
    words = [*overrides, "logger=[wandb,tensorboard,csv]", "logger.generations=1", "trainer.max_steps=1"]
    words += ["data.system=private-words", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    monkeypatch.setattr("sys.argv", ["sft-app", "train", *words, "token=planted-in-argv"])
    monkeypatch.setenv("HF_TOKEN", "planted-in-environment")
    for git in ("init", "remote add origin https://planted-in-remote@127.0.0.1/a.git", "commit --allow-empty -m first"):
        identity = ["-c", "user.name=a", "-c", "user.email=a@localhost"]
        subprocess.run(["git", *identity, *git.split()], cwd=tmp_path, check=True, capture_output=True)
    with isolated_wandb(tmp_path, WANDB_MODE="offline", WANDB_API_KEY="planted".ljust(40, "0")):
        assert main(["train", *words, *["logger.send_text=true"] * send_text]) == 0

    (run,) = logged_runs(tmp_path / "run")
    folders = [tmp_path / name for name in ("run/wandb", "run/tensorboard", "run/csv", "wandb-home")]
    written = b"".join(path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())
    assert b"planted" not in written
    assert [b"private-words" in written, b"private-row" in written, "generations" in run.summary] == [send_text] * 3
    assert (len(run.history), run.run.host, list(run.folder.glob("files/*.*"))) == (2, "", [])


def test_training_does_not_wait_for_a_server_that_never_answers(overrides, tmp_path, monkeypatch, capsys):
    last_step, init = threading.Event(), wandb.init
    was_waiting = []

    def init_after_training(**options):
        was_waiting.append(last_step.wait(60))
        return init(**options)

    def note_last_step(self, trainer, *_):
        if trainer.global_step == 3:
            last_step.set()

    monkeypatch.setattr(wandb, "init", init_after_training)
    monkeypatch.setattr(Recorder, "on_before_zero_grad", note_last_step)
    released, requests = threading.Event(), []

    def never_answer(request):
        requests.append(request)
        released.wait()

    with server(never_answer) as url:
        variables = {"WANDB_BASE_URL": url, "WANDB_API_KEY": MADE_UP_KEY, "WANDB_INIT_TIMEOUT": "1"}
        with isolated_wandb(tmp_path, **variables):
            assert main(["train", *overrides, "logger=wandb", "trainer.max_steps=3"]) == 0
        released.set()

    assert requests and all(was_waiting)
    assert "logged offline" in capsys.readouterr().err
    (run,) = logged_runs(tmp_path / "run")
    assert as_metrics_lines(run.history) == read_jsonl(tmp_path / "run" / "metrics.jsonl")


def test_a_server_that_fails_after_the_start_leaves_the_run_on_disk(overrides, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wandb.Api, "_HTTP_TIMEOUT", 1)
    is_down = threading.Event()

    def answer(request):
        if is_down.is_set():
            return None
        if "upsertBucket" in request["query"]:
            is_down.set()
            project = {"id": "1", "name": "sft-app", "entity": {"id": "1", "name": "team"}}
            bucket = {"id": "1", "name": request["variables"]["name"], "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        return {}

    variables = {"WANDB_API_KEY": MADE_UP_KEY, "WANDB_FINISH_TIMEOUT": "1"}
    with server(answer) as url, isolated_wandb(tmp_path, WANDB_BASE_URL=url, **variables):
        assert main(["train", *overrides, "logger=wandb", "trainer.max_steps=2"]) == 0

    printed = capsys.readouterr()
    assert "/team/sft-app/runs/" in printed.out and "wandb sync" in printed.err
    (folder,) = (tmp_path / "run").glob("wandb/run-*")
    assert as_metrics_lines(LoggedRun(folder).history) == read_jsonl(tmp_path / "run" / "metrics.jsonl")


def test_a_fault_in_wandb_costs_one_warning(overrides, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise BrokenPipeError("the service died")

    monkeypatch.setattr(wandb.Run, "log", fail)
    with isolated_wandb(tmp_path):
        assert main(["train", *overrides, "logger=wandb", "trainer.max_steps=2"]) == 0
    assert capsys.readouterr().err.count("the service died") == 1


def test_every_panel_of_the_saved_workspace_shows_something_that_a_run_logs(watched_run, tmp_path, capsys):
    views = []

    def answer(request):
        if "upsertView" in request["query"]:
            views.append(request["variables"])
            return {"upsertView": {"view": {"id": "1", "name": request["variables"]["name"]}, "inserted": True}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}}

    with server(answer) as url, isolated_wandb(tmp_path, WANDB_BASE_URL=url, WANDB_API_KEY=MADE_UP_KEY):
        assert main(["dashboard", "logger.project=trial"]) == 0
    assert "/team/trial?nw=" in capsys.readouterr().out

    (view,) = views
    run = logged_runs(watched_run.run_dir)[-1]
    logged = {name for row in run.history for name in row}
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == ["Quality", "Throughput", "Packing", "Data mix"]
    for section in sections:
        for panel, item in zip(section["panels"], SECTIONS[section["name"]], strict=True):
            shown = panel["config"]
            if not isinstance(item, Chart):
                assert f'"{item}"' in json.dumps(shown) and run.table(item)
            elif "metricRegex" in shown:
                assert shown["useMetricRegex"]
                assert sum(bool(re.search(shown["metricRegex"], name)) for name in logged) == 2  # one per domain
            else:
                assert shown["metrics"] and {shown["xAxis"], *shown["metrics"]} <= logged


def test_dashboard_needs_a_key(tmp_path, capsys):
    with isolated_wandb(tmp_path):
        assert main(["dashboard"]) == 2
    assert "wandb login" in capsys.readouterr().err
