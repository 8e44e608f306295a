"""Hydra overrides in, a checked `Config` out. No other module sees a `DictConfig`."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sft_app.config import Config
from sft_app.config.data import SourceConfig
from sft_app.config.fields import limit_problems
from sft_app.config.saved import read_saved
from sft_app.errors import InputError

# Maps whose keys are the user's own.
_SLOTS = ("callbacks.", "loggers.", "loss.", "data.transform.", "optimizer.")
_OPEN_MAPS = ("data.sources.", "model.template_args.", *_SLOTS)


def conf_dir() -> Path:
    """Inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def load_config(arguments: str | Path | Sequence[str | Path] = ()) -> Config:
    """The config that the command line would make of `arguments`: overrides, a YAML file, or both."""
    return compose_config([str(word) for word in ([arguments] if isinstance(arguments, str | Path) else arguments)])


def compose_config(overrides: Sequence[str], config_dir: str | None = None, *, from_saved: bool = False) -> Config:
    """With `from_saved`, the overrides apply to the config saved in `run_dir`, if there is one."""
    files = [word for word in overrides if word.endswith((".yaml", ".yml")) and "=" not in word]
    words = [_as_hydra_reads_it(word) for word in overrides if word not in files]
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise InputError(f"--config-dir {config_dir} is not a folder. Name the folder that holds experiment/.")
        words.append(f"hydra.searchpath=[{_quoted(f'file://{Path(config_dir).resolve()}')}]")
    if files:
        ConfigStore.instance().store(
            name="file", node=OmegaConf.merge({"defaults": ["config", "_self_"]}, *map(OmegaConf.load, files))
        )
    config = _compose("file" if files else "config", words)
    saved = read_saved(Path(config.run_dir)) if from_saved and config.run_dir else None
    if saved is not None:
        config = _compose("saved_run", words, saved | {"run_dir": config.run_dir})
        data = saved.get("data") or {}
        if config.data.val_path != data.get("val_path") and config.data.val_revision == data.get("val_revision"):
            config.data.val_revision = None  # it is a commit of the run's own validation data
    if problems := list(limit_problems(config)):
        raise InputError("\n".join(problems))
    if not config.run_dir:
        config.run_dir = str(_new_run_dir(config.name))
    config.run_dir = str(Path(config.run_dir).expanduser())
    return config


def _compose(name: str, words: list[str], saved: dict[str, Any] | None = None) -> Config:
    store = ConfigStore.instance()
    store.store(name="schema", node=_schema(words))
    try:
        if saved is not None:
            store.store(name=name, node=OmegaConf.merge(_schema(words), _literal(saved)))
        with initialize_config_dir(str(conf_dir()), version_base="1.3"):
            composed = compose(name, words)
        # Merging the plain values into the schema again refuses unknown keys that were forced in with "+".
        values = cast(dict[str, Any], OmegaConf.to_container(composed))
        optimizer = values["optimizer"]
        if optimizer["_target_"] != Config().optimizer._target_:
            for key in [key for key in optimizer if not hasattr(Config().optimizer, key)]:
                optimizer["arguments"][key] = optimizer.pop(key)
        checked = OmegaConf.merge(OmegaConf.structured(Config), values)
        return cast(Config, OmegaConf.to_object(checked))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error, words)) from error


def _schema(words: Sequence[str]) -> DictConfig:
    """The defaults, with an entry for each source that an override names: Hydra cannot create typed entries."""
    config = Config()
    for word in words:
        if named := re.match(r"\+*data\.sources\.([^.=]+)", word):
            config.data.sources[named[1]] = SourceConfig()
    return OmegaConf.create(asdict(config))


def _literal(value: Any) -> Any:
    """Saved values are final, so a "${" in one is text and not an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_literal(entry) for entry in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _as_hydra_reads_it(word: str) -> str:
    """Quote plain values that Hydra's grammar refuses or takes for a sweep: paths with "=", prose with commas."""
    key, equals, value = word.partition("=")
    if not equals and not word.startswith("~"):
        raise InputError(f"'{word}' is not an override. Write key=value, such as data.path={word}")
    if key.lstrip("+").startswith(_OPEN_MAPS):
        key = f"++{key.lstrip('+')}"
    try:
        if not OverridesParser.create().parse_override(word).is_sweep_override():
            return key + equals + value
    except HydraException as error:
        if value.startswith(("[", "{", "'", '"')):
            raise InputError(
                f"{word} could not be read. Close its bracket or quote; if it is text, write {key}={_quoted(value)}."
            ) from error
    return f"{key}={_quoted(value)}"


def _keys(tree: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")


def _unknown_keys(words: Sequence[str]) -> Iterator[str]:
    for word in words:
        key = word.partition("=")[0].lstrip("+~")
        if key == "experiment" or key.startswith(("hydra.", "model.template_args.", *_SLOTS[:-1])):
            continue
        known = list(_keys(asdict(Config())))
        if key.startswith("data.sources."):
            source = ".".join(key.split(".")[:3])
            known += [source, *_keys(asdict(SourceConfig()), f"{source}.")]
        if key not in known:
            same_ending = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.8) or same_ending[:1]
            fix = f"Did you mean {close[0]}?" if close else "--show-config lists every key."
            yield f"{key} is not a config key. {fix}"


def _explain(error: Exception, words: Sequence[str]) -> str:
    if unknown := list(_unknown_keys(words)):
        return "\n".join(unknown)
    if isinstance(error, MissingConfigException) and error.options:
        return f"{error.missing_cfg_file} does not exist. Use one of: {', '.join(error.options)}."
    cause = error.__cause__ or error.__context__
    detail = cause if isinstance(cause, OmegaConfBaseException) else error
    if isinstance(detail, OmegaConfBaseException):
        return f"{detail.full_key}: {str(detail).splitlines()[0]}. --show-config lists every key with its value."
    return str(error).split("\nConfig search path")[0].strip()


def _new_run_dir(name: str) -> Path:
    base = Path("runs") / name / datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    path, count = base, 1
    while path.exists():
        count += 1
        path = base.with_name(f"{base.name}_{count}")
    return path
