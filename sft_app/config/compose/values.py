"""Looks up keys in the schema, and converts nested plain values into a checked `Config`."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin

from omegaconf import BooleanNode, FloatNode, IntegerNode, StringNode, ValidationError

from sft_app.config import Config
from sft_app.config.data import SourceConfig
from sft_app.config.fields import keywords_of, limit_problems
from sft_app.config.training import OptimizerConfig, SchedulerConfig
from sft_app.errors import InputError

Values = dict[str, Any]

_SCALARS = {
    bool: (BooleanNode, "true or false"),
    int: (IntegerNode, "a whole number"),
    float: (FloatNode, "a number"),
    str: (StringNode, "text"),
}
# What torch's AdamW takes beside the schema's keys. Listed, so that a misspelt key is caught without importing torch.
_ADAMW_ARGUMENTS = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused")
_MAX_UNKNOWN_KEYS = 20  # the search for a close key is slow


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def merged(base: Values, changes: Values) -> Values:
    both = [name for name in changes if isinstance(base.get(name), dict) and isinstance(changes[name], dict)]
    return base | changes | {name: merged(base[name], changes[name]) for name in both}


def type_of(key: str) -> Any:
    """A dotted key's type, without None and Auto. It is `Any` in a free-form section, None if unknown."""
    kind: Any = Config
    for name in key.split("."):
        if is_dataclass(kind):
            unknown = Any if kind in (OptimizerConfig, SchedulerConfig) else None
            kind = next((_required(spec.type) for spec in fields(kind) if spec.name == name), unknown)
        elif get_origin(kind) in (dict, list):
            kind = get_args(kind)[-1]
        elif kind is not Any:
            return None
    return kind


def make_config(values: Values) -> Config:
    """Builds the `Config`. One error lists all unknown keys and wrong types, or else all values out of range."""
    values = dict(values)
    for key, kind, known in (("optimizer", OptimizerConfig, _ADAMW_ARGUMENTS), ("scheduler", SchedulerConfig, ())):
        if isinstance(values.get(key), dict):
            values[key] = _with_arguments(values[key], kind, known)
    for slots in ("callbacks", "loggers"):
        if isinstance(values.get(slots), dict):
            values[slots] = {name: slot for name, slot in values[slots].items() if slot is not None}
    problems: list[str] = []
    config = cast(Config, _convert(values, Config, "", problems))
    if problems := problems or list(limit_problems(config)):
        raise InputError("\n".join(problems))
    return config


def unknown_key(key: str) -> str:
    source = key.split(".")[2] if key.startswith(("data.sources.", "data.val_sets.")) else "<name>"
    tree = asdict(Config())
    tree["data"]["val_sets" if key.startswith("data.val_sets.") else "sources"][source] = asdict(SourceConfig())
    known = [name for name, _ in leaves(tree)] + list(tree)
    same_ending = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.8) or same_ending[:1]
    return f"{key} is not a config key. " + (f"Did you mean {close[0]}?" if close else "--show-config lists every key.")


def _required(kind: Any) -> Any:
    is_union = get_origin(kind) in (UnionType, Union)
    return next(part for part in get_args(kind) if part is not NoneType) if is_union else kind


def _with_arguments(section: Values, kind: Any, default_arguments: tuple[str, ...]) -> Values:
    """Moves the keys that the schema lacks into `arguments`, if the section's target may take them."""
    in_schema = {spec.name for spec in fields(kind)}
    is_default = section.get("_target_", kind._target_) == kind._target_
    further = {
        name: value
        for name, value in section.items()
        if name not in in_schema and (name in default_arguments or not is_default)
    }
    rest = {name: value for name, value in section.items() if name not in further}
    return merged(rest, {"arguments": further}) if further else rest


def _convert(value: Any, declared: Any, key: str, problems: list[str]) -> Any:
    kind, keywords = _required(declared), keywords_of(declared)
    if kind is Any or (value is None and NoneType in get_args(declared)) or value in keywords:
        return value
    prefix = f"{key}." if key else ""
    if is_dataclass(kind) and isinstance(value, dict):
        types = {spec.name: spec.type for spec in fields(kind)}
        for name in (name for name in value if name not in types and len(problems) < _MAX_UNKNOWN_KEYS):
            problems.append(unknown_key(next(leaves({name: value[name]}, prefix), (f"{prefix}{name}",))[0]))
        known = (name for name in value if name in types)
        return cast(type, kind)(**{name: _convert(value[name], types[name], prefix + name, problems) for name in known})
    if get_origin(kind) is dict and isinstance(value, dict):
        entry = get_args(kind)[1]
        return {str(name): _convert(item, entry, f"{prefix}{name}", problems) for name, item in value.items()}
    if get_origin(kind) is list and isinstance(value, list):
        return [_convert(item, get_args(kind)[0], key, problems) for item in value]
    if kind in _SCALARS:
        node, expected = _SCALARS[kind]
        try:
            return node(None, is_optional=True).validate_and_convert(_whole(value) if kind is int else _given(value))
        except (ValidationError, OverflowError):
            pass
    else:
        expected = "a list such as [a,b]" if get_origin(kind) is list else f"a section: set {key}.KEY=VALUE"
    problems.append(f"{key}: {'null' if value is None else repr(value)} is not {', or '.join([expected, *keywords])}.")
    return None


def _given(value: Any) -> Any:
    if value is None:
        raise ValidationError
    return value


def _whole(value: Any) -> Any:
    """Accepts whole numbers that are written like 1e9 or 5.0."""
    if re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,3}|\d+\.0", str(value)):
        number = Decimal(str(value))
        return int(number) if number == int(number) else value
    return _given(value)
