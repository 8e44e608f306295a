"""Parquet and Arrow files, a batch at a time."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from sft_app.data.conversation import BadRow
from sft_app.data.values import MAX_RECORD_CHARS, TOO_LARGE, Row, parse_json

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_ROWS = 256


def arrow_rows(raw: BinaryIO, magic: bytes) -> Iterator[Row]:
    number = 0
    for batch in _batches(raw, magic):
        nested = [field for field in batch.schema if field.type.num_fields or isinstance(field.type, pa.JsonType)]
        for start in range(0, len(batch), _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS)
            size = part.nbytes
            for offset, record in enumerate(part.to_pylist()):
                number += 1
                try:
                    # Images have a limit of their own.
                    if size > MAX_RECORD_CHARS and part.slice(offset, 1).nbytes - _binary(record) > MAX_RECORD_CHARS:
                        raise BadRow(TOO_LARGE)
                    record.update({field.name: _as_written(record[field.name], field.type) for field in nested})
                except BadRow as error:
                    yield Row(number, error, 0)
                else:
                    yield Row(number, record, size // len(part))


def _binary(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_binary, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else 0


def _batches(raw: BinaryIO, magic: bytes) -> Iterator[Any]:
    if magic.startswith(PARQUET):
        from pyarrow import parquet

        yield from parquet.ParquetFile(raw).iter_batches(_BATCH_ROWS, use_threads=False)
    elif magic.startswith(ARROW_FILE):
        reader = pa.ipc.open_file(raw)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(raw)


def _as_written(value: Any, kind: Any) -> Any:
    """Converts an Arrow value to JSON's types, without the null fields that a struct has for other rows' keys."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _as_written(value[field.name], field.type) for field in present}
    if pa.types.is_map(kind):
        return {str(key): _as_written(item, kind.item_type) for key, item in value}
    if isinstance(kind, pa.JsonType):
        return parse_json(value)
    if isinstance(value, list):
        item_kind = kind.value_type
        plain = pa.types.is_integer(item_kind) or pa.types.is_string(item_kind)
        return value if plain else [_as_written(item, item_kind) for item in value]
    # Dates and decimals become text, since a template may write the value as JSON.
    return value if isinstance(value, str | int | float | bytes) else json.loads(json.dumps(value, default=str))
