"""Delimited text. The header is the row that names known columns; every cell stays the text it is."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Set
from itertools import islice
from typing import Any, NamedTuple, TextIO

from sft_app.data.conversation import BadRow
from sft_app.data.values import MAX_RECORD_CHARS, TOO_LARGE, Row, as_cell, normal_name
from sft_app.errors import InputError
from sft_app.notices import Notice

_DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 30
_HEAD_CHARS = 2**20


class _Header(NamedTuple):
    known: int  # how many of the names are known columns
    line: int
    delimiter: str
    cells: list[str]


def csv_rows(
    text: TextIO, name: str, known_columns: Set[str], notices: list[Notice], *, any_column: bool = False
) -> Iterator[Row]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    head = text.read(_HEAD_CHARS)
    header = _find_header(head, known_columns, any_column)
    if header is None:
        return
    names = [cell.strip() for cell in header.cells]
    used = [normal_name(column) for column in names if normal_name(column) in known_columns]
    if any_column:
        used = [column for column in names if column]
    if repeated := [column for column in used if used.count(column) > 1]:
        raise InputError(f"{name}:{header.line}: two columns are named '{repeated[0]}'. Rename one of them.")
    if "".join(islice(io.StringIO(head, newline=""), header.line - 1)).strip(_DELIMITERS + " \r\n"):
        found = f"the header is on line {header.line}, and the lines above it are left out"
        notices.append(Notice("lines_above_header", found))

    dialect: dict[str, Any] = {"delimiter": header.delimiter, "strict": True}
    dialect["skipinitialspace"] = _pads_delimiters(head, header)
    # Where every line ends in CRLF, those inside cells come from the same conversion, and are no part of the text.
    windows = not re.search(r"(?<!\r)\n", head)
    if header.delimiter == "\t" and not _parses(_body(text, header.line, windows, name), dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # many programs write TSV with no quoting at all

    reader = csv.reader(_body(text, header.line, windows, name), **dialect)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and [cell.strip("\ufeff ") for cell in cells] != names:
                yield _row(line, names, cells, header)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = TOO_LARGE if "field limit" in str(error) else f"a quoted cell does not end properly ({error})"
        raise InputError(
            f"{name}:{line}: {cause}. The rows after it cannot be told apart. "
            'Inside a quoted cell, write each quote twice: "a ""b"" c".'
        ) from None


def is_table(head: str, known_columns: Set[str], any_column: bool) -> bool:
    """Whether a .txt file that starts with `head` is a table, and not prose."""
    header = _find_header(head, known_columns, any_column)
    if header is None or len(header.cells) < 2:
        return bool(header and header.known and header.line == 1)
    rows = csv.reader(islice(io.StringIO(head, newline=""), header.line - 1, None), delimiter=header.delimiter)
    widths = [len(cells) for cells in islice(filter(None, rows), 3)]
    is_even = len(widths) > 1 and set(widths) == {len(header.cells)}
    return header.known > 1 or (is_even and bool(header.known or any_column or header.delimiter == "\t"))


def _find_header(head: str, known_columns: Set[str], any_column: bool) -> _Header | None:
    candidates = []
    for line, content in enumerate(islice(io.StringIO(head, newline=""), _HEADER_SEARCH_LINES), 1):
        if content.strip(_DELIMITERS + ' "\r\n'):
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([content], delimiter=delimiter, skipinitialspace=True))
                known = len({normal_name(cell) for cell in cells} & known_columns)
                candidates.append(_Header(known, line, delimiter, cells))
    if not candidates:
        return None
    best = max(candidates, key=lambda header: (min(header.known, 2), -header.line, len(header.cells)))
    if any_column:
        # The header may name no known column while a cell below says "user", so only a wider line replaces the first.
        first = max(candidates, key=lambda header: (-header.line, min(header.known, 2), len(header.cells)))
        return best if best.known > 1 and sum(map(bool, best.cells)) > sum(map(bool, first.cells)) else first
    if best.known:
        return best
    # No name is known. The rows will say so, and list the likeliest header.
    return max(candidates, key=lambda header: (sum(map(bool, header.cells)) > 1, -header.line, len(header.cells)))


def _pads_delimiters(head: str, header: _Header) -> bool:
    """Whether the file is typed as `a, b`: in the header and in the first row alike."""
    lines = [line for line in islice(io.StringIO(head, newline=""), header.line - 1, None) if line.strip()][:2]
    # A quoted cell says nothing either way, since a space before its quote would break other readers.
    unquoted = [re.sub(r'"[^"]*"?', '"', line) for line in lines]
    after_delimiter = [line.partition(header.delimiter)[2][:1] for line in unquoted]
    return after_delimiter[0] == " " and after_delimiter[-1] in ("", " ", '"')


def _body(text: TextIO, header_line: int, windows: bool, name: str) -> Iterator[str]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise InputError(f"{name}:{number}: {TOO_LARGE}. Remove the row.")
        if number > header_line and line != "\x1a":
            yield line.rstrip("\r\n") + "\n" if windows else line


def _parses(lines: Iterable[str], dialect: dict[str, Any]) -> bool:
    try:
        for _ in csv.reader(lines, **dialect):
            pass
    except csv.Error:
        return False
    return True


def _row(line: int, names: list[str], cells: list[str], header: _Header) -> Row:
    size = sum(map(len, cells))
    width = max(number for number, name in enumerate(names, 1) if name)
    if any(cell.strip() for cell in cells[width:]):
        cause = (
            f"the row has more cells than the header's {width}; put quotes around a cell that holds "
            f"{header.delimiter!r}, or remove line {header.line} if it is a title"
        )
        return Row(line, BadRow(cause), 0)
    if size > MAX_RECORD_CHARS:
        return Row(line, BadRow(TOO_LARGE), 0)
    padded = cells + [""] * (width - len(cells))
    return Row(line, {name: as_cell(cell) for name, cell in zip(names, padded, strict=False) if name}, size)
