"""Config fields that carry their own description and limits, for the checks and the config reference."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import field, fields, is_dataclass
from typing import Any, Literal, TypeVar, get_args

# Far above any real budget, and low enough that sums of such numbers fit NumPy's 64 bits.
_LARGEST = 10**15

Auto = Literal["auto"]
T = TypeVar("T")


def picked(value: T | Auto) -> T:
    """The value of a setting whose `auto` has been replaced by now."""
    assert not isinstance(value, str), "read before `auto` was resolved"
    return value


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


def literal(value: Any) -> Any:
    """`value`, with its texts escaped so that OmegaConf reads none as an interpolation or as missing."""
    if isinstance(value, dict):
        return {key: literal(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [literal(entry) for entry in value]
    if value == "???":
        return "${oc.select:no_such_key,'???'}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def limit_problems(section: Any, prefix: str = "") -> Iterator[str]:
    """Every value under `section` that is outside its field's limits, then each section's own `problems()`."""
    for spec in fields(section):
        key, value, limits = prefix + spec.name, getattr(section, spec.name), spec.metadata
        if is_dataclass(value):
            yield from limit_problems(value, f"{key}.")
        elif isinstance(value, dict):
            for name, entry in value.items():
                if is_dataclass(entry):
                    yield from limit_problems(entry, f"{key}.{name}.")
        elif value is None or (value == "auto" and Auto in get_args(spec.type)):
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
