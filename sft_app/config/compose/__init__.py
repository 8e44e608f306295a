"""Turns overrides and YAML files into a checked `Config`. No other package sees a `DictConfig`."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from sft_app.config import Config
from sft_app.config.compose.adapter import apply_adapter_settings
from sft_app.config.compose.consent import SavedConfig, is_saved_config
from sft_app.config.compose.files import read_file
from sft_app.config.compose.groups import compose_groups, conf_dir, default_choices, layered
from sft_app.config.compose.overrides import for_hydra, is_file, typed_values
from sft_app.config.compose.text import resolved
from sft_app.config.compose.unused import Given, unused_settings
from sft_app.config.compose.values import Values, leaves, make_config
from sft_app.config.fields import literal
from sft_app.config.limits import check_values, limited_hydra
from sft_app.config.saved import CONFIG_FILE, holds_run
from sft_app.errors import InputError
from sft_app.notices import Notice
from sft_app.redaction import masked_values, remember_arguments
from sft_app.storage.urls import Location, Url, location, spelled

__all__ = ["READ_SAVED_CONFIG", "compose_command", "compose_config", "conf_dir", "load_config", "search_path"]

# These start from the config that the run in `run_dir` saved. So does `train`, when it is given no data.
READ_SAVED_CONFIG = ("trace", "export", "evaluate", "audit", "chat")
_PATH_KEYS = (
    "run_dir",
    "model.name",
    "model.chat_template",
    "checkpoint.resume_from",
    "distill.teacher",
    "retain.path",
    "evaluate.checkpoint",
    "export.checkpoint",
    "export.path",
)
_LENGTHS = ("max_steps", "max_tokens", "epochs")
_PLUG_INS = ("hydra/sweeper", "hydra/launcher")

Argument = str | os.PathLike[str]


def load_config(arguments: Argument | Sequence[Argument] = (), *, config_dir: Argument | None = None) -> Config:
    """Returns the config that `sft-app train` makes of the same arguments.

    Args:
        arguments: A YAML file, or a list of YAML files and overrides, such as `["my.yaml", "optimizer.lr=1e-5"]`.
            Files are merged over the defaults in their order, and overrides win.
        config_dir: A folder of your own groups and recipes, as `--config-dir` names.

    Raises:
        InputError: For an unknown key, a bad value, or a setting that would have no effect on the result.

    It imports no `_target_`, and leaves the state of a calling Hydra application as it is.
    """
    listed = [arguments] if isinstance(arguments, str | os.PathLike) else arguments
    config, notices = compose_command("train", [os.fspath(word) for word in listed], search_path(config_dir))
    for notice in notices:
        if notice.is_warning:
            warnings.warn(notice.text, stacklevel=2)
    return config


def compose_config(overrides: Sequence[str], *, from_saved: bool = False) -> Config:
    """Composes without warnings. With `from_saved`, the overrides apply to the config saved in `run_dir`, if any."""
    return compose_command("export" if from_saved else "prepare", overrides, search_path())[0]


def search_path(config_dir: Argument | None = None, config_path: Argument | None = None) -> list[Path]:
    """Returns the folders to search for groups, in order: `config_path`, the shipped conf/, and `config_dir`."""
    for flag, folder in (("--config-path", config_path), ("--config-dir", config_dir)):
        if folder is not None and not _expanded(flag, os.fspath(folder)).is_dir():
            raise InputError(
                f"{flag} {folder} is not a folder. Name the folder that holds experiment/, or your config."
            )
    return [Path(folder).expanduser().resolve() for folder in (config_path, conf_dir(), config_dir) if folder]


def compose_command(
    command: str, arguments: Sequence[str], folders: Sequence[Path], *, new_run_dir: bool = True
) -> tuple[Config, list[Notice]]:
    """Returns one command's config, and notices about it for the user. `folders` is a `search_path`."""
    groups = default_choices()
    words = [for_hydra(word, groups) for word in arguments if not is_file(word)]
    saved: SavedConfig | None = None
    file: Values = {}
    for path in (_expanded("The file", word) for word in arguments if is_file(word)):
        if is_saved_config(path):
            saved = SavedConfig(path.parent)
        else:
            file = layered(file, read_file(path))
            folders = [*folders, path.parent.resolve()]
    typed = typed_values(words)
    _refuse_plug_ins(typed, file)
    written = dict(leaves(file)) | dict(leaves(typed))
    if missing := [key for key, value in leaves(file) if value == "???" and key not in typed]:
        raise InputError(f"{missing[0]} is ??? in the file, so it must be given. Add {missing[0]}=VALUE.")
    file.pop("hydra", None)

    asked, notices, from_hydra = _compose(words, layered({}, file), folders)
    _expanded("run_dir", named := str(asked.get("run_dir") or ""))
    if not saved and named and _starts_from_saved(command, run_dir := location(named), asked):
        saved = SavedConfig(run_dir)
    values = asked
    if saved:
        values, notices, from_hydra = _compose(words, layered(_saved_values(saved, written), file), folders)
    check_values(values, "The config")
    remember_arguments(values)
    config = make_config(values)
    if saved:
        notices += saved.withhold(command, config, asked)
        if command == "train":
            notices.append(Notice("saved_config", f"Using the config saved in {saved.values['run_dir']}."))
    _expand_paths(config)
    if command not in ("evaluate", "audit", "chat"):  # these load the adapter without training it
        apply_adapter_settings(config, written)
    if new_run_dir and not config.run_dir:
        config.run_dir = str(_new_run_dir(config.name))

    earlier, now = dict(leaves(saved.values)) if saved else {}, dict(leaves(asdict(config)))
    if saved and now["data.val_path"] != earlier.get("data.val_path") and "data.val_revision" not in written:
        config.data.val_revision = None  # it is a commit of the saved validation data
    if {"step", "sample"} <= file.keys():  # a copy of a whole config lists every key, which shows no intent
        written = dict(leaves(typed))
    # Find the keys that this command sets, as against those that are defaults or that the run saved.
    before = dict(leaves(asdict(Config()))) | earlier
    as_saved = dict(leaves(masked_values(asdict(config)))) if saved else now
    given = {key for key in now if before.get(key) not in (now[key], as_saved[key]) or (key in written and not saved)}
    given = {key for key in given if now[key] is not None and (key != "data.val_revision" or config.data.val_revision)}
    given -= earlier.keys() - written.keys() - {key for key, value in leaves(asked) if value == now.get(key)}
    given |= from_hydra | {key.replace("/", ".") for key in written if key.startswith(("hydra.", "hydra/"))}
    keys = Given(given - {"hydra.searchpath"}, set(written), {key for key, _ in leaves(typed)}, bool(saved))
    return config, [*notices, *unused_settings(config, keys, command)]


