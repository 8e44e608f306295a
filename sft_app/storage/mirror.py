"""A local mirror of a `run_dir` in a bucket. Objects cannot be appended to, so changed files are uploaded whole."""

import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sft_app.errors import CommandError, NetworkError
from sft_app.storage import writing
from sft_app.storage.lease import is_lease_file, lease, require_lease
from sft_app.storage.ownership import RECORDS
from sft_app.storage.urls import WRITE_GUARDS, Location, Url, forget_credentials, location

# `storage.publish` uploads checkpoints and exports, and `keep_on_disk` fetches W&B's files.
_NOT_PUSHED, _NOT_PULLED = ("checkpoints", "export"), ("checkpoints", "export", "wandb")
# MLflow's database is uploaded as a snapshot, without its journal: a journal from another moment would corrupt it.
_DATABASE = "mlflow/mlflow.db"


class _Mirror:
    def __init__(self, url: Url) -> None:
        self.url, self.scratch = url, tempfile.TemporaryDirectory(prefix="sft_app-", ignore_cleanup_errors=True)
        self.folder = Path(self.scratch.name) / "run"
        self.folder.mkdir()
        self.job: str | None = None  # the id of this job's lease
        self.command: ExitStack | None = None  # holds the lease until the command's last upload
        self.sources = [self.folder]
        self.stamps: dict[str, tuple[int, int]] = {}  # each file's size and mtime when it was last copied
        self.lock = threading.Lock()


_MIRRORS: dict[Url, _Mirror] = {}


def _mirror(run_dir: str | Location) -> _Mirror | None:
    if not isinstance(url := location(run_dir), Url):
        return None
    if url not in _MIRRORS:
        _MIRRORS[url] = _Mirror(url)
    return _MIRRORS[url]


def working_folder(run_dir: str | Location) -> Path:
    return mirror.folder if (mirror := _mirror(run_dir)) else Path(str(run_dir))


def pull(run_dir: str | Location) -> Path:
    """Fetches the run's config, logs and results into its working folder."""
    if mirror := _mirror(run_dir):
        for name in (name for name in mirror.url.files() if _is_copied(name, _NOT_PULLED)):
            with writing(mirror.folder / name):
                (mirror.url / name).download(mirror.folder / name)
            mirror.stamps[name] = _stamp(mirror.folder / name)
    return working_folder(run_dir)


@contextmanager
def leased(run_dir: str | Location) -> Iterator[str | None]:
    """On rank 0, keeps other jobs out of a bucket's folder. Yields the job's id, or None for a local folder."""
    with ExitStack() as stack:
        mirror = _mirror(run_dir)
        yield (mirror.command or stack).enter_context(lease(mirror.url)) if mirror else None


def write_as(run_dir: str | Location, job: str | None) -> None:
    """Makes every later write or deletion in the folder fail once another job holds it. Every rank calls this."""
    if job and (mirror := _mirror(run_dir)):
        mirror.job, folder = job, mirror.url
        WRITE_GUARDS[folder] = lambda url: None if is_lease_file(url) else require_lease(folder, job)


def keep_on_disk(run_dir: str | Location, name: str, root: Path) -> None:
    """Mirrors the run's subfolder `name` in `root`, which outlasts the command, and downloads what is missing there."""
    if mirror := _mirror(run_dir):
        for inner in (mirror.url / name).files():
            if not (path := root / name / inner).exists():
                (mirror.url / name / inner).download(path)
                mirror.stamps[f"{name}/{inner}"] = _stamp(path)
        mirror.sources.append(root)


def push(run_dir: str | Location) -> None:
    if not (mirror := _mirror(run_dir)):
        return
    with mirror.lock:
        if mirror.job:
            require_lease(mirror.url, mirror.job)
        files = {path.relative_to(root).as_posix(): path for root in mirror.sources for path in root.rglob("*")}
        # run.json first, since a folder with results and no run.json is taken for another program's.
        # Then the ownership records, which accept both a file's old and its new content.
        for name in sorted(files, key=lambda name: (name != "run.json", not name.startswith(RECORDS))):
            if not files[name].is_symlink() and files[name].is_file() and _is_copied(name, _NOT_PUSHED):
                _push_file(mirror, name, files[name])


def _push_file(mirror: _Mirror, name: str, path: Path) -> None:
    """Uploads a copy of the file, since a logger may change or remove the original meanwhile."""
    with writing(copy := mirror.folder.with_name("upload")):
        try:
            if mirror.stamps.get(name) == (stamp := _stamp(path)):
                return
            copy.unlink(missing_ok=True)
            (_copy_database if name == _DATABASE else shutil.copyfile)(path, copy)
        except FileNotFoundError:
            return
    (mirror.url / name).upload(copy)
    mirror.stamps[name] = stamp


def _copy_database(path: Path, copy: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
    except sqlite3.DatabaseError:  # a damaged store must not stop a save
        shutil.copyfile(path, copy)


@contextmanager
def mirrored(run_dir: str, *, fetch: bool) -> Iterator[None]:
    """Wraps a command, and uploads what it wrote when it ends, also if it fails."""
    command = ExitStack()
    if mirror := _mirror(run_dir):
        mirror.command, mirror.job = command, None  # an earlier `fit` in this process may have held the folder
        WRITE_GUARDS.pop(mirror.url, None)
    try:
        if fetch:
            pull(run_dir)
        try:
            yield
        except BaseException as error:
            with suppress(CommandError):  # the first failure is the one to report
                if not isinstance(error, NetworkError):
                    push(run_dir)
            raise
        push(run_dir)
    finally:
        command.close()
        while _MIRRORS:
            _MIRRORS.popitem()[1].scratch.cleanup()
        WRITE_GUARDS.clear()
        forget_credentials()


def on_disk(folder: Location) -> Path:
    """A local path for `folder`, for libraries that cannot read URLs. A download is deleted when the command ends."""
    if isinstance(folder, Path):
        return folder
    copy = working_folder(folder).with_name("whole")
    shutil.rmtree(copy, ignore_errors=True)
    for name in folder.files():
        with writing(copy / name):
            (folder / name).download(copy / name)
    return copy


def _is_copied(name: str, left_out: tuple[str, ...]) -> bool:
    if name.startswith(f"{RECORDS}/"):
        return "/." not in name
    is_left_out = "/" in name and name.partition("/")[0].partition(".")[0] in left_out  # also `export.1`
    return not name.startswith((".", f"{_DATABASE}-")) and not is_left_out


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns
