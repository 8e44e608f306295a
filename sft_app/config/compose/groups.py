"""Composes with Hydra, in this order: the groups, a file's values, and the command line's recipes and overrides."""

import copy
import json
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from sft_app.config import Config
from sft_app.config.compose.overrides import key_of, parse, quoted, typed_values
from sft_app.config.compose.values import Values, merged, type_of, unknown_key
from sft_app.config.limits import MAX_FILE_BYTES
from sft_app.errors import InputError
from sft_app.internals.hydra import apply_overrides, isolated_hydra

_HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError)
# For each group, the key that records its choice.
CHOICE_KEYS = {
    "packing": "strategy",
    "trainer": "strategy",
    "scheduler": "name",
    "logger": "name",
    "lora": "enabled",
    "retain": "method",
}


@cache
def conf_dir() -> Path:
    """The shipped conf/ folder: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


@cache
def default_choices() -> Values:
    """The default choice of each shipped group. Callers share the result, and must not change it."""
    entries = yaml.safe_load((conf_dir() / "config.yaml").read_text(encoding="utf-8"))["defaults"]
    return {group: choice for entry in entries if isinstance(entry, dict) for group, choice in entry.items()}


def layered(base: Values, file: Values) -> Values:
    """Merges `file` over `base`, including its choices of groups."""
    base, entries = copy.deepcopy(base), file.get("defaults", ["_self_"])
    _drop_replaced(base, _split_defaults(entries, default_choices())[0])
    earlier = [entry for entry in base.get("defaults", []) if entry != "_self_"]
    return merged(base, file) | {"defaults": earlier + entries}


def compose_groups(words: Sequence[str], file: Values, folders: Sequence[Path]) -> DictConfig:
    """Composes `file` and the overrides `words`, which come from `for_hydra`. It searches `folders` for groups."""
    typed = typed_values(words)
    for entry in (typed, *(entry for entry in file.get("defaults", []) if isinstance(entry, dict))):
        _require_package_lines(entry, folders)
    primary, words = _primary(copy.deepcopy(file), list(words), typed)
    search = [*(f"file://{folder}" for folder in folders[1:]), *(typed.get("hydra.searchpath") or [])]
    words = [word for word in words if not key_of(word).startswith(("hydra.", "hydra/"))]
    if folders[0] == conf_dir() and "hydra.searchpath" not in typed:
        with suppress(*_HYDRA_ERRORS):  # the full composition then words the error
            if (composed := _from_cached_groups(primary, words)) is not None:
                return composed
    try:
        return _run_hydra(primary, words, folders[0], search)
    except _HYDRA_ERRORS as error:
        raise InputError(_explain(error, words)) from error


def _run_hydra(primary: Values, words: Sequence[str], folder: Path, search: Sequence[str] = ()) -> DictConfig:
    ConfigStore.instance().store(name="sft_app_schema", node=asdict(Config()))
    ConfigStore.instance().store(name="sft_app_command", node=primary)
    with isolated_hydra(folder):
        path = f"hydra.searchpath=[{','.join(map(quoted, search))}]"
        return compose("sft_app_command", [*words, path], return_hydra_config=True)


def _from_cached_groups(primary: Values, words: Sequence[str]) -> DictConfig | None:
    """Gives the result of `_run_hydra` many times faster, for a command that only chooses shipped groups and sets keys.

    Returns None for any other command: recipes, a user's groups and interpolations can change between calls.
    """
    _, *entries, last = primary["defaults"]
    if last != "_self_" or not all(isinstance(entry, dict) for entry in entries) or "${" in repr((primary, words)):
        return None
    choices, overrides = {group: choice for entry in entries for group, choice in entry.items()}, []
    for word in words:
        key, override = key_of(word), parse(word)
        if override is None or type_of(key) is None:
            return None
        if key not in default_choices() or word.startswith("++"):
            overrides.append(override)
        elif word.startswith("~") or not override.value():
            return None
        else:
            choices[key] = override.value()
    if choices.keys() != default_choices().keys():
        return None
    if not all(choice is None or _is_shipped(group, choice) for group, choice in choices.items()):
        return None
    composed: DictConfig = pickle.loads(_pickled_groups(json.dumps(choices)))
    with open_dict(composed):
        composed.merge_with({key: value for key, value in primary.items() if key != "defaults"})
    apply_overrides(overrides, composed)
    return composed


@lru_cache(maxsize=64)
def _pickled_groups(choices: str) -> bytes:
    """The schema under the groups that the JSON `choices` names. Unpickling is the fastest way to copy a DictConfig."""
    entries = [{group: choice} for group, choice in json.loads(choices).items()]
    return pickle.dumps(_run_hydra({"defaults": ["sft_app_schema", *entries, "_self_"]}, [], conf_dir()))


def _primary(file: Values, words: list[str], typed: Values) -> tuple[Values, list[str]]:
    """Returns the file as Hydra's primary config, and the overrides to go with it."""
    shipped = default_choices()
    choices, included = _split_defaults(file.pop("defaults", ["_self_"]), shipped)
    chosen = {group: typed[group] for group in shipped if group in typed and not isinstance(typed[group], dict)}
    _drop_replaced(file, chosen)
    _take_choices(file, choices)
    if isinstance(loggers := chosen.get("logger", choices.get("logger")), list):
        # Hydra merges the files of a list, which would leave only the last logger's name.
        file.setdefault("logger", {})["name"] = loggers or "none"
    named = {group for entry in included if isinstance(entry, dict) for group in entry}
    # A typed recipe replaces the file's recipe. If the file has none, Hydra needs a + to add it.
    plus = "" if "experiment" in named else "+"
    words = [plus + word.lstrip("+") if word.lstrip("+").startswith("experiment=") else word for word in words]
    if included != ["_self_"]:  # the file's choices win over those of the recipes that it includes
        words = [f"{group}={_as_override(choice)}" for group, choice in choices.items() if choice] + words
    # A shipped choice only repeats the defaults, so the file overrides it. A user's choice overrides the file.
    custom = [group for group, choice in chosen.items() if not _is_shipped(group, choice)]
    entries = {group: {group: choice} for group, choice in (shipped | choices).items()}
    before = [entry for group, entry in entries.items() if group not in custom]
    return file | {"defaults": ["sft_app_schema", *before, *included, *(entries[group] for group in custom)]}, words


