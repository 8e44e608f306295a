"""Where an export goes: its folder or URL, and the Hub. Both are tried before training starts."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sft_app.checkpoint.run_folder import EXPORT
from sft_app.config import Config
from sft_app.config.training import ExportConfig
from sft_app.errors import CommandError, InputError, RunError
from sft_app.hub.calls import one_line, with_retries
from sft_app.storage.urls import Location, Url, location

MARKER = "tokenizer_config.json"  # in a bucket it comes last, and no server starts without it
SIGNATURE = "fine-tuned with sft-app"  # in the model card
_OWN_FILE = re.compile(r"README\.md|.*\.(json|jinja|safetensors|model|py)|(merges|vocab)\.txt")


def export_location(config: Config) -> Location:
    return location(config.export.path) if config.export.path else location(config.run_dir) / EXPORT


def is_export(folder: Location) -> bool:
    return (folder / MARKER).is_file()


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
    try:
        if isinstance(folder, Url):
            names = list(folder.files())
            (probe := folder / ".probe").write_bytes(b"sft_app")
            probe.unlink()
        else:
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]
            folder.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder.parent).close()
        is_ours = "README.md" in names and SIGNATURE.encode() in (folder / "README.md").read_bytes()
    except OSError as error:
        raise InputError(f"{subject} cannot be written to: {error.strerror}. Name another folder.") from error
    foreign = [name for name in names if not (is_ours and _OWN_FILE.fullmatch(name))] or [
        folder.name
    ] * folder.is_file()
    if foreign:
        raise InputError(f"{subject} has {foreign[0]}, which is no part of an export. Name a new or empty folder.")


def _open_repository(api: Any, options: ExportConfig) -> Any:
    if api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PermissionError("the token may only read")
    url = api.create_repo(options.hub_id, private=options.hub_private, exist_ok=True)
    if options.hub_private and not api.model_info(url.repo_id).private:
        raise InputError(f"{url.repo_id} exists, and is public. Name another, or set export.hub_private=false.")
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
