import shlex
import signal
from pathlib import Path

import pytest

from sft_app import main
from sft_app.errors import InputError, RunError, Stopped
from sft_app.signals import stop_signals
from tests.helpers import read_jsonl


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """The (config, argv) that reach `train`. A job whose name is a failure's raises it."""
    seen = []
    failures = {"input": InputError, "run": RunError, "bug": ZeroDivisionError, "stop": Stopped}

    def run(config, argv):
        seen.append((config, argv))
        if config.name == "late":  # a signal during the last step
            with stop_signals() as stop:
                stop.defer()
                signal.raise_signal(signal.SIGTERM)
        if config.name in failures:
            raise failures[config.name](config.name)

    monkeypatch.setattr("sft_app.commands.train.run", run)
    monkeypatch.setattr("sft_app.commands.sweep.gc.collect", lambda: 0)  # a second for each job, with torch loaded
    monkeypatch.chdir(tmp_path)
    return seen


def test_three_rates_give_three_runs_from_one_tokenization(overrides, tmp_path, capsys):
    common = [*overrides, "trainer.max_steps=2", "verify.at_start=false", "data.val_fraction=0", "scheduler=constant"]
    assert main(["train", "-m", *common, "optimizer.lr=1e-4"]) == 0
    cache = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.bin")}
    assert main(["train", "-m", *common, "optimizer.lr=1e-4,1e-3,1e-2"]) == 0
    assert cache
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.bin")} == cache
    folders = [tmp_path / "run" / f"optimizer.lr={rate}" for rate in ("1e-4", "1e-3", "1e-2")]
    first, second = zip(
        *(
            [line["train/loss"] for line in read_jsonl(run / "metrics.jsonl") if "train/loss" in line]
            for run in folders
        ),
        strict=True,
    )
    assert (len(set(first)), len(set(second))) == (1, 3)
    assert main(["train", f"run_dir={folders[0]}", "trainer.max_steps=3"]) == 0
    assert read_jsonl(folders[0] / "metrics.jsonl")[-1]["step"] == 3
    assert main(["train", "-m", f"run_dir={folders[0]}", "seed=1,2"]) == 2
    assert "holds a run" in capsys.readouterr().err


def test_each_jobs_argv_names_that_job_alone(jobs):
    Path("my.yaml").write_text("optimizer: {lr: 1e-3}")
    words = [
        "-cn",
        "my",
        "seed=range(2)",
        "lora=glob(*,exclude=[none,qlora])",
        "data.system=1.10,é/b\\, c",
        "data.exclude=[a,b]",
    ]
    assert main(["train", "-m", *words]) == 0
    swept = jobs[:]
    assert [(config.seed, config.data.system) for config, _ in swept] == [
        (0, "1.10"),
        (0, "é/b, c"),
        (1, "1.10"),
        (1, "é/b, c"),
    ]
    assert all(config.lora.enabled and config.optimizer.lr == 1e-3 for config, _ in swept)
    folders = {Path(config.run_dir) for config, _ in swept}
    assert (len(folders), len({folder.parent for folder in folders})) == (4, 1)
    for config, argv in swept:
        assert main(argv) == 0
        assert jobs[-1] == (config, argv)


def test_a_sweep_over_a_key_that_has_a_value_already_runs_every_job(jobs):
    assert main(["train", "-m", "seed=1", "seed=1,2,3", "run_dir=sweep"]) == 0
    assert [(config.seed, config.run_dir) for config, _ in jobs] == [(n, f"sweep/seed={n}") for n in (1, 2, 3)]


def test_a_swept_urls_password_is_not_in_a_folders_name(jobs):
    assert main(["train", "-m", "data.path=https://me:hunter1@localhost/a,https://me:hunter2@localhost/a"]) == 0
    assert len({config.run_dir for config, _ in jobs if "hunter" not in config.run_dir}) == 2


def test_folders_that_differ_already_are_kept(jobs):
    assert main(["train", "-m", "seed=choice(1,2)", "run_dir=s${seed}"]) == 0
    assert [config.run_dir for config, _ in jobs] == ["s1", "s2"]


@pytest.mark.parametrize(("names", "code"), [("input,a", 2), ("input,run,a", 1), ("bug,a", 1)])
def test_a_failed_job_does_not_lose_the_others(jobs, names, code):
    assert main(["train", "-m", f"name={names}"]) == code
    assert [config.name for config, _ in jobs] == names.split(",")


@pytest.mark.parametrize("name", ["stop", "late"])
def test_a_stop_ends_the_sweep_with_the_command_that_resumes_it(jobs, capsys, name):
    assert main(["train", "-m", f"name=a,{name},b"]) == 75
    assert main(shlex.split(capsys.readouterr().err.splitlines()[-1])[1:]) == 75
    assert [config.name for config, _ in jobs] == ["a", name] * 2
    assert jobs[:2] == jobs[2:]


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("seed=1,-1", "too small"),
        ("seed=interval(1,2)", "range()"),
        ("seed=range(0)", "no job"),
        ("seed=1,2", "launcher"),
        ("seed=1,2,3 seed=4", "seed=4 would replace seed=1,2,3"),
        ("seed=1,2 ++seed=3,4", "seed twice"),
        ("seed=1,2 seed=1,2", "seed twice"),
        ("seed=1 seed=2 seed=3", "seed=A,B,C"),
        ("seed=1,2,1", "seed=1 twice"),
        ("seed=shuffle(range(1000000000000))", "limit of 10,000 jobs"),
    ],
)
def test_a_bad_sweep_runs_no_job(jobs, capsys, monkeypatch, word, advice):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (main(["train", "-m", *word.split()]), jobs) == (2, [])
    assert advice in capsys.readouterr().err


def test_a_setting_needs_an_effect_in_only_one_job(capsys):
    assert main(["train", "-m", "lora=none,default", "lora.rank=8", "-c", "job", "-p", "lora.rank"]) == 0
    assert [word for word in capsys.readouterr().out.split() if word.isdigit()] == ["16", "8"]
    assert main(["train", "-m", "seed=1,2", "lora.rank=8", "--show-config"]) == 2