def _split_defaults(entries: Sequence[Any], shipped: Values) -> tuple[Values, list[Any]]:
    choices, included = {}, []
    for entry in entries:
        if not isinstance(entry, dict) or len(entry) != 1:
            included.append(entry)
            continue
        ((key, choice),) = entry.items()
        group = str(key).removeprefix("override ").lstrip("/")
        if group in shipped:
            choices[group] = choice if choice is None or isinstance(choice, list) else str(choice)
        elif not group.startswith("hydra/"):
            included.append({group: choice})
    return choices, included


def _take_choices(file: Values, choices: Values) -> None:
    """Turns `trainer.strategy: ddp` into the file's choice of that group, which a recipe can then replace."""
    for group, key in CHOICE_KEYS.items():
        choice = _section(file, group).get(key)
        if group == "lora" and isinstance(choice, bool):
            choice = "default" if choice else "none"
        if choice and _is_shipped(group, choice) and _is_shipped(group, choices.get(group, [])):
            choices[group] = choice
            del file[group][key]


def _drop_replaced(file: Values, chosen: Values) -> None:
    """Removes from `file` the keys that belong to the choices that `chosen` replaces."""
    for group in chosen.keys() & CHOICE_KEYS.keys():
        _section(file, group).pop(CHOICE_KEYS[group], None)
    if chosen.get("trainer", "hsdp") != "hsdp":
        _section(file, "trainer").pop("shard_size", None)
    if chosen.get("trainer", "deepspeed") != "deepspeed":
        _section(file, "trainer").pop("zero_stage", None)
    if "loss" in chosen:
        file.pop("loss", None)
    if "scheduler" in chosen and _section(file, "scheduler").get("_target_"):
        del file["scheduler"]
    optimizer, adamw = _section(file, "optimizer"), Config().optimizer._target_
    if "optimizer" in chosen and optimizer.pop("_target_", adamw) != adamw:
        for key in [key for key in optimizer if key == "arguments" or type_of(f"optimizer.{key}") is Any]:
            del optimizer[key]


def _section(file: Values, group: str) -> Values:
    return section if isinstance(section := file.get(group), dict) else {}


def _is_shipped(group: str, choice: Any) -> bool:
    return all(name in shipped_choices(group) for name in (choice if isinstance(choice, list) else [choice]))


@cache
def shipped_choices(group: str) -> list[str]:
    return sorted(path.stem for path in (conf_dir() / group).glob("*.yaml"))


def _as_override(choice: str | list[str]) -> str:
    return f"[{','.join(quoted(str(name)) for name in choice)}]" if isinstance(choice, list) else quoted(choice)


def _require_package_lines(choices: Values, folders: Sequence[Path]) -> None:
    """Refuses a recipe with no @package line, without which Hydra nests its keys under its folder's name."""
    for group, choice in choices.items():
        if type_of(str(group)) is None and isinstance(choice, str) and len(choice) < 200:
            paths = (folder / str(group) / f"{choice.removesuffix('.yaml')}.yaml" for folder in folders)
            path = next((path for path in paths if path.is_file()), None)
            if path and not _has_package_line(path):
                raise InputError(
                    f"The recipe {path} has no @package line. Make `# @package _global_` its first line, "
                    f"or give it as a plain file in place of +{group}={choice}."
                )


def _has_package_line(path: Path) -> bool:
    with path.open("rb") as file:
        return b"@package" in file.read(MAX_FILE_BYTES)


def _explain(error: Exception, words: Sequence[str]) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        several = " To run once with each, add -m; to have several loggers, write a list, as in logger=[wandb,csv]."
        advice = f"Use one of: {', '.join(error.options)}." + several * ("," in str(error.missing_cfg_file))
        return f"{error.missing_cfg_file} does not exist. {advice}"
    message = str(error).split("\nConfig search path")[0].replace("In 'sft_app_command': ", "").strip()
    keys = [key_of(word) for word in words if "=" in word and not word.startswith("+")]
    if "Could not override" in message and (unknown := [key for key in keys if type_of(key) is None]):
        return "\n".join(map(unknown_key, unknown))
    return message or str(error.__cause__)
