"""Limits on a config's size and nesting. Beyond them, YAML and Hydra would hang or run out of stack or memory."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import yaml

from sft_app.errors import InputError
from sft_app.storage.urls import Location

MAX_FILE_BYTES = 32 * 2**20
MAX_CHARACTERS = 8_000_000
MAX_VALUES = 250_000
MAX_DEPTH = 32
MAX_DIGITS = 1_000
MAX_INCLUDES = 500
MAX_INTERPOLATIONS = 5_000

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_LONG_NUMBER = re.compile(rf"[-+]?(0x[\da-fA-F_]{{{MAX_DIGITS},}}+|\d[\db_:]{{{MAX_DIGITS},}}+)")
_COPIES = "Each use of an alias or an interpolation counts."


@dataclass
class _Size:
    values: int = 0
    characters: int = 0
    depth: int = 0

    def add(self, part: "_Size", source: object) -> None:
        self.values += part.values
        self.characters += part.characters
        if self.values > MAX_VALUES:
            raise _over(source, f"{MAX_VALUES:,} keys and values", f"Shorten its lists. {_COPIES}")
        if self.characters > MAX_CHARACTERS:
            raise _over(source, f"{MAX_CHARACTERS:,} characters", f"Shorten its texts. {_COPIES}")


def read_yaml_text(path: Location) -> str:
    """Reads a YAML file, and checks it against the limits. A larger file is not read to its end."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    _check_file_size(len(content), path)
    text = content.decode("utf-8-sig")
    check_yaml(text, path)
    return text


def check_yaml(text: str, source: object) -> None:
    """Checks the limits before a YAML load. It builds no objects, and leaves syntax errors to the loader."""
    _check_file_size(len(text), source)
    # libyaml is many times faster, but refuses some texts that the loader in Python reads.
    for loader in (getattr(yaml, "CSafeLoader", yaml.SafeLoader), yaml.SafeLoader):
        with suppress(yaml.YAMLError, UnicodeError):
            return _check_events(yaml.parse(text, loader), source)


def check_values(values: object, source: object) -> None:
    """Checks a composed config against the limits, so that it can be read again once it is saved."""
    total, pending = _Size(), [(values, 0)]
    while pending:
        value, depth = pending.pop()
        total.add(_Size(1, len(value) if isinstance(value, str) else 0), source)
        if isinstance(value, dict | list):
            _check_depth(depth + 1, source)
            pending += ((part, depth + 1) for part in (*value, *(value.values() if isinstance(value, dict) else ())))


def check_key(key: str, source: object) -> None:
    """Checks the depth of a dotted key."""
    _check_depth(1 + key.count("."), source)


def check_override(key: str, value: str, *, is_text: bool) -> None:
    """Checks an override before Hydra parses it. In a string value, brackets and commas do not count."""
    source = f"The override {key[:60]}"
    _Size().add(_Size(0 if is_text else value.count(","), len(key) + len(value)), source)
    _check_depth(1 + key.count(".") + key.count("[") + (0 if is_text else bracket_depth(value)), source)
    _check_scalar(value, source, may_be_number=not is_text)


def check_includes(count: int, depth: int, source: object) -> None:
    if count > MAX_INCLUDES:
        raise _over(source, f"{MAX_INCLUDES} uses of included files", "Check the `defaults` lists for repeats.")
    _check_depth(depth, source)


def bracket_depth(text: str) -> int:
    """The deepest nesting of brackets outside quotes."""
    depth = deepest = 0
    for bracket in re.findall(r"[][(){}]", _QUOTED.sub("", text)):
        depth = depth + 1 if bracket in "[({" else max(depth - 1, 0)
        deepest = max(deepest, depth)
    return deepest


class _LimitReached(BaseException):
    """OmegaConf would report an Exception as an interpolation that cannot be resolved, so this is not one."""


