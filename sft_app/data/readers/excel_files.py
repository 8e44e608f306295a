"""Excel workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
import warnings
from collections.abc import Callable, Iterator, Set
from typing import BinaryIO, TextIO

from sft_app.config.data import ALL_SHEETS
from sft_app.data.conversation import SkippedRow
from sft_app.data.notices import HIDDEN_ROW, NUMBER_FORMATS
from sft_app.data.readers.sheets import Sheet, read_sheet
from sft_app.data.sources.files import VALIDATION_SOURCE, Source
from sft_app.data.values import Cell, Row, UnreadableCell, normal_name
from sft_app.errors import InputError
from sft_app.notices import Notice

ZIP = b"PK\x03\x04"


def excel_rows(
    stream: BinaryIO,
    name: str,
    source: Source,
    known_columns: Set[str],
    notices: list[Notice],
    read_table: Callable[[TextIO], Iterator[Row]],
) -> Iterator[Row]:
    import openpyxl

    options, key = source.options, source.key
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            sheets = {worksheet.title: read_sheet(worksheet) for worksheet in book.worksheets}
    except Exception as error:  # zipfile, the XML parser and openpyxl share no narrower base
        raise InputError(
            f"{name} is an archive, or a corrupt workbook ({error}). Unpack it, or save it again."
        ) from None
    sheets = {title: sheet for title, sheet in sheets.items() if any(map(any, sheet.rows))}
    visible = [title for title in sheets if book[title].sheet_state == "visible"] or list(sheets)
    tables = [title for title in visible if _is_table(sheets[title], known_columns)] or visible
    named = [title for title in sheets if normal_name(title) == normal_name(options.sheet or "")]
    # Validation data is read with the training data's options, and may be a workbook with other sheets.
    if options.sheet not in (None, ALL_SHEETS) and not named and source.name != VALIDATION_SOURCE:
        raise InputError(f"{name} has no rows on a sheet '{options.sheet}'. Set {key}.sheet to one of {[*sheets]}.")
    if len(tables := named or tables) > 1 and options.sheet != ALL_SHEETS:
        raise InputError(
            f"{name} has rows on the sheets {tables}. Choose one with {key}.sheet=NAME, "
            f"or all with '{key}.sheet={ALL_SHEETS}'."
        )
    if others := [title for title in sheets if title not in tables]:
        text = f"only the sheet {', '.join(map(repr, tables))} is read. For another, set {key}.sheet"
        notices.append(Notice("other_sheets", text, example=", ".join(others)))
    for title in tables:
        sheet = sheets[title]
        notices += [NUMBER_FORMATS] * sheet.has_formats
        for row in _rows(sheet, read_table):
            if row.line not in sheet.hidden or options.hidden_rows == "keep":
                yield row
            elif options.hidden_rows == "skip":
                yield Row(row.line, SkippedRow(HIDDEN_ROW), 0)
            else:
                raise InputError(
                    f"{name}:{row.line}: this row of the sheet '{title}' is hidden, by hand or by a filter. "
                    f"Set {key}.hidden_rows=skip to leave such rows out, or {key}.hidden_rows=keep to train on them."
                )


def _is_table(sheet: Sheet, known_columns: Set[str]) -> bool:
    """Whether the sheet holds rows of data. A sheet of notes has a single column, with no known name."""
    filled = [[cell for cell in cells if cell] for cells in sheet.rows if any(cells)]
    return any(len(cells) > 1 for cells in filled) or any(normal_name(cells[0]) in known_columns for cells in filled)


def _rows(sheet: Sheet, read_table: Callable[[TextIO], Iterator[Row]]) -> Iterator[Row]:
    table, numbers, line = io.StringIO(newline=""), {}, 1
    writer = csv.writer(table, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for number, cells in enumerate(sheet.rows, 1):
        writer.writerow(cells)
        numbers[line], line = number, line + 1 + sum(cell.count("\n") + cell.count("\r") for cell in cells)
    table.seek(0)
    for row in read_table(table):
        number, record = numbers[row.line], row.value
        if isinstance(record, dict):  # restore the cells' numbers and errors, which CSV text loses
            in_order = iter(sheet.rows[number - 1])
            for name, text in record.items():
                if text and isinstance(cell := next((c for c in in_order if c == text), text), Cell | UnreadableCell):
                    record[name] = cell
        yield row._replace(line=number)
