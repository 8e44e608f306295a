"""The folder or URL that an export goes to, and whether what is there may be replaced."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from sft_app.checkpoint.run_folder import EXPORT, RUN_FILE, read_record
from sft_app.config import Config
from sft_app.errors import InputError, RunError
from sft_app.storage import write_atomically
from sft_app.storage.ownership import files_in, fingerprint, foreign_files, not_ours, predates_records
from sft_app.storage.urls import Location, Url, is_url, location

MARKER = "tokenizer_config.json"  # uploaded last to a bucket, since no server starts without it
MANIFEST = ".sft_app.json"  # the export's run, step and files. It is uploaded first, and deleted last
ELSEWHERE = "Name a new folder with export.path"


def export_location(config: Config) -> Location:
    return location(config.export.path) if config.export.path else location(config.run_dir) / EXPORT


def has_export(config: Config) -> bool:
    """Whether this run's export exists. Another run may have replaced it at a shared `export.path`."""
    folder = export_location(config)
    is_this_runs = not config.export.path or read_manifest(folder).get("run_id") == run_id(config)
    return is_this_runs and (folder / MARKER).is_file()


def write_manifest(folder: Path, config: Config, step: int) -> None:
    files = files_in(folder)
    contents = {name: fingerprint(folder / name) for name in files}
    content = {"run_id": run_id(config), "step": step, "files": files, "contents": contents}
    (folder / MANIFEST).write_text(json.dumps(content) + "\n", encoding="utf-8")


def read_manifest(folder: Location) -> dict[str, Any]:
    """The export's manifest, or an empty dict if it is missing or unreadable."""
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def run_id(config: Config) -> str | None:
    return record.run_id if (record := read_record(config.run_folder)) else None


def require_consent(subject: str, manifest: dict[str, Any], config: Config, elsewhere: str) -> None:
    if manifest and manifest.get("run_id") != run_id(config) and not config.export.overwrite:
        raise InputError(f"{subject} holds another run's export. {elsewhere}, or add export.overwrite=true.")


def check_folder(config: Config) -> bool:
    """Raises InputError unless the export can be written. Returns whether an earlier export has to be moved aside.

    That is so for an export of version 0.1, which has no checksums to show that it is unchanged.
    """
    folder = export_location(config)
    subject = f"export.path={folder}" if config.export.path else str(folder)
    needed = [location(path).resolve() for path in (config.model.name, config.model.adapter, config.run_dir) if path]
    if isinstance(folder, Path) and folder.is_symlink() and not config.export.path:
        raise InputError(f"{folder} is a link, and is neither followed nor replaced. {ELSEWHERE}.")
    if any(f"{path}/".startswith(f"{folder.resolve()}/") for path in needed):
        raise InputError(f"{subject} holds the run or its base model, which would be overwritten. {ELSEWHERE}.")
    if isinstance(folder, Path) and folder.resolve().is_mount():
        raise InputError(f"{subject} is a mount point, which cannot be replaced. Name a folder inside it.")
    manifest = read_manifest(folder)
    written = manifest.get("contents") or dict.fromkeys(manifest.get("files", ()))
    try:
        foreign = [""] if folder.is_file() else foreign_files(folder, written | {MANIFEST: None} if manifest else {})
        if config.export.path:
            _try_writing(folder)
    except OSError as error:
        raise InputError(f"{subject} cannot be written to: {error.strerror}. Name another folder.") from error
    has_no_manifest_yet = not (manifest or config.export.path) and predates_records(config.run_folder)
    if foreign and not (has_no_manifest_yet and (folder / MARKER).is_file()):
        raise not_ours(folder / foreign[0], f"Move it out, or name a new folder with export.path={folder}-2.")
    require_consent(subject, manifest, config, ELSEWHERE)
    if (dependents := runs_built_on(folder)) and not config.export.overwrite:
        raise InputError(
            f"{subject} is the base model of the run in {dependents[0]}, which could be neither resumed nor exported "
            f"without it. {ELSEWHERE}, or add export.overwrite=true."
        )
    return bool(foreign or written) and "contents" not in manifest


def note_dependence(config: Config) -> None:
    """Marks an export that this run starts from, so that nothing replaces it. Its folder may be read-only."""
    run_dir = str(location(config.run_dir).resolve())
    for folder in (Path(name).resolve() for name in (config.model.name, config.model.adapter) if name):
        with suppress(OSError, RunError):
            if (folder / MARKER).is_file() and ((folder / MANIFEST).is_file() or (folder.parent / RUN_FILE).is_file()):
                write_atomically(_dependents_file(folder), json.dumps(sorted({*runs_built_on(folder), run_dir})))


def runs_built_on(folder: Location) -> list[str]:
    """The runs that start from this export and still exist. A run in a bucket is assumed to exist."""
    if isinstance(folder, Url) or not (folder / MARKER).is_file():
        return []
    try:
        listed = json.loads(_dependents_file(folder.resolve()).read_bytes())
        return [run_dir for run_dir in listed if is_url(run_dir) or (Path(run_dir) / RUN_FILE).is_file()]
    except (OSError, ValueError, TypeError):
        return []


def _dependents_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.sft_app-dependents")


def _try_writing(folder: Location) -> None:
    if isinstance(folder, Url):
        (probe := folder / ".sft_app-probe").write_bytes(b"sft_app")
        probe.unlink()
    else:
        folder.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.parent).close()