@contextmanager
def limited_hydra() -> Iterator[None]:
    """Applies the limits to the files that Hydra reads and to the interpolations that OmegaConf resolves."""
    from sft_app.internals.hydra import intercepted  # here, so that a saved config can be read without importing Hydra

    source, produced, parsed = "The config", _Size(), set[object]()
    includes = interpolations = depth = 0

    def load(original: Callable[..., Any], file: IO[str]) -> Any:
        text = file.read(MAX_FILE_BYTES + 1)
        check_yaml(text, name := getattr(file, "name", source))
        copy = io.StringIO(text)
        copy.name = name  # for YAML's error messages
        return original(copy)

    def include(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal includes
        includes += 1
        check_includes(includes, 0, source)
        return original(*arguments, **options)

    def interpolate(original: Callable[..., Any], visitor: Any, context: Any) -> Any:
        nonlocal interpolations, depth
        interpolations, depth = interpolations + 1, depth + 1
        try:
            if interpolations > MAX_INTERPOLATIONS:
                raise _over(source, f"{MAX_INTERPOLATIONS:,} interpolations", "Check for some that repeat each other.")
            _check_depth(depth, "A chain of interpolations")
            result = original(visitor, context)
            # The text around an interpolation is parsed anew at each use. It counts once for all that it holds.
            text = context.start.getInputStream()
            produced.add(_Size(0, len(str(result)) + (0 if text in parsed else text.size)), source)
            parsed.add(text)
            return result
        except InputError as error:
            raise _LimitReached(str(error)) from None
        finally:
            depth -= 1

    with intercepted(read_file=load, include=include, interpolate=interpolate):
        try:
            yield
        except _LimitReached as error:
            raise InputError(str(error)) from None
        except RecursionError:
            raise _over(source, f"{MAX_DEPTH} levels of nesting", "Check for parts that include each other.") from None


def _check_events(events: Iterable[yaml.Event], source: object) -> None:
    """Adds up the size of a YAML document from its parser events. An alias counts as a copy of its anchor."""
    total, anchors = _Size(), dict[str | None, _Size]()
    open_nodes: list[tuple[str | None, _Size]] = []  # each with the totals at its start, and its depth so far
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, _Size(total.values, total.characters)))
            total.add(_Size(1), source)
            _check_depth(len(open_nodes), source)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            size = anchors[anchor] = _Size(
                total.values - start.values, total.characters - start.characters, start.depth + 1
            )
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = _Size(1, len(event.value))
            total.add(size, source)
            _check_scalar(event.value, source, may_be_number=not event.style or event.tag is not None)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise _over(source, f"{MAX_DEPTH} levels of nesting", f"Take *{event.anchor} out of what it names.")
            size = anchors.get(event.anchor, _Size())
            total.add(size, source)
            _check_depth(len(open_nodes) + size.depth, source)
        else:
            continue
        if open_nodes:
            parent = open_nodes[-1][1]
            parent.depth = max(parent.depth, size.depth)


def _check_scalar(text: str, source: object, *, may_be_number: bool) -> None:
    if may_be_number and _LONG_NUMBER.fullmatch(text):
        raise _over(source, f"{MAX_DIGITS:,} digits in a number", "Shorten it, or quote it if it is text.")
    depth = 0
    for mark in re.findall(r"\$\{|[][{}]", text) if "${" in text else ():
        if depth or mark == "${":
            depth += -1 if mark in "]}" else 1
            _check_depth(depth, source)


def _check_file_size(size: int, source: object) -> None:
    if size > MAX_FILE_BYTES:
        raise _over(source, f"{MAX_FILE_BYTES // 2**20} MiB", "If it holds rows of data, name it as data.path.")


def _check_depth(depth: int, source: object) -> None:
    if depth > MAX_DEPTH:
        raise _over(source, f"{MAX_DEPTH} levels of nesting", "Flatten it.")


def _over(source: object, limit: str, fix: str) -> InputError:
    return InputError(f"{source} is over the limit of {limit} for a config. {fix}")
