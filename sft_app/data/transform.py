"""`data.transform`: the user's function from a row to a row.

What such a function depends on cannot be listed: other modules, files, the environment, a notebook's variables.
So a transform is known by a hash of its output alone.
"""

import hashlib
import json
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from PIL import Image

from sft_app.config.slots import TARGET, build_function
from sft_app.data.conversation import BadRow, SkippedRow
from sft_app.data.images.files import png_bytes
from sft_app.data.notices import DROPPED_BY_TRANSFORM
from sft_app.data.readers.reading import Batch
from sft_app.data.values import Cell, Number, as_record, check_nesting, plain_value, require_readable
from sft_app.errors import InputError

KEY = "data.transform"
_SHOWN_FRAMES = 5
_PLAIN_TYPES = (str, Cell, int, bool, bytes, type(None))


def output_name(source: str) -> str:
    """The entry of a run's identity that holds the hash of a source's transformed rows."""
    return f"{KEY}'s rows for source '{source}'"


@dataclass(frozen=True)
class Transform:
    """`slot` is `config.data.transform`. Nothing is imported until the function is needed.

    `recorded` is an identity that holds its output's hashes, such as rank 0's or a saved run's: where that output is
    cached, the function is not needed. With a `refusal`, needing it is an error with that message.
    """

    slot: Mapping[str, Any]
    recorded: Mapping[str, str] = field(default_factory=dict)
    refusal: str | None = None

    def __bool__(self) -> bool:
        return bool(self.slot) and self.slot.get(TARGET, "") is not None

    @cached_property
    def function(self) -> Callable[[Any], Any]:
        if self.refusal:
            raise InputError(self.refusal)
        return build_function(KEY, self.slot)

    def apply(self, batch: Batch, file_names: Sequence[str]) -> tuple[Batch, bytes]:
        """The batch with its rows transformed, each in its old place, and a hash for each row."""
        rows, hashes = [], []
        for row in batch.rows:
            spellings: list[str] = []
            value: Any
            try:
                value = self._transformed(as_record(row.value), f"{file_names[batch.file]}:{row.line}", spellings)
                content = ascii((value, spellings))
            except (BadRow, SkippedRow) as outcome:
                value, content = outcome, type(outcome).__name__
            rows.append(row._replace(value=value))
            hashes.append(hashlib.blake2b(content.encode(), digest_size=16).digest())
        return replace(batch, rows=rows), b"".join(hashes)

    def _transformed(self, record: dict[str, Any], place: str, spellings: list[str]) -> Any:
        function, subject = self.function, f"{place}: {KEY} ({self.slot[TARGET]})"
        columns = dict(record)  # before the function can change them
        try:
            result = function(record)
        except (Exception, SystemExit) as error:  # the user's code may fail in any way
            frames = "".join(traceback.format_tb(error.__traceback__)[1 : 1 + _SHOWN_FRAMES])
            raise InputError(
                f"{subject} raised {type(error).__name__}: {error}\n{frames}"
                f"The row's columns: {str([*columns])[:300]}. "
                "Fix the function, or have it return None to drop such a row."
            ) from error
        if result is None:
            raise SkippedRow(DROPPED_BY_TRANSFORM)
        require_readable(columns, columns)  # the function may have used any
        if not isinstance(result, Mapping):
            raise InputError(f"{subject} returned a {type(result).__name__}. Return one dict, or None to drop the row.")
        try:
            plain = _plain(result, spellings)
        except (TypeError, RecursionError) as error:
            raise InputError(f"{subject} returned a row that JSON cannot hold: {error}. Convert it.") from error
        check_nesting(plain)
        return plain


def _plain(value: Any, spellings: list[str]) -> Any:
    """Converts a value to JSON's types, so that its `ascii` form can be hashed. `spellings` gets its floats' text."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, spellings) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, spellings) for item in value]
    if isinstance(value, Image.Image):
        return png_bytes(value)
    if isinstance(value, Number):
        spellings.append(value.text)
        return value
    if isinstance(value, float):
        return _plain(Number(repr(float(value))), spellings) if math.isfinite(value) else None
    return _plain(json.loads(json.dumps(value, default=plain_value)), spellings)
