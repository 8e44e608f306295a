"""A model's files, fetched into the Hugging Face cache. transformers then reads the cache and never the Hub.

Left to itself it calls the Hub at every load, and takes a file that it could not fetch for one that does not exist.
"""

import fnmatch
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sft_app.config.model import ModelConfig
from sft_app.errors import CommandError, InputError
from sft_app.hub.calls import is_offline, one_line, with_retries

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer.model.*"]
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference


def is_on_hub(model: ModelConfig) -> bool:
    return not Path(model.name).expanduser().is_dir()


def fetch_model(model: ModelConfig, *, weights: bool = False) -> str | None:
    """The commit that `model.revision` stands for; a folder has none. A cached commit costs no call to the Hub."""
    if not is_on_hub(model):
        return None
    if model.name.startswith((".", "/", "~")) or model.name.count("/") > 1 or Path(model.name).exists():
        raise InputError(f"model.name={model.name} is not a folder. Name a model's folder, or a Hub id (owner/name).")
    folder = _config_folder(model, model.revision)
    if not is_offline():  # a cache that another program filled has only the files that transformers reads
        # Code runs only with consent. An export copies it either way, since its config.json names it.
        code = ["*.py"] if model.trust_remote_code or "auto_map" in _read_json(folder / "config.json") else []
        _fetch_files(model, folder.name, _SMALL_FILES + code, ignore=["*/*"])
        if templates := fnmatch.filter(_listed_files(model, folder.name), _MORE_TEMPLATES):
            _fetch_files(model, folder.name, templates)
    if weights:
        _fetch_weights(model, folder)
    return folder.name


def model_folder(model: ModelConfig, *, weights: bool = False) -> Path:
    """Fetches the model, and returns the folder that holds its files."""
    if (commit := fetch_model(model, weights=weights)) is None:
        return Path(model.name).expanduser()
    return _config_folder(model, commit)


def cached_arguments(model: ModelConfig, *, weights: bool = False) -> dict[str, Any]:
    """Fetch the model, and return the keywords with which transformers finds it."""
    if (commit := fetch_model(model, weights=weights)) is None:
        return {}
    return {
        "revision": commit,
        "local_files_only": not (model.trust_remote_code and _uses_external_code(model, commit)),
    }


def _uses_external_code(model: ModelConfig, commit: str) -> bool:
    """`auto_map` may name `other/repository--module.Class`, which transformers has to fetch by itself."""
    folder = _config_folder(model, commit)
    configs = (_read_json(folder / name) for name in ("config.json", "tokenizer_config.json"))
    return any("--" in str(config.get("auto_map")) for config in configs)


def _fetch_weights(model: ModelConfig, folder: Path) -> None:
    """Fetches the weights in one format only, though a repository may hold several."""
    named = _read_json(folder / "config.json").get("transformers_weights")
    for single in [named.removesuffix(".index.json")] if named else WEIGHT_FILES:
        names = sorted(set(_read_json(folder / f"{single}.index.json").get("weight_map", {}).values())) or [single]
        if not is_offline():
            _fetch_files(model, folder.name, names)
        if all((folder / name).is_file() for name in names):
            return
    if is_offline():
        raise _not_cached(f"The weights of {model.name} are")
    raise InputError(f"{model.name} has no {' or '.join(WEIGHT_FILES)}. Set model.name to a model with its weights.")


def _config_folder(model: ModelConfig, revision: str | None) -> Path:
    """Fetches config.json, whose folder is named after the commit. A mirror's API may name a commit that it lacks."""
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, model.name, "config.json", revision=revision, local_files_only=is_offline())
    return Path(_download(model, download)).parent


def _fetch_files(model: ModelConfig, commit: str, files: list[str], ignore: list[str] | None = None) -> None:
    from huggingface_hub import snapshot_download

    def download() -> str:
        folder = snapshot_download(model.name, revision=commit, allow_patterns=files, ignore_patterns=ignore)
        # If the listing fails, the client returns what is cached. That will do only if transformers filled it.
        if [path.name for path in Path(folder).iterdir()] == ["config.json"] and not _listed_files(model, commit):
            raise ConnectionError("its files could not be listed")
        return folder

    _download(model, download)


def _listed_files(model: ModelConfig, commit: str) -> list[str]:
    """The repository's files, from the listing that a download leaves in the cache."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(model.name, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return []


def _download(model: ModelConfig, download: Callable[[], Any]) -> str:
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return str(with_retries(download, model.name))
    except CommandError:
        raise
    except RemoteEntryNotFoundError as error:
        raise InputError(
            f"{model.name} lacks a file: {one_line(error)}\nSet model.name to a whole model in the format of "
            "transformers, and not to GGUF files. For an adapter, download it and name its folder."
        ) from error
    except (OSError, ValueError) as error:
        if is_offline():
            raise _not_cached(f"model.name={model.name} is not a folder, and is") from error
        raise InputError(
            f"model.name={model.name} is not a folder, and could not be fetched from the Hub: {one_line(error)}\n"
            "Check the name and model.revision. A private or gated model needs `hf auth login`, or HF_TOKEN."
        ) from error


def _not_cached(subject: str) -> InputError:
    return InputError(
        f"{subject} not in the Hugging Face cache, and HF_HUB_OFFLINE is set. "
        "Run `sft-app prepare prepare.weights=true` without it first, with the same overrides and HF_HOME."
    )


def _read_json(path: Path) -> dict[str, Any]:
    """Returns {} for a missing or malformed file, which transformers reports when it loads the model."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
