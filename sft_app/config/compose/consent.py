"""Restricts what a command inherits from a run's saved config, since the folder may be someone else's.

A saved config cannot consent to running code, to writing outside its folder, or to sending text or secrets anywhere.
The command has to give those settings again.
"""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sft_app.config import Config
from sft_app.config.compose.values import Values, leaves
from sft_app.config.fields import map_texts
from sft_app.config.saved import CONFIG_FILE, ESCAPABLE_VARIABLE, holds_run, read_saved
from sft_app.config.slots import TARGET
from sft_app.errors import InputError
from sft_app.notices import Notice
from sft_app.redaction import has_hidden_part, remember_variable
from sft_app.storage.urls import Location, is_url, location, spelled

# These are reset to their defaults. If the command needs one, its error names the key.
_CONSENTS = (
    "model.trust_remote_code",
    "evaluate.allow_code_execution",
    "export.overwrite",
    "export.llama_cpp",
    "logger.send_text",
)
# Targets that need no consent: those of the shipped groups, and torch's optimizers and schedulers.
_KNOWN_TARGETS = re.compile(
    r"torch\.optim\.[A-Z]\w+|torchao\.optim\.AdamW8bit|lightning\.pytorch\.callbacks\.EarlyStopping"
    r"|torch\.optim\.lr_scheduler\.([A-Z]\w+LR|ReduceLROnPlateau|ChainedScheduler|CosineAnnealingWarmRestarts)"
    r"|sft_app\.model\.losses\.(cross_entropy|dft)|sft_app\.EMA"
)
_TRAINING_CODE = ("optimizer", "scheduler", "loss", "callbacks", "loggers", "data")
# `trace`, `audit` and `evaluate` use a transform's cached rows, and ask for consent only if those are missing.
_CODE_THAT_RUNS = {"export": (), "trace": (), "audit": (), "dashboard": (), "chat": (), "evaluate": ("evaluate",)}


def is_saved_config(path: Path) -> bool:
    return path.name == CONFIG_FILE and holds_run(path.parent)


class SavedConfig:
    """The config in `run_dir`, with its secrets read again from the environment."""

    def __init__(self, run_dir: Location) -> None:
        self._run_dir = run_dir
        # A saved config may not change Hydra's settings or include other files.
        stored = {
            name: value for name, value in (read_saved(run_dir) or {}).items() if name not in ("defaults", "hydra")
        }
        self._lacking: dict[str, str] = {}  # by key: the text that has a secret left out
        self.values: Values = self._with_secrets(stored, "") | {"run_dir": spelled(run_dir)}

    def withhold(self, command: str, config: Config, asked: Values) -> list[Notice]:
        """Resets or refuses what `config` may not inherit. `asked` is the config as composed without the saved one."""
        given, now = dict(leaves(asked)), dict(leaves(asdict(config)))
        inherited = {key: value for key, value in now.items() if value != given.get(key)}
        self._require_secrets(command, inherited, has_new_data=given.get("data.path") is not None)
        sections = _CODE_THAT_RUNS.get(command, _TRAINING_CODE)
        if words := _code_words({key: value for key, value in inherited.items() if key.startswith(sections)}):
            raise InputError(
                f"The config saved in {self._run_dir} names code, and a saved config gives no consent to run any. "
                f"If you trust it, add to the command: {shlex.join(words)}"
            )

        dropped = [key for key in _CONSENTS if inherited.get(key)]
        if inherited.get("data.cache_dir") and not _is_cache(config.data.cache_dir):
            dropped.append("data.cache_dir")
        notices = []
        if command in ("train", "export"):
            places = ["export.hub_id", *["export.path"] * (not self._is_inside(config.export.path))]
            for key in (key for key in places if inherited.get(key)):
                dropped.append(key)
                text = f"Nothing is written to the saved {key}. For that, add {shlex.quote(f'{key}={now[key]}')}."
                notices.append(Notice("saved_destination", text))
        for section, name in (key.split(".") for key in dropped):
            setattr(getattr(config, section), name, getattr(getattr(Config(), section), name))
        return notices

    def _with_secrets(self, values: Any, key: str) -> Any:
        if isinstance(values, dict):
            return {name: self._with_secrets(value, f"{key}.{name}".lstrip(".")) for name, value in values.items()}

        def restore(text: str) -> str:
            names = [match[3] for match in ESCAPABLE_VARIABLE.finditer(text) if len(match[1]) % 2 == 0]
            is_known = all(name in os.environ for name in names)
            filled = ESCAPABLE_VARIABLE.sub(_read_variable, text) if is_known else text
            if has_hidden_part(text) or not is_known or (names and _would_send(key, filled)):
                self._lacking[key] = text
                return text
            for name in names:
                remember_variable(name)
            return filled

        return map_texts(restore, values)

    def _require_secrets(self, command: str, inherited: Values, *, has_new_data: bool) -> None:
        reads = {"train": ("",), "verify": ("",), "export": ("model.",), "chat": ("model.", "data.system")}.get(
            command, ("model.", "data.", "evaluate.")
        )
        saved = dict(leaves(self.values))
        for key, text in self._lacking.items():
            is_place = key.endswith(("path", "decontaminate"))
            is_needed = key.startswith(reads) and key != "run_dir" and not (is_place and has_new_data)
            if is_needed and not key.startswith("export.") and key in inherited and inherited[key] == saved[key]:
                raise InputError(
                    f"{key} holds a secret, which the run did not save: {text[:200]}\nGive it again, as in: "
                    f"sft-app {command} {shlex.quote(str(self._run_dir / CONFIG_FILE))} {key}=VALUE"
                )

    def _is_inside(self, path: str | None) -> bool:
        return bool(path) and f"{location(str(path)).resolve()}".startswith(f"{self._run_dir.resolve()}/")


def consent_words(config: Config) -> list[str]:
    """Returns the overrides that a later command has to repeat when it starts from this config's saved copy."""
    values = dict(leaves(asdict(config)))
    code = _code_words({key: value for key, value in values.items() if key.startswith(_TRAINING_CODE)})
    keys = ("model.trust_remote_code", "export.path", "export.hub_id", "export.llama_cpp")
    return code + [f"{key}={_as_override(values[key])}" for key in keys if values[key]]


def targets_in(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each `_target_` under `key` with its full key, including those among a target's arguments."""
    if key.endswith(f".{TARGET}") and value is not None:
        yield key, value
    for name, entry in (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    ):
        yield from targets_in(f"{key}.{name}", entry)


def _code_words(values: Values) -> list[str]:
    return [
        f"{key}={_as_override(value)}"
        for key, value in values.items()
        if any(not _KNOWN_TARGETS.fullmatch(str(target)) for _, target in targets_in(key, value))
    ]


def _as_override(value: Any) -> str:
    """Formats a value in Hydra's override grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_as_override(entry)}" for name, entry in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_override, value)) + "]"
    if isinstance(value, str):
        return value if re.fullmatch(r"[A-Za-z_/][\w./:-]*", value) else "'" + value.replace("'", r"\'") + "'"
    return "null" if value is None else str(value).lower()


def _read_variable(match: re.Match[str]) -> str:
    backslashes, is_escaped = divmod(len(match[1]), 2)
    return "\\" * backslashes + (match[2] if is_escaped else os.environ[match[3]])


def _would_send(key: str, filled: str) -> bool:
    """Whether a secret would go to a server that the saved config chooses."""
    return is_url(filled) or key.startswith(("logger.", "name"))


def _is_cache(folder: str | None) -> bool:
    return any(Path(str(folder)).expanduser().glob("v*-*/store.json"))
