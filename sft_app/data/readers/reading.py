"""A source's records, numbered and gathered into batches for the workers."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from sft_app.data.conversation import BadRow
from sft_app.data.readers.arrow_files import ARROW_FILE, ARROW_STREAM, PARQUET, arrow_rows
from sft_app.data.readers.csv_files import csv_rows, is_table
from sft_app.data.readers.excel_files import ZIP, excel_rows
from sft_app.data.readers.json_files import json_rows
from sft_app.data.readers.python_files import python_rows
from sft_app.data.records.expressions import RowExpressions
from sft_app.data.records.forms import known_columns
from sft_app.data.sources.files import Source
from sft_app.data.sources.folders import format_suffix
from sft_app.data.sources.text_files import open_bytes, open_text
from sft_app.data.values import MAX_RECORD_CHARS, TOO_LARGE, Row
from sft_app.errors import CommandError, InputError
from sft_app.notices import Notice, warning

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
    """Reads a source in batches. Set `any_column` if the rows go to user code, which may use columns of any name."""
    record, bytes_before = 1, 0
    seen_functions: set[str] = set()
    columns = known_columns(source.options.columns) | RowExpressions(source.options, source.key).columns
    for number, (name, path) in enumerate(source.files.items()):
        notices: list[Notice] = []
        first_record = record
        try:
            with open_bytes(path) as (raw, stream):
                if source.options.kind == "python":
                    rows = python_rows(path, source.relative_name(path), seen_functions, notices)
                else:
                    rows = _file_rows(stream, name, source, columns, notices, any_column)
                batch, size = [], 0
                for row in rows:
                    batch.append(row)
                    size += row.size
                    if size >= BATCH_CHARS or len(batch) >= _BATCH_ROWS:
                        yield Batch(number, record, batch, notices.copy(), bytes_before + raw.tell())
                        notices.clear()
                        record, batch, size = record + len(batch), [], 0
            bytes_before += path.stat().st_size
        except CommandError:
            raise
        except UnicodeError as error:
            raise InputError(f"{name} cannot be read as text ({error}). Set {source.key}.encoding.") from error
        except Exception as error:  # each decompressor raises different errors
            raise InputError(f"{name} is corrupt or cut short ({error}). Copy or export it again.") from error
        if not batch and record == first_record and source.options.kind != "python":
            notices.append(warning("empty_file", "it is empty, with no rows"))
        if batch or notices:
            yield Batch(number, record, batch, notices, bytes_before)
            record += len(batch)


def _file_rows(
    stream: BinaryIO, name: str, source: Source, columns: Set[str], notices: list[Notice], any_column: bool
) -> Iterator[Row]:
    """Content decides the format, since suffixes are often wrong. The name only settles what content cannot."""
    magic = stream.read(64)
    stream.seek(0)
    read_table = partial(csv_rows, name=name, known_columns=columns, notices=notices, any_column=any_column)
    if magic.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
        yield from arrow_rows(stream, magic)
    elif magic.startswith(ZIP):
        yield from excel_rows(stream, name, source, columns, notices, read_table)
    elif magic.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    elif magic:
        fix = f"set {source.key}.encoding, or save the file as UTF-8"
        with open_text(stream, name, notices, source.options.encoding, fix) as text:
            head, suffix = text.read(2**16), format_suffix(name)
            text.seek(0)
            starts_as_json = re.match(r'\s*(\{\s*"|\[\s*[{\[\]])', head)
            if starts_as_json or (suffix in ("jsonl", "json", "ndjson") and re.search(r"(?m)^\s*[{\[]", head)):
                yield from json_rows(text, name)
            elif suffix == "txt" and not is_table(head, columns, any_column):
                yield from _plain_text(text.read(MAX_RECORD_CHARS + 1), notices)
            else:
                yield from read_table(text)


def _plain_text(text: str, notices: list[Notice]) -> Iterator[Row]:
    if text.strip():
        notices.append(warning("plain_text", "read as raw text, with each whole file as one sample"))
        is_large = len(text) > MAX_RECORD_CHARS
        yield Row(1, BadRow(TOO_LARGE) if is_large else {"text": text.replace("\r\n", "\n").strip("\n\x1a")}, len(text))
