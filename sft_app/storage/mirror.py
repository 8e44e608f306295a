"""A `run_dir` in a bucket. Objects cannot be appended to, so a process works in a folder, and copies what changed."""

import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sft_app.errors import CommandError, NetworkError, RunError
from sft_app.storage import writing
from sft_app.storage.urls import Location, Url, forget_credentials, location

# These two go to the bucket by themselves, with a marker. W&B's files are only ever added to.
_NOT_PUSHED, _NOT_PULLED = ("checkpoints", "export"), ("checkpoints", "export", "wandb")
_OWNER = ".owner"


class _Mirror:
    def __init__(self, url: Url) -> None:
        self.url, self.scratch = url, tempfile.TemporaryDirectory(prefix="sft_app-", ignore_cleanup_errors=True)
        self.folder = Path(self.scratch.name) / "run"
        self.folder.mkdir()
        self.owner: bytes | None = None
        self.stamps: dict[str, tuple[int, int]] = {}  # of the files as the bucket has them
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


def take_over(run_dir: str | Location) -> None:
    """A bucket has no lock that goes with its process. So the job that came last wins, and an earlier one stops."""
    if mirror := _mirror(run_dir):
        mirror.owner = uuid.uuid4().hex.encode()
        (mirror.url / _OWNER).write_bytes(mirror.owner)


def push(run_dir: str | Location) -> None:
    if not (mirror := _mirror(run_dir)):
        return
    with mirror.lock:
        marker = mirror.url / _OWNER
        if mirror.owner and not (marker.is_file() and marker.read_bytes() == mirror.owner):
            raise RunError(f"Another job has taken over {mirror.url}, so this one writes no more there.")
        # run.json first, since a folder with results and no run.json is taken for another program's.
        for path in sorted(mirror.folder.rglob("*"), key=lambda path: path.name != "run.json"):
            name = path.relative_to(mirror.folder).as_posix()
            if path.is_symlink() or not (path.is_file() and _is_copied(name, _NOT_PUSHED)):
                continue
            if mirror.stamps.get(name) != (stamp := _stamp(path)):
                with writing(copy := mirror.folder.with_name("upload")):  # a log grows while it is sent
                    shutil.copyfile(path, copy)
                (mirror.url / name).upload(copy)
                mirror.stamps[name] = stamp


@contextmanager
def mirrored(run_dir: str, *, fetch: bool) -> Iterator[None]:
    """Around a command: what it wrote reaches the bucket, also if it fails."""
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
        while _MIRRORS:
            _MIRRORS.popitem()[1].scratch.cleanup()
        forget_credentials()


def on_disk(folder: Location) -> Path:
    """For a library that reads only from a disk. A copy lasts as long as the command."""
    if isinstance(folder, Path):
        return folder
    copy = working_folder(folder).with_name("whole")
    shutil.rmtree(copy, ignore_errors=True)
    for name in folder.files():
        with writing(copy / name):
            (folder / name).download(copy / name)
    return copy


def _is_copied(name: str, left_out: tuple[str, ...]) -> bool:
    return not name.startswith(".") and name.partition("/")[0] not in left_out


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns
