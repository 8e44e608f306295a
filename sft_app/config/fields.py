"""Config fields that carry a help text and limits, for validation, `--help` and the config reference."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, fields, is_dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

# Far above any real budget, and low enough that sums of such numbers fit NumPy's 64 bits.
_LARGEST = 10**15

Auto = Literal["auto"]
All = Literal["all"]
T = TypeVar("T")


def picked(value: T | Auto) -> T:
    """Returns a setting's value, and asserts that it is no longer `auto`."""
    assert not isinstance(value, str), "read before `auto` was resolved"
    return value


def keywords_of(declared: Any) -> list[str]:
    """The words, such as `auto`, that a field takes in place of a value of its type."""
    return [word for part in get_args(declared) if get_origin(part) is Literal for word in get_args(part)]


def option(
    default: Any,
    doc: str,
    *,
    choices: Sequence[str] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> Any:
    metadata = {"doc": doc, "choices": choices, "at_least": at_least, "above": above, "below": below}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def map_texts(function: Callable[[str], str], values: Any) -> Any:
    """Applies `function` to every string in nested dicts and lists."""
    if isinstance(values, dict):
        return {name: map_texts(function, value) for name, value in values.items()}
    if isinstance(values, list):
        return [map_texts(function, value) for value in values]
    return function(values) if isinstance(values, str) else values


def literal(values: Any) -> Any:
    """Escapes every string in `values`, so that OmegaConf reads none as an interpolation or as missing."""
    return map_texts(
        lambda text: "${oc.select:no_such_key,'???'}" if text == "???" else re.sub(r"(\\*)\$\{", r"\1\1\\${", text),
        values,
    )


def limit_problems(section: Any, prefix: str = "") -> Iterator[str]:
    """Yields a message for each value outside its field's limits, and those of each section's `problems()`."""
    for spec in fields(section):
        key, value, limits = prefix + spec.name, getattr(section, spec.name), spec.metadata
        if is_dataclass(value):
            yield from limit_problems(value, f"{key}.")
        elif isinstance(value, dict):
            for name, entry in value.items():
                if is_dataclass(entry):
                    yield from limit_problems(entry, f"{key}.{name}.")
        elif value is None or value in keywords_of(spec.type):
            continue
        elif limits.get("choices") and any(
            entry not in limits["choices"] for entry in (value if isinstance(value, list) else [value])
        ):
            yield f"{key}={value} is not known. Use one of: {', '.join(limits['choices'])}."
        elif limits.get("at_least") is not None and not value >= limits["at_least"]:
            yield f"{key}={value} is too small. Use {limits['at_least']} or more."
        elif limits.get("above") is not None and not value > limits["above"]:
            yield f"{key}={value} is too small. Use a value above {limits['above']}."
        elif limits.get("below") is not None and not value < limits["below"]:
            yield f"{key}={value} is too large. Use a value below {limits['below']}."
        elif isinstance(value, int) and value >= _LARGEST:
            yield f"{key}={value} is too large. Use a value below {_LARGEST:.0e}."
    if hasattr(section, "problems"):
        yield from section.problems()
