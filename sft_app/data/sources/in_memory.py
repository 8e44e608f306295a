"""Rows that a script holds in memory. They become a JSONL file in the cache, and are then read like any other."""

import filecmp
import hashlib
import json
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image

from sft_app.config.data import DataConfig
from sft_app.data.images.files import keep_copy, png_bytes
from sft_app.data.sources.files import cache_folder
from sft_app.data.values import plain_value
from sft_app.errors import InputError

_FIXES = {
    "DatasetDict": "Pass one split, as in {name}=dataset['{name}'].",
    "IterableDataset": "A run is planned from all of its rows, so pass list(dataset.take(N)).",
    "IterableDatasetDict": "A run is planned from all of its rows, so pass list(dataset['{name}'].take(N)).",
    "DataFrame": "Pass frame.to_dict('records').",
    "str": "For a file or a Hub id, set {key} instead.",
    "PurePath": "For a file, set {key} instead.",
}


def with_rows(options: DataConfig, train: Any = None, validation: Any = None) -> DataConfig:
    """A copy of `options` that reads `train` and `validation`: each a `datasets.Dataset`, a list of dicts or None.

    The files are named after their content, so equal rows give the same run. Any number of ranks may call this at once.
    """
    cache = cache_folder(options)
    if train is not None:
        options = replace(options, image_root=options.image_root or str(Path.cwd()))
        options = replace(options, path=_save(train, "train", cache), sources={}, kind="records", revision=None)
    if validation is not None:
        sources = list(options.sources.values()) if not options.has_default_source else [options]
        if len(sources) == 1 and sources[0].kind == "python":
            raise InputError("With kind=python, validation data is Python source too. Set data.val_path=FOLDER.")
        options = replace(options, val_path=_save(validation, "validation", cache), val_revision=None)
    return replace(options)


def _save(given: Any, name: str, cache: Path) -> str:
    rows = _rows(given, name)
    partial, content = cache / f".rows-{uuid.uuid4().hex}.partial", hashlib.sha256()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                for line in _lines(rows, name, cache):
                    file.write(line)
                    content.update(line)
            path = cache / f"rows-{content.hexdigest()[:32]}.jsonl"
            with FileLock(path.with_suffix(".lock")):
                # An equal file is left alone, since another rank may be reading it.
                if not (path.exists() and filecmp.cmp(partial, path, shallow=False)):
                    partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"The rows of `{name}` cannot be written to {cache} ({cause}). Set data.cache_dir.") from error
    return str(path)


def _rows(given: Any, name: str) -> Iterable[Any]:
    datasets: Any = sys.modules.get("datasets")  # slow to import, and whoever has a Dataset has done so
    is_dataset = datasets is not None and isinstance(given, datasets.Dataset)
    if not (is_dataset or isinstance(given, list | tuple)):
        fix = next((_FIXES[kind.__name__] for kind in type(given).__mro__ if kind.__name__ in _FIXES), "")
        fix = fix.format(name=name, key="data.path" if name == "train" else "data.val_path")
        raise InputError(
            f"`{name}` must be a datasets.Dataset or a list of dicts, and is a {type(given).__name__}. {fix}".rstrip()
        )
    if not len(given):
        raise InputError(f"`{name}` has no rows. Pass at least one, or leave it out.")
    if not is_dataset:
        return list(given)
    if given.format["type"] not in (None, "custom"):  # tensors or frames, which may round the values
        chosen = {key: given.format[key] for key in ("columns", "output_all_columns")}
        given = given.with_format(None, **chosen)
    for column, feature in given.features.items() if given.format["type"] is None else ():
        if isinstance(feature, datasets.Image):  # the stored bytes are smaller than a PNG of its pixels
            given = given.cast_column(column, datasets.Image(decode=False))
    features = dict(given.features)
    return (_without_absent_fields(row, features) for row in given)


def _without_absent_fields(value: Any, feature: Any) -> Any:
    """Arrow gives each object the fields of all the others, as None. Only a `Json` column keeps objects as they are."""
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, Mapping):
        fields = feature if isinstance(feature, dict) else {}
        return {key: _without_absent_fields(item, fields.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list) and not (value and isinstance(value[0], int)):
        return [_without_absent_fields(item, getattr(feature, "feature", None)) for item in value]
    return value


def _lines(rows: Iterable[Any], name: str, cache: Path) -> Iterator[bytes]:
    def plain(value: Any) -> Any:
        """An image becomes the path of a file in the cache."""
        value = png_bytes(value) if isinstance(value, Image.Image) else value
        return str(keep_copy(value, cache)) if isinstance(value, bytes) else plain_value(value)

    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(
                f"{name}[{index}] is a {type(row).__name__}. "
                'Make each row a dict, such as {"messages": [...]} or {"text": "..."}.'
            )
        try:
            yield json.dumps(row, default=plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{name}[{index}] cannot be written as JSON: {error}. Convert that column, or remove it."
            ) from error
