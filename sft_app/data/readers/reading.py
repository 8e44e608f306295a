"""A source's records, numbered and gathered into batches for the workers."""

import re
import zlib
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa

from sft_app.data.readers.arrow_files import ARROW_FILE, ARROW_STREAM, PARQUET, arrow_rows
from sft_app.data.readers.csv_files import csv_rows
from sft_app.data.readers.json_files import json_rows
from sft_app.data.readers.python_files import python_rows
from sft_app.data.readers.text_files import open_text
from sft_app.data.readers.values import Row
from sft_app.data.records.forms import known_columns
from sft_app.data.sources.files import Source
from sft_app.errors import InputError
from sft_app.notices import Notice

# Small enough that the workers finish together, large enough that handing a batch over costs little.
BATCH_CHARS = 2**17
_BATCH_ROWS = 1000


@dataclass
class Batch:
    file: int
    first_record: int
    rows: list[Row]
    notices: list[Notice]  # about the file
    bytes_done: int  # of the whole source, once this batch is done


def read_batches(source: Source, *, any_column: bool = False) -> Iterator[Batch]:
    """`any_column` says that the rows go to a transform, which may use columns of any name."""
    record, bytes_before = 1, 0
    seen_functions: set[str] = set()
    for number, (name, path) in enumerate(source.files.items()):
        notices: list[Notice] = []
        try:
            with path.open("rb") as raw:
                if source.options.kind == "python":
                    rows = python_rows(path, source.relative_name(path), seen_functions, notices)
                else:
                    rows = _file_rows(raw, name, known_columns(source.options.columns), notices, any_column)
                batch, size = [], 0
                for row in rows:
                    batch.append(row)
                    size += row.size
                    if size >= BATCH_CHARS or len(batch) >= _BATCH_ROWS:
                        yield Batch(number, record, batch, [], bytes_before + raw.tell())
                        record, batch, size = record + len(batch), [], 0
            bytes_before += path.stat().st_size
        except (OSError, EOFError, zlib.error, ValueError, OverflowError, pa.ArrowException) as error:
            raise InputError(f"{name} is corrupt or cut short ({error}). Copy or export it again.") from error
        if batch or notices:
            yield Batch(number, record, batch, notices, bytes_before)
            record += len(batch)


def _file_rows(raw: BinaryIO, name: str, columns: Set[str], notices: list[Notice], any_column: bool) -> Iterator[Row]:
    """Content decides the format, since suffixes are often wrong. The name only settles what content cannot."""
    magic = raw.read(64)
    raw.seek(0)
    if magic.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
        yield from arrow_rows(raw, magic)
        return
    if magic.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    with open_text(raw, name, notices) as text:
        head = text.read(2**16)
        text.seek(0)
        starts_as_json = re.match(r'\s*(\{\s*"|\[\s*[{\[\]])', head)
        named_json = re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name, re.IGNORECASE) and re.search(r"(?m)^\s*[{\[]", head)
        if starts_as_json or named_json:
            yield from json_rows(text, name)
        else:
            yield from csv_rows(text, name, columns, notices, any_column=any_column)
