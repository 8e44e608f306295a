"""The files of a run's folder, its lock, and `run.json`, which says which run the folder holds."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from filelock import FileLock, Timeout
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from sft_app.config import Config
from sft_app.errors import InputError
from sft_app.storage import append_line, keep_lines_through, read_lines, sync, write_atomically, writing
from sft_app.storage.ownership import RUN_FILE as RUN_FILE
from sft_app.storage.ownership import not_ours, require_replaceable
from sft_app.storage.urls import Location

CHECKPOINTS = "checkpoints"
EXPORT = "export"
METRICS_FILE = "metrics.jsonl"
SAMPLES_FILE = "samples.jsonl"
SPIKES_FILE = "spikes.jsonl"
CHANGES_FILE = "changes.jsonl"
REPORT_FILE = "report.html"
REJECTED_FILE = "rejected.jsonl"
REPLAY_FILE = "replay.jsonl"
# Each line of these has a "step", and a resume removes the lines after the checkpoint's step.
STEP_LOGS = (METRICS_FILE, SAMPLES_FILE, SPIKES_FILE, CHANGES_FILE)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class RunRecord:
    run_id: Annotated[str, Field(pattern=r"^[\w-]+$")]  # it is used in folder names
    identity: dict[str, str]
    branched_from: str | None = None
    finished_step: int | None = None  # set once that step is exported
    validation: str | None = None  # the fingerprint of the validation samples, in newer runs
    automatic_length: bool = False  # `auto` chose the run's length
    diverged: str | None = None  # the evidence, if the run had diverged by its last step


def read_record(run_dir: Location) -> RunRecord | None:
    path = run_dir / RUN_FILE
    if not path.is_file():
        return None
    try:
        return TypeAdapter(RunRecord).validate_python(json.loads(path.read_bytes()))
    except ValueError as error:
        problems = error.errors() if isinstance(error, ValidationError) else []
        if all(problem["type"] != "missing" for problem in problems):  # else it is another program's run.json
            refuse_newer(path, [str(p["loc"][0]) for p in problems if p["type"] == "unexpected_keyword_argument"])
        raise InputError(f"{path} is corrupt, or is not this program's. Restore it, or use another run_dir.") from error


def refuse_newer(where: object, unknown: Iterable[str]) -> None:
    for name in sorted(unknown):
        raise InputError(
            f"{where} was written by a newer version of sft-app: it has '{name}', which this one does not know. "
            "Upgrade sft-app. Nothing was changed."
        )


def require_record(run_dir: Location) -> RunRecord:
    record = read_record(run_dir)
    if record is None:
        raise InputError(f"{run_dir} holds no run. Set run_dir to the folder that `train` wrote, which has {RUN_FILE}.")
    return record


def write_record(run_dir: Path, record: RunRecord) -> None:
    write_atomically(run_dir / RUN_FILE, json.dumps(asdict(record), indent=2) + "\n")


def require_writable(run_dir: Path, *names: str) -> None:
    """Checks, before any work is done, that a command can write the files `names` into `run_dir`."""
    try:
        require_replaceable(run_dir, names)
        run_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=run_dir).close()
    except OSError as error:
        raise _not_writable(run_dir, error) from error


def _not_writable(run_dir: Path, error: OSError) -> InputError:
    return InputError(f"run_dir={run_dir} cannot be written to: {error.strerror}. Use another run_dir.")


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Holds the folder's lock. The system releases it when the process dies, so a killed job leaves none behind."""
    lock = FileLock(path := run_dir / ".lock")
    try:
        if path.is_symlink() or (path.exists() and (not path.is_file() or path.stat().st_size)):
            raise not_ours(path)
        run_dir.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another job is writing to {run_dir}. Wait for it, or use another run_dir.") from None
    except OSError as error:
        raise _not_writable(run_dir, error) from error
    try:
        yield
    finally:
        lock.release()


def growing_names(config: Config) -> list[str]:
    """The logs and folders that a run appends to. Each shipped logger has a folder with its name."""
    return [*STEP_LOGS, CHECKPOINTS, *config.logger.names, *["*-profiler*"] * bool(config.trainer.profiler)]


def rewind(run_dir: Path, step: int) -> None:
    """Removes what was logged after `step`. With 0, it also removes the validation before training."""
    for name in STEP_LOGS:
        with writing(run_dir / name):
            keep_lines_through(run_dir / name, step or -1)


def copy_history(source_run: Path, run_dir: Path, step: int) -> None:
    for name in STEP_LOGS:
        for line in read_lines(source_run / name):
            if line["step"] > step:
                break
            append_line(run_dir / name, line)


def sync_logs(run_dir: Path) -> None:
    """Flushes the logs to disk before a save, so that no crash leaves a checkpoint whose steps the logs lack."""
    for path in (run_dir / name for name in STEP_LOGS):
        if path.exists():
            with writing(path):
                sync(path)
