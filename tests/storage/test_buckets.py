"""Runs and data in a bucket, against moto."""

import json
import os
import threading
from dataclasses import dataclass

import pytest

import sft_app
from sft_app.checkpoint.checkpoints import checkpoint_folders
from sft_app.errors import InputError
from sft_app.redaction import masked
from sft_app.storage import lease, mirror, urls
from sft_app.storage.urls import Url
from tests.helpers import read_jsonl
from tests.training import faults
from tests.training.support import Run, assert_identical, assert_same_curve


@dataclass
class Environment:
    values: dict

    def __call__(self, patch):
        os.environ.update(self.values)


def fetched(url, folder):
    for name in Url(url).files():
        (Url(url) / name).download(folder / name)
    return Run(folder, ())


@pytest.mark.long
def test_a_run_survives_an_outage_in_a_save_and_every_command_reads_it(
    s3, run, unbroken, monkeypatch, tmp_path, capsys
):
    def go_away(method, path):
        if method == "PUT" and path.endswith("00000002/__0_0.distcp"):
            s3.on_request = lambda *_: None
            s3.stop()
            threading.Timer(1, s3.start).start()

    s3.on_request, url = go_away, f"{s3.url}/run"
    with monkeypatch.context() as patch:
        faults.Signal(5)(patch)
        assert run.train(f"run_dir={url}", "checkpoint.background=true", "checkpoint.every_steps=2") == 75
    assert "is out of reach" in capsys.readouterr().err
    assert list(checkpoint_folders(Url(url))) == [5, 4]
    (Url(url) / "checkpoints/step-00000007/__0_0.distcp").write_bytes(b"left by a killed job")
    (Url(url) / "checkpoints/step-00000005/__0_0.distcp").write_bytes(b"corrupt")
    assert not Url(f"{url}/.lease").files()
    Url(f"{url}/.lease/killed").write_bytes(b'{"host": "another-node", "pid": 1}')
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    assert sft_app.main(["train", f"run_dir={url}", "logger.report=true"]) == 0
    assert "Resuming from " + url + "/checkpoints/step-00000004" in capsys.readouterr().out
    for words in (["trace", "step=3"], ["export"], ["evaluate", "evaluate.max_new_tokens=2"]):
        assert sft_app.main([*words, f"run_dir={url}"]) == 0
    copy = fetched(url, tmp_path / "copy")
    assert_identical(copy, unbroken)
    assert copy.checkpoints() == [8, 10]
    assert {"trace-3.json", "evaluation.json", "report.html"} <= {path.name for path in copy.folder.iterdir()}
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


@pytest.mark.long
def test_a_search_with_replay_is_repeated_and_audited_from_the_bucket_alone(s3, run, tmp_path, monkeypatch):
    (prompts := tmp_path / "prompts.txt").write_text("red\nhill")
    words = "retain=replay", f"retain.path={prompts}", "trainer.max_steps=4", "optimizer.lr=0.01"
    tune = ["tune", *run.words, *words, f"run_dir={s3.url}/rates"]
    assert sft_app.main(tune) == 0
    result = json.loads((Url(s3.url) / "rates/tune.json").read_bytes())
    monkeypatch.setattr(mirror, "_MIRRORS", {})
    assert sft_app.main(["audit", f"run_dir={result['run_dir']}"]) == 0
    assert {"audit.html", "replay.jsonl"} <= set(Url(result["run_dir"]).files())
    faults.no_weights(monkeypatch)
    assert sft_app.main(tune) == 0
    assert json.loads((Url(s3.url) / "rates/tune.json").read_bytes()) == result


