"""Excel workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
from collections.abc import Callable, Iterator
from datetime import datetime, time
from typing import Any, BinaryIO, TextIO

from sft_app.data.readers.values import Row
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

ZIP = b"PK\x03\x04"


def excel_rows(
    stream: BinaryIO, name: str, notices: list[Notice], read_table: Callable[[TextIO], Iterator[Row]]
) -> Iterator[Row]:
    """Of the first visible sheet that is not empty."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        filled = [sheet for sheet in book.worksheets if any(any(row) for row in _values(sheet))]
    except Exception as error:  # zipfile, the XML parser and openpyxl share no narrower base
        raise InputError(
            f"{name} is an archive, or a corrupt workbook ({error}). Unpack it, or save it again."
        ) from None
    if not filled:
        return
    sheet, *others = sorted(filled, key=lambda sheet: sheet.sheet_state != "visible")
    if others:
        text = f"only the sheet '{sheet.title}' is read. Save each other sheet as a file of its own"
        notices.append(warning("other_sheets", text, ", ".join(other.title for other in others)))
    table, numbers, line = io.StringIO(newline=""), {}, 1
    writer = csv.writer(table, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for number, cells in enumerate(_values(sheet), 1):
        writer.writerow(cells)
        numbers[line], line = number, line + 1 + sum(cell.count("\n") for cell in cells)
    table.seek(0)
    yield from (row._replace(line=numbers.get(row.line, row.line)) for row in read_table(table))


def _values(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs declare too small a sheet
    return ([_text(value) for value in row] for row in sheet.iter_rows(values_only=True))


def _text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")
