"""Rewrites the words of a command line so that Hydra's grammar reads each value as it was typed."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from sft_app.config.compose.text import storable
from sft_app.config.compose.values import type_of
from sft_app.config.limits import MAX_DEPTH, bracket_depth, check_override
from sft_app.errors import InputError


def is_file(word: str) -> bool:
    """Whether `word` names a YAML file. An existing file may have "=" in its path, as a sweep's folders do."""
    return word.endswith((".yaml", ".yml")) and ("=" not in word or (len(word) < 256 and Path(word).is_file()))


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def typed_values(words: Iterable[str]) -> dict[str, Any]:
    """Returns the value that each override assigns, by key. The words come from `for_hydra`."""
    return {key_of(word): found.value() for word in words if (found := parse(word)) and not found.is_delete()}


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@lru_cache(maxsize=1024)  # each word is looked at several times, and Hydra's parser is slow
def parse(word: str) -> Override | None:
    if bracket_depth(word) > MAX_DEPTH:  # the parser would run out of stack
        return None
    try:
        return OverridesParser.create().parse_override(word)
    except (HydraException, RecursionError):
        return None


def for_hydra(word: str, groups: Iterable[str]) -> str:
    """Checks one override, adds the ++ that Hydra needs for new keys, and quotes a value that is text."""
    key, equals, value = word.partition("=")
    name, kind = key_of(word), type_of(key_of(word))
    check_override(key, value, is_text=kind is str)
    if not equals:
        if word.startswith("~") and parse(word):
            return word
        raise InputError(f"'{word}' is not an override. Write key=value, such as data.path={word}")
    if not name or not parse(f"{key}=0"):
        raise InputError(f"'{key}' is not a config key. Write key=value, such as optimizer.lr=1e-5")
    if name in groups and not value.startswith("{"):
        key = key.lstrip("+")
    elif kind is not None and not key.startswith("~") and ("." in name or value.startswith("{") or kind is str):
        # The schema is checked afterwards, and some of its sections take any key.
        key = f"++{name}"
    return f"{key}={_value(key, value, kind)}"


def _value(key: str, value: str, kind: Any) -> str:
    if kind == list[str] and re.fullmatch(r"\[[^][{}'\"\\]+\]", value):
        return f"[{','.join(quoted(entry.strip()) for entry in value[1:-1].split(',') if entry.strip())}]"
    found = parse(f"{key}={value}")
    is_single = found is not None and not found.is_sweep_override()
    read = found.value() if found and is_single else value
    if is_single and isinstance(read, str) and value.lstrip().startswith(("'", '"')):
        return quoted(storable(read))
    if is_single and (read is None or (kind is not str and not isinstance(read, str))):
        return value
    if found is None and kind is not str and value.startswith(("[", "{", "'", '"')):
        name = key_of(key)
        fix = f"Close its bracket or quote; if it is text, write {name}={quoted(value)}."
        raise InputError(f"{name}={value} could not be read. {fix}")
    return quoted(storable(value.replace("\\,", ",")))
