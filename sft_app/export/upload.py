"""Uploads an export to `export.hub_id`. It replaces only files that an earlier upload wrote, and nobody changed."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sft_app.config import Config
from sft_app.errors import CommandError, InputError, RunError
from sft_app.export.destinations import MANIFEST, read_manifest, require_consent
from sft_app.hub.calls import one_line, with_retries
from sft_app.storage.ownership import SMALL_BYTES, files_in, is_unchanged, not_ours

_CARD = "README.md"
_ELSEWHERE = "Name a new repository with export.hub_id"


def check_repository(config: Config) -> None:
    if config.export.hub_id:
        _on_the_hub(config, _open_repository, InputError)


def upload(folder: Path, config: Config) -> str:
    """Uploads `folder`, and returns a message for the user."""

    def send(api: Any, config: Config) -> str:
        url, ours, foreign = _open_repository(api, config)
        if taken := sorted(foreign.intersection(files_in(folder)) - {_CARD}):
            raise not_ours(f"{taken[0]} in {url.repo_id}", f"{_ELSEWHERE}.")
        keeps_card = _CARD in foreign
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            ignore_patterns=[_CARD] * keeps_card,
            delete_patterns=sorted(ours) or None,
            commit_message="Add the export",
        )
        return f"Uploaded to {url}" + f" Its {_CARD} is yours, and stays as it is." * keeps_card

    return str(_on_the_hub(config, send, RunError))


def _open_repository(api: Any, config: Config) -> tuple[Any, set[str], set[str]]:
    """Returns the repository's URL, the unchanged files of an earlier upload, and all other files in it."""
    options = config.export
    if api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PermissionError("the token may only read")
    url = api.create_repo(options.hub_id, private=options.hub_private, exist_ok=True)
    # A fine-grained token has no role, and `exist_ok` hides that it may not write to an existing repository.
    api.auth_check(url.repo_id, write=True)
    info = api.model_info(url.repo_id)
    if options.hub_private and not info.private:
        raise InputError(f"{url.repo_id} exists, and is public. Name another, or set export.hub_private=false.")
    names = {file.rfilename for file in info.siblings or ()} - {".gitattributes"}
    if MANIFEST not in names:
        if others := names - {_CARD}:
            raise InputError(f"{url.repo_id} has {min(others)}, and is no export of sft-app. {_ELSEWHERE}.")
        return url, set(), names

    with tempfile.TemporaryDirectory() as scratch:
        fetch = partial(api.hf_hub_download, url.repo_id, revision=info.sha, local_dir=scratch)
        manifest = read_manifest(Path(fetch(MANIFEST)).parent)
        require_consent(url.repo_id, manifest, config, _ELSEWHERE)
        ours = names.intersection(manifest.get("files", ()))
        for name, written in manifest.get("contents", {_CARD: [0, 0]}).items():  # version 0.1 kept no checksums
            if name in ours and written[0] <= SMALL_BYTES and not is_unchanged(Path(fetch(name)), written):
                if name != _CARD:
                    raise not_ours(f"{name} in {url.repo_id}", f"{_ELSEWHERE}.")
                ours.remove(name)
    return url, ours, names - ours - {MANIFEST}


def _on_the_hub(config: Config, call: Callable[[Any, Config], Any], failure: type[CommandError]) -> Any:
    from huggingface_hub import HfApi
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return with_retries(lambda: call(HfApi(), config), str(config.export.hub_id))
    except CommandError:
        raise
    except Exception as error:  # the Hub client's errors share no narrower base
        raise failure(
            f"export.hub_id={config.export.hub_id} cannot be written to: {one_line(error)}\n"
            "Check the name, and give a token with write access: `hf auth login`, or HF_TOKEN."
        ) from error
