"""Where an export goes: its folder or URL, and the Hub. Both are tried before training starts."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sft_app.checkpoint.run_folder import EXPORT, read_record
from sft_app.config import Config
from sft_app.config.training import ExportConfig
from sft_app.errors import CommandError, InputError, RunError
from sft_app.hub.calls import one_line, with_retries
from sft_app.storage.urls import Location, Url, location

MARKER = "tokenizer_config.json"  # in a bucket it comes last, and no server starts without it
MANIFEST = ".sft_app.json"  # the export's run, step and files. In a bucket it comes first, and goes last


def export_location(config: Config) -> Location:
    return location(config.export.path) if config.export.path else location(config.run_dir) / EXPORT


def has_export(config: Config) -> bool:
    """Another run may have written to the same `export.path` since."""
    folder = export_location(config)
    is_own = not config.export.path or read_manifest(folder).get("run_id") == _run_id(config)
    return is_own and (folder / MARKER).is_file()


def write_manifest(folder: Path, config: Config, step: int) -> None:
    content = {"run_id": _run_id(config), "step": step, "files": sorted(_files(folder))}
    (folder / MANIFEST).write_text(json.dumps(content) + "\n", encoding="utf-8")


def read_manifest(folder: Location) -> dict[str, Any]:
    """Empty if there is none."""
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _run_id(config: Config) -> str | None:
    return record.run_id if (record := read_record(config.run_folder)) else None


def _files(folder: Location) -> list[str]:
    if isinstance(folder, Url):
        return list(folder.files())
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()]


def check_destinations(config: Config) -> None:
    if config.export.path:
        _require_replaceable(location(config.export.path), config)
    if config.export.hub_id:
        _on_the_hub(config.export, _open_repository, InputError)


def upload(folder: Path, options: ExportConfig) -> str:
    """Returns the repository's address."""
    stale = ["*.safetensors", "*.index.json", "adapter_config.json", "config.json"]

    def send(api: Any, options: ExportConfig) -> str:
        url = _open_repository(api, options)
        api.upload_folder(
            repo_id=url.repo_id, folder_path=folder, delete_patterns=stale, commit_message="Add the export"
        )
        return str(url)

    return str(_on_the_hub(options, send, RunError))


def _require_replaceable(folder: Location, config: Config) -> None:
    subject = f"export.path={folder}"
    needed = [location(own).resolve() for own in (config.model.name, config.model.adapter, config.run_dir) if own]
    if any(f"{own}/".startswith(f"{folder.resolve()}/") for own in needed):
        raise InputError(f"{subject} holds the run or its base model, which would be overwritten. Name a new folder.")
    if isinstance(folder, Path) and folder.resolve().is_mount():
        raise InputError(f"{subject} is a mount point, which cannot be replaced. Name a folder inside it.")
    try:
        known = {MANIFEST, *read_manifest(folder).get("files", ())}
        foreign = [folder.name] if folder.is_file() else sorted(set(_files(folder)) - known)
        if isinstance(folder, Url):
            (probe := folder / ".probe").write_bytes(b"sft_app")
            probe.unlink()
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder.parent).close()
    except OSError as error:
        raise InputError(f"{subject} cannot be written to: {error.strerror}. Name another folder.") from error
    if foreign:
        raise InputError(f"{subject} has {foreign[0]}, which is no part of an export. Name a new or empty folder.")


def _open_repository(api: Any, options: ExportConfig) -> Any:
    if api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PermissionError("the token may only read")
    url = api.create_repo(options.hub_id, private=options.hub_private, exist_ok=True)
    info = api.model_info(url.repo_id)
    if options.hub_private and not info.private:
        raise InputError(f"{url.repo_id} exists, and is public. Name another, or set export.hub_private=false.")
    names = {file.rfilename for file in info.siblings or ()} - {".gitattributes", "README.md"}
    if names and MANIFEST not in names:
        raise InputError(f"{url.repo_id} has {min(names)}, and is no export of sft-app. Name a new repository.")
    return url


def _on_the_hub(options: ExportConfig, call: Callable[[Any, ExportConfig], Any], failure: type[CommandError]) -> Any:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return with_retries(lambda: call(HfApi(), options), str(options.hub_id))
    except CommandError:
        raise
    except Exception as error:  # the Hub client's errors share no narrower base
        raise failure(
            f"export.hub_id={options.hub_id} cannot be written to: {one_line(error)}\n"
            "Check the name, and give a token with write access: `hf auth login`, or HF_TOKEN."
        ) from error
