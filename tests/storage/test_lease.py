"""One writer for a folder in a bucket."""

import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sft_app.errors import InputError, RunError
from sft_app.storage import lease, mirror
from sft_app.storage.urls import Url

KILLED_JOB = """
import os, signal, sys
from sft_app.storage import lease, urls
with lease.lease(urls.Url(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def folder(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    return Url(f"{s3.url}/run")


def test_of_jobs_that_start_together_one_gets_the_folder(s3, folder):
    announcing, refused, announced = threading.Barrier(2), threading.Event(), []

    def announce_together(method, path):
        if method == "PUT" and "/.lease/" in path and len(announced) < 2:
            announced.append(path)
            announcing.wait(60)

    def job(_):
        try:
            with lease.lease(folder):
                return "held" if refused.wait(60) else "not alone"
        except InputError:
            refused.set()
            return "refused"

    s3.on_request = announce_together
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(job, range(2))) == ["held", "refused"]
    assert not (folder / ".lease").files()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_job_that_was_killed_on_this_machine_is_not_waited_for(tmp_path, capsys):
    folder = Url(f"file://{tmp_path}/run")
    assert subprocess.run([sys.executable, "-c", KILLED_JOB, folder.address]).returncode == -signal.SIGKILL
    assert len((folder / ".lease").files()) == 1
    with lease.lease(folder) as job:
        assert list((folder / ".lease").files()) == [job]
    assert "Waiting" not in capsys.readouterr().out


def test_a_folder_with_only_an_owner_file_is_free(folder):
    (folder / ".owner").write_bytes(b"0f" * 16)
    with lease.lease(folder) as job:
        assert (folder / ".owner").read_bytes() == job.encode()


def test_a_silent_jobs_lease_expires_and_it_then_writes_and_deletes_nothing(folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_renew", lambda *_: None)
    with pytest.raises(RunError, match="taken over"), mirror.mirrored(folder.address, fetch=False):  # noqa: SIM117
        with mirror.leased(folder) as first:
            mirror.write_as(folder, first)
            (saved := folder / "checkpoints/step-00000001/state.json").write_bytes(b"first")
            (mirror.working_folder(folder) / "metrics.jsonl").write_text("late")
            with lease.lease(folder):
                pass
            for change in (lambda: saved.write_bytes(b"late"), saved.unlink, saved.parent.remove_folder):
                with pytest.raises(RunError, match="taken over"):
                    change()
    assert folder.files().keys() == {".owner", "checkpoints/step-00000001/state.json"}
    assert saved.read_bytes() == b"first"


def test_a_write_that_is_tried_again_after_an_outage_checks_the_lease_again(tmp_path, monkeypatch):
    def lose_the_folder(*_):
        monkeypatch.undo()
        (tmp_path / ".owner").write_bytes(b"another")
        raise ConnectionResetError

    folder = Url(f"file://{tmp_path}")
    with pytest.raises(RunError, match="taken over"), mirror.mirrored(folder.address, fetch=False):  # noqa: SIM117
        with mirror.leased(folder) as job:
            mirror.write_as(folder, job)
            monkeypatch.setattr("sft_app.storage.urls.RETRY_SECONDS", (0,))
            monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.pipe_file", lose_the_folder)
            (folder / "state.json").write_bytes(b"late")
    assert not (folder / "state.json").exists()


def test_mlflows_store_is_copied_without_an_open_transaction(tmp_path):
    with mirror.mirrored(url := f"file://{tmp_path}/run", fetch=False):
        (store := mirror.working_folder(url) / "mlflow").mkdir()
        with closing(sqlite3.connect(store / "mlflow.db")) as database:
            database.executescript("create table steps (step); insert into steps values (1);")
            database.execute("insert into steps values (2)")
            assert (store / "mlflow.db-journal").exists()
            mirror.push(url)
    assert [path.name for path in (tmp_path / "run/mlflow").iterdir()] == ["mlflow.db"]
    with closing(sqlite3.connect(tmp_path / "run/mlflow/mlflow.db")) as copy:
        assert copy.execute("select step from steps").fetchall() == [(1,)]