def _saved_values(saved: SavedConfig, written: Values) -> Values:
    """Returns the saved values that the command overrides. A new run length replaces the saved one, in any unit."""
    values: Values = literal(saved.values)  # they were resolved when the run saved them
    if isinstance(values.get("trainer"), dict) and any(written.get(f"trainer.{key}") for key in _LENGTHS):
        values["trainer"] |= dict.fromkeys(_LENGTHS)
    return values


@limited_hydra()
def _compose(words: Sequence[str], file: Values, folders: Sequence[Path]) -> tuple[Values, list[Notice], set[str]]:
    notices: list[Notice] = []
    composed = compose_groups(words, file, folders)
    return resolved(composed, notices), notices, set(_hydra_keys_set_by_recipes(composed))


def _starts_from_saved(command: str, run_dir: Location, values: Values) -> bool:
    if command in READ_SAVED_CONFIG:
        if isinstance(run_dir, Url):
            return (run_dir / CONFIG_FILE).is_file()
        return os.path.isfile(run_dir / CONFIG_FILE)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
    data = values.get("data")
    if command != "train" or not isinstance(data, dict):
        return False
    has_data = data.get("path") is not None or data.get("kind") == "python" or data.get("sources")
    return not has_data and holds_run(run_dir)


def _refuse_plug_ins(typed: Values, file: Values) -> None:
    entries = [entry for entry in file.get("defaults", []) if isinstance(entry, dict)]
    for key, choice in (item for entry in (*entries, typed) for item in entry.items()):
        if (group := str(key).removeprefix("override ").lstrip("/")) in _PLUG_INS and choice != "basic":
            raise InputError(
                f"{group}={choice} is not supported: -m runs its jobs here, one after another. "
                "Leave it out, and have your search or scheduler start one `sft-app` command for each job."
            )


def _hydra_keys_set_by_recipes(composed: DictConfig) -> Iterator[str]:
    hydra: Any = OmegaConf.to_container(composed.hydra)
    _refuse_plug_ins({group: hydra["runtime"]["choices"].get(group, "basic") for group in _PLUG_INS}, {})
    if not hydra["run"]["dir"].startswith("outputs/${now:"):
        yield "hydra.run.dir"
    if not hydra["sweep"]["dir"].startswith("multirun/${now:"):
        yield "hydra.sweep.dir"
    if hydra["sweeper"].get("params"):
        yield "hydra.sweeper.params"


def _expanded(key: str, path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError(
            f"{key}: there is no home folder for {path.partition('/')[0]}. Write the whole path, or ./{path}."
        ) from None


def _expand_paths(config: Config) -> None:
    for key, value in leaves(asdict(config)):
        is_data = key.startswith("data.") and key.endswith((".path", ".val_path", ".cache_dir"))
        if isinstance(value, str) and (key in _PATH_KEYS or (is_data and not key.startswith("data.transform."))):
            _expanded(key, value)
    if config.model.name.startswith("~"):
        config.model.name = str(Path(config.model.name).expanduser())
    if config.run_dir:
        config.run_dir = spelled(location(config.run_dir))


def _new_run_dir(name: str) -> Path:
    base = Path("runs") / name / datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    path, count = base, 1
    while path.exists():
        count += 1
        path = base.with_name(f"{base.name}_{count}")
    return path
