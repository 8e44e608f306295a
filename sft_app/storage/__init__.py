"""Writes that survive a crash, and the files that hold one JSON line per step."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sft_app.errors import RunError
from sft_app.storage.urls import Location, Url


@contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        local = path if isinstance(path, Path) else Path(tempfile.gettempdir()) / path.name
        free = shutil.disk_usage(next(parent for parent in local.absolute().parents if parent.is_dir())).free
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. Its disk has {free / 2**30:.1f} GiB free. "
            "Earlier checkpoints are intact: free some space or fix the folder, then run the same command."
        ) from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_beside(path: Path, content: str | Iterable[str]) -> Path:
    """Writes and syncs a temporary file next to `path`, for the caller to rename."""
    temporary = path.with_name(f".{path.name}.sft_app-partial")
    temporary.unlink(missing_ok=True)  # a link must not be followed
    with temporary.open("x", encoding="utf-8") as file:
        file.writelines([content] if isinstance(content, str) else content)
    sync(temporary)
    return temporary


def write_atomically(path: Path, text: str) -> None:
    """Replaces whatever is at `path`. Files that a user may have edited go through `ownership.write_owned`."""
    with writing(path):
        write_beside(path, text).replace(path)


def publish(temporary: Path, folder: Location, marker: str) -> None:
    """Moves a finished folder into place. No crash leaves a half-written or half-deleted folder that looks complete.

    A bucket cannot rename. There a folder is complete once it has the file `marker`: written last, and deleted first.
    """
    if isinstance(folder, Url):
        (folder / marker).unlink()
        names = [path.relative_to(temporary).as_posix() for path in temporary.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: (name == marker, name)):
            (folder / name).upload(temporary / name)
        shutil.rmtree(temporary)
        return
    for path in (*temporary.rglob("*"), temporary):
        sync(path)
    discard(folder, marker)
    temporary.rename(folder)
    sync(folder.parent)


def discard(folder: Location, marker: str) -> None:
    if isinstance(folder, Url):
        (folder / marker).unlink()
        folder.remove_folder()
    elif folder.exists():
        doomed = folder.with_name(f".{folder.name}.sft_app-old.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def finite(value: float) -> float | None:
    """Replaces NaN and infinity with None, since JSON has neither."""
    return value if math.isfinite(value) else None


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, allow_nan=False) + "\n")


def read_lines(path: Location) -> Iterator[dict[str, Any]]:
    return (record for record, _ in _complete_lines(path))


def keep_lines_through(path: Path, step: int) -> None:
    """Removes what was logged after `step`, and a last line that a crash left incomplete."""
    if not path.exists():
        return
    size = 0
    for record, end in _complete_lines(path):
        if record["step"] > step:
            break
        size = end
    os.truncate(path, size)


def _complete_lines(path: Location) -> Iterator[tuple[dict[str, Any], int]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        end = 0
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                yield record, end
