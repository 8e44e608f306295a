"""Which files may be replaced or deleted: only those that this program wrote, and that have not changed since.

A folder's `.sft_app/` has a record for each such file. Checkpoints and exports list their files themselves. Names with
`sft_app` in them are reserved for this program.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sft_app.errors import InputError
from sft_app.redaction import masked_values
from sft_app.storage import write_atomically, write_beside, writing
from sft_app.storage.urls import Location, Url

RECORDS = ".sft_app"
RUN_FILE = "run.json"
# A remote file above this size is compared by its size alone, to spare the download.
SMALL_BYTES = 2**25
_GROWING = "growing"
_RUN_DIR_FIX = "Move it, or use another run_dir."

Fingerprint = list[int]  # the size, the CRC-32, and for a large file the time of its last change


def checksum(path: Location) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def fingerprint(path: Path) -> Fingerprint:
    stat = path.stat()
    return [stat.st_size, checksum(path), *[stat.st_mtime_ns] * (stat.st_size > SMALL_BYTES)]


def is_unchanged(path: Location, written: Fingerprint) -> bool:
    if isinstance(path, Url):
        return path.info().get("size") == written[0] and (written[0] > SMALL_BYTES or checksum(path) == written[1])
    if path.is_symlink() or not path.is_file() or (stat := path.stat()).st_size != written[0]:
        return False
    return written[2:] == [stat.st_mtime_ns] or checksum(path) == written[1]


def files_in(folder: Location) -> list[str]:
    if isinstance(folder, Url):
        return sorted(folder.files())
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def foreign_files(folder: Location, written: Mapping[str, Fingerprint | None]) -> list[str]:
    """The files of `folder` that `written` does not list, or that have changed. None stands for any content."""

    def is_ours(name: str) -> bool:
        return name in written and ((known := written[name]) is None or is_unchanged(folder / name, known))

    return [name for name in files_in(folder) if not is_ours(name)]


def not_ours(path: object, fix: str = _RUN_DIR_FIX) -> InputError:
    return InputError(f"{path} was not written by sft-app, or has been changed since, and is not replaced. {fix}")


def require_replaceable(folder: Path, names: Iterable[str], fix: str = _RUN_DIR_FIX) -> None:
    """Checks, before any work is done, that each of these files is absent or may be overwritten."""
    for path in (folder / name for name in names):
        if not (_is_safe_to_replace(path) or _may_be_from_before_records(path)):
            raise not_ours(path, fix)


def write_owned(
    path: Path, content: str | Iterable[str], *, keep_earlier: bool = False, fix: str = _RUN_DIR_FIX
) -> None:
    """Writes a file atomically, and records it. `keep_earlier` moves a different old version to a numbered name."""
    require_replaceable(path.parent, [path.name], fix)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = write_beside(path, content)
        new = fingerprint(temporary)
        old = [fingerprint(path)] if path.is_file() else []
        if old and old != [new] and old[0][0] and (keep_earlier or not _is_safe_to_replace(path)):
            path.rename(free_name(path))  # type: ignore[arg-type]
            old = []
        _write_record(path, [new, *old])  # both versions, since a crash may come before the next line
        temporary.replace(path)


def write_json(path: Path, content: Any, *, keep_earlier: bool = False) -> None:
    write_owned(path, json.dumps(masked_values(content), indent=2) + "\n", keep_earlier=keep_earlier)


def require_growable(folder: Path, patterns: Iterable[str]) -> None:
    """Checks, before any work is done, that these logs and folders are absent or belong to the run in `folder`."""
    for pattern in patterns:
        is_claimed = _read_record(folder / pattern) == _GROWING or predates_records(folder)
        for path in [*folder.glob(pattern), *[folder / pattern] * (folder / pattern).is_symlink()]:
            is_empty = not (any(path.iterdir()) if path.is_dir() else path.is_symlink() or path.stat().st_size)
            if path.is_symlink() or not (is_empty or (is_claimed and _is_our_log(path))):
                raise not_ours(path)


def claim_growing(folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        _write_record(folder / pattern, _GROWING)


def predates_records(folder: Path) -> bool:
    """Whether `folder` holds a run without ownership records: one of version 0.1, or a copy that left them out."""
    try:
        is_run = {"run_id", "identity"} <= json.loads((folder / RUN_FILE).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False
    return is_run and _read_record(folder / RUN_FILE) is None


def free_name(path: Location) -> Location:
    """`report.html` gives `report.1.html`, or the next number that is free."""
    stem, dot, suffix = path.name.partition(".")
    names = (path.with_name(f"{stem}.{number}{dot}{suffix}") for number in count(1))
    return next(name for name in names if not (name.exists() or (isinstance(name, Path) and name.is_symlink())))


def _is_safe_to_replace(path: Path) -> bool:
    """Whether the file is absent, empty, or unchanged since this program wrote it."""
    if path.is_symlink() or not path.exists():
        return not path.is_symlink()
    written = _read_record(path)
    return any(is_unchanged(path, version) for version in [[0, 0], *(written if isinstance(written, list) else [])])


def _may_be_from_before_records(path: Path) -> bool:
    """Whether the file is in a run without records. It is then moved to a numbered name, and not refused."""
    return not path.is_symlink() and path.is_file() and _read_record(path) is None and predates_records(path.parent)


def _is_our_log(path: Path) -> bool:
    """Recognizes a log by its first line, as its checksum keeps changing. A folder must have no link leading out."""
    if path.is_dir():
        links = (entry for entry in path.iterdir() if entry.is_symlink() and not entry.name.startswith("step-"))
        stays_inside = all(link.resolve().is_relative_to(path.resolve()) for link in links)
        return stays_inside and all(map(_is_our_log, path.glob("metrics.csv")))
    with path.open("rb") as file:
        opening = file.readline(2**16)
    if path.suffix == ".jsonl":
        return b'{"step": '.startswith(opening[:9].rstrip(b"\0"))
    return path.suffix != ".csv" or b"step" in opening.strip().split(b",") or not opening.strip()


def _record_path(path: Path) -> Path:
    if (records := path.parent / RECORDS).is_symlink() or records.is_file():
        raise not_ours(records)
    return records / f"{quote(path.name, safe='=,')}.sft_app"


def _read_record(path: Path) -> Any:
    try:
        return json.loads(_record_path(path).read_bytes())
    except (OSError, ValueError):
        return None


def _write_record(path: Path, content: object) -> None:
    with writing(record := _record_path(path)):
        record.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(record, json.dumps(content))
