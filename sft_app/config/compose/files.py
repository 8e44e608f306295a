"""Reads a user's YAML file into plain values, and the `defaults` entries that are left for Hydra."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sft_app.config.compose.text import storable
from sft_app.config.compose.values import Values, merged, type_of
from sft_app.config.limits import check_includes, check_key, read_yaml_text
from sft_app.errors import InputError

_TEXT, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"
# Names for the shipped defaults, which every file is merged over anyway.
_IMPLIED = ("config", "sft_app_schema")


class _Loader(yaml.SafeLoader):
    """Reads 1e-4 as a number, as Hydra does. YAML 1.1 wants 1.0e-4."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_file(path: Path) -> Values:
    """Reads `path`, and merges in the files of the same folder that its `defaults` list names."""
    return _with_includes(path, (), itertools.count())


def _with_includes(path: Path, including: tuple[Path, ...], counter: Iterator[int]) -> Values:
    check_includes(next(counter), len(including), including[0] if including else path)
    if path.resolve() in including:
        raise InputError(f"{path} includes itself through `defaults`. Remove that entry.")
    written = _parse(path)
    entries = written.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise InputError(f"`defaults` in {path} is not a list. Write one entry per line, such as `- trainer: fsdp`.")
    values: Values = {}
    left = []
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        beside = path.parent / f"{str(entry).removesuffix('.yaml')}.yaml"
        if entry == "_self_":
            values = merged(values, written)
            left.append(entry)
        elif isinstance(entry, str) and "/" not in entry and beside.is_file() and beside != path:
            included = _with_includes(beside, (*including, path.resolve()), counter)
            left += [other for other in included.pop("defaults") if other != "_self_"]
            values = merged(values, included)
        elif entry not in _IMPLIED:
            left.append(entry)
    return values | {"defaults": left}


def _parse(path: Path) -> Values:
    try:
        loader = _Loader(read_yaml_text(path))
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} is not a config. Write keys and values, such as `seed: 1`.")
        _keep_text(root, "", path)
        document = loader.construct_document(root)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML in UTF-8: {error}") from error
    return _nested(document)


def _keep_text(node: yaml.Node, key: str, path: Path) -> None:
    """Tags scalars such as `1.10` and `no` as strings where the schema wants one, and refuses repeated keys."""
    if isinstance(node, yaml.MappingNode):
        names = Counter(str(name.value) for name, _ in node.value)
        if repeated := next((name for name, count in names.items() if count > 1), None):
            raise InputError(
                f"{path} has the key {f'{key}.{repeated}'.lstrip('.')} twice. Join the two. "
                "Beside a choice such as `trainer: fsdp`, write a setting as `trainer.max_steps: 100`."
            )
        for name, value in node.value:
            check_key(f"{key}.{name.value}".lstrip("."), path)
            _keep_text(value, f"{key}.{name.value}".lstrip("."), path)
    elif isinstance(node, yaml.SequenceNode):
        for index, value in enumerate(node.value):
            _keep_text(value, f"{key}.{index}", path)
    else:
        if (type_of(key) is str and node.tag != _NULL) or node.tag.endswith(":timestamp"):
            node.tag = _TEXT
        if node.tag == _TEXT and "${" in node.value:
            node.value = storable(node.value)


def _nested(document: dict[Any, Any]) -> Values:
    """Expands dotted keys, and moves a choice such as `trainer: fsdp` into `defaults`."""
    values: Values = {}
    choices = []
    for key, value in document.items():
        is_section = key == "experiment" or type_of(str(key)) not in (None, str, int)
        if is_section and value is None and "." not in key:
            continue  # a heading whose lines are commented out
        if is_section and "." not in key and not isinstance(value, dict):
            choices.append({key: value})
            continue
        for name in reversed(str(key).split(".")):
            value = {name: value}
        values = merged(values, value)
    if choices and isinstance(entries := values.get("defaults") or [], list):
        values["defaults"] = choices + entries
    return values
