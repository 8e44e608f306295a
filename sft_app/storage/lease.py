"""A lock for a folder in a bucket, which has no lock that the system releases when a process dies.

A job announces itself with a file in `.lease/`, and rewrites that file while it runs. It holds the folder if it then
sees no other such file: of two jobs that start together, at least one sees the other. The holder puts its id into
`.owner`, and reads that before each write. No clocks are compared, and the store needs no conditional writes.
"""

import itertools
import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sft_app.console import printable, say
from sft_app.errors import CommandError, InputError, RunError
from sft_app.storage.urls import Url

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
_LEASES, _OWNER = ".lease", ".owner"


@contextmanager
def lease(folder: Url) -> Iterator[str]:
    """Yields this job's id. It waits for a killed job's lease to expire, and refuses if the holder still runs."""
    job, ended = uuid.uuid4().hex, threading.Event()
    file = folder / _LEASES / job
    renewing = threading.Thread(target=_renew, args=(folder, job, ended), name="lease", daemon=True)
    try:
        _acquire(folder, file)
        (folder / _OWNER).write_bytes(job.encode())
        renewing.start()
        yield job
    finally:
        ended.set()
        if renewing.is_alive():
            renewing.join(RENEW_SECONDS)
        with suppress(CommandError, OSError):  # a lease that cannot be deleted expires
            file.without_retries().unlink()


def require_lease(folder: Url, job: str) -> None:
    if _read(folder / _OWNER) != job.encode():
        raise RunError(f"Another job has taken over {folder}, so this one writes no more there.")


def is_lease_file(url: Url) -> bool:
    return url.name == _OWNER or url.parent.name == _LEASES


def _acquire(folder: Url, file: Url) -> None:
    while True:
        for name in file.parent.files():
            _wait_for_end(folder, file.with_name(name))
        file.write_bytes(_announcement(0))
        if file.parent.files().keys() <= {file.name}:
            return
        file.unlink()
        time.sleep(random.SystemRandom().uniform(0, RENEW_SECONDS / 2))  # both jobs may have the same seed


def _wait_for_end(folder: Url, file: Url) -> None:
    if (first := _read(file)) is None:
        return
    holder = _holder(first)
    where = printable(f"process {holder.get('pid')} on {holder.get('host')}")
    if not _has_died_here(holder):
        say(f"{folder} is held by {where}. Waiting up to {EXPIRY_SECONDS:.0f} s to see whether that job still runs.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            if (latest := _read(file)) is None:
                return
            if latest != first:
                raise InputError(f"Another job is writing to {folder} ({where}). Wait for it, or use another run_dir.")
    file.unlink()


def _renew(folder: Url, job: str, ended: threading.Event) -> None:
    file = (folder / _LEASES / job).without_retries()
    for count in itertools.count(1):
        if ended.wait(RENEW_SECONDS):
            return
        with suppress(CommandError, OSError):  # the next save reports an outage
            if _read((folder / _OWNER).without_retries()) != job.encode():
                file.unlink()
                return
            file.write_bytes(_announcement(count))


def _read(file: Url) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None


def _announcement(count: int) -> bytes:
    return json.dumps(
        {"host": socket.gethostname(), "pid": os.getpid(), "system": _pid_namespace(), "count": count}
    ).encode()


def _holder(announcement: bytes) -> dict[str, object]:
    try:
        return dict(json.loads(announcement))
    except (ValueError, TypeError):
        return {}


def _pid_namespace() -> str | None:
    """Identifies the machine's boot and PID namespace. A host name is not enough, as containers may share one."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _has_died_here(holder: dict[str, object]) -> bool:
    if (system := _pid_namespace()) and holder.get("system") == system and isinstance(pid := holder.get("pid"), int):
        try:
            os.kill(pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