@pytest.mark.slow
def test_two_ranks_resume_and_a_local_run_branches(s3, run, unbroken, monkeypatch, tmp_path):
    url = f"{s3.url}/run"
    with monkeypatch.context() as patch:
        faults.Signal(7)(patch)
        assert run.train(f"run_dir={url}") == 75
    words = (
        f"run_dir={url}",
        "trainer=fsdp",
        "checkpoint.background=true",
        "checkpoint.every_steps=4",
        "checkpoint.keep=3",
    )
    assert run.train_on_ranks(2, *words, fault=Environment(s3.environment)) == [0, 0]
    assert_same_curve(fetched(url, tmp_path / "copy"), unbroken)
    assert run.train(f"checkpoint.resume_from={url}/checkpoints/step-00000008") == 0
    assert_same_curve(run, unbroken)


def test_a_job_stops_once_another_has_taken_its_folder(s3, run, monkeypatch, capsys):
    faults.before_step(monkeypatch, lambda *_: Url(f"{s3.url}/run/.owner").write_bytes(b"another"))
    assert run.train(f"run_dir={s3.url}/run", "checkpoint.every_steps=1") == 1
    assert "taken over" in capsys.readouterr().err
    assert not checkpoint_folders(Url(f"{s3.url}/run"))


def test_a_second_job_is_refused_and_changes_nothing(s3, run, monkeypatch, capsys):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    faults.no_weights(monkeypatch)
    with lease.lease(folder := Url(f"{s3.url}/run")) as first:
        assert run.train(f"run_dir={folder}") == 2
        assert folder.files().keys() == {".owner", f".lease/{first}"}
        lease.require_lease(folder, first)
    assert "Another job is writing" in capsys.readouterr().err


def test_a_403_from_gcs_is_no_outage(monkeypatch):
    def forbid(*_, **__):
        raise OSError("Forbidden: b/bucket/o/run\nThe caller does not have storage.objects.get access.")  # as gcsfs

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.info", forbid)
    monkeypatch.setattr(urls, "RETRY_SECONDS", ())
    with pytest.raises(InputError, match="lack a permission"):
        Url("memory://bucket/run").exists()


def test_what_cannot_be_reached_fails_before_training(s3, run, monkeypatch, capsys):
    faults.no_weights(monkeypatch)
    assert run.train("run_dir=s3://no-such-bucket/run") == 2
    assert "no such bucket" in capsys.readouterr().err
    assert run.train("run_dir=nonsense://bucket/run") == 2
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-wrong")
    for word in (f"run_dir={s3.url}/run", f"data.path={s3.url}/rows.jsonl"):
        assert run.train(word) == 2
        output = "".join(capsys.readouterr())
        assert "credentials" in output
        assert "dummy" not in output


@pytest.mark.parametrize("path", ["data/train.jsonl", "data", "data/tr*.jsonl"])
def test_data_is_read_from_a_bucket_and_again_once_it_changes(s3, overrides, chat_file, tmp_path, path, capsys):
    def previewed(*words):
        assert sft_app.main(["preview", *overrides, "preview.samples=all", *words]) == 0
        return read_jsonl(tmp_path / "run" / "preview.jsonl")

    local = previewed()
    Url(f"{s3.url}/data/train.jsonl").upload(chat_file)
    Url(f"{s3.url}/data/test.jsonl").upload(chat_file)
    assert previewed(f"data.path={s3.url}/{path}") == local
    assert f"{s3.url}/data/train.jsonl:1" in capsys.readouterr().out
    Url(f"{s3.url}/data/train.jsonl").write_bytes(chat_file.read_bytes().splitlines(keepends=True)[0])
    assert previewed(f"data.path={s3.url}/{path}") == local[:1]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see s3://key:a/b+c@bucket/run now", "see s3://key:***@bucket/run now"),
        ("https://me:p@ss@host/a@b", "https://me:***@host/a@b"),
        ("https://token@host/x", "https://***@host/x"),
        ("https://host/x?X-Amz-Signature=abc&v=1", "https://host/x?X-Amz-Signature=***&v=1"),
        ("http://host:80/a@b hf://datasets/a/b@main/c", "http://host:80/a@b hf://datasets/a/b@main/c"),
    ],
)
def test_secrets_in_urls_are_masked(text, shown):
    assert masked(text) == shown
