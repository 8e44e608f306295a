"""One sheet of a workbook, as Excel shows it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.etree.ElementTree import iterparse

from sft_app.data.readers.number_formats import UnknownFormatError, shown
from sft_app.data.values import shown_number, unreadable

_NOT_CALCULATED = "has a formula with no saved result; open the workbook in Excel, and save it again"


@dataclass
class Sheet:
    rows: list[list[str]] = field(default_factory=list)
    hidden: set[int] = field(default_factory=set)  # numbers of rows, from 1
    has_formats: bool = False  # some cell shows other text than the value that it holds


def read_sheet(worksheet: Any) -> Sheet:
    from openpyxl.utils import range_boundaries

    sheet = Sheet()
    worksheet.reset_dimensions()  # some programs declare too small a sheet
    for cells in worksheet.iter_rows():
        sheet.rows.append([_text(cell) for cell in cells])
        sheet.has_formats |= any(map(_is_formatted, cells, sheet.rows[-1]))

    def put(row: int, column: int, text: str) -> None:
        cells = sheet.rows[row - 1]
        cells += [""] * (column - len(cells))
        cells[column - 1] = text

    number = 0
    for tag, element in _elements(worksheet):
        if tag == "row":
            number = int(element.get("r", number + 1))
            if element.get("hidden") in ("1", "true"):
                sheet.hidden.add(number)
            for column, cell in enumerate(element, 1):
                if cell.find("{*}f") is not None and not cell.findtext("{*}v") and cell.get("t") != "str":
                    column = range_boundaries(cell.get("r"))[0] if cell.get("r") else column
                    put(number, column, unreadable("#FORMULA", _NOT_CALCULATED))
            element.clear()
        elif tag == "mergeCell":  # one that spans rows belongs to each of them
            column, top, _, bottom = range_boundaries(element.get("ref"))
            for row in range(top + 1, min(bottom, len(sheet.rows)) + 1):
                if any(sheet.rows[row - 1]) and len(sheet.rows[top - 1]) >= column:
                    put(row, column, sheet.rows[top - 1][column - 1])
    return sheet


def _elements(worksheet: Any) -> Iterator[tuple[str, Any]]:
    """Streams the sheet's XML, since openpyxl's read-only mode does not report hidden rows or merged cells."""
    with worksheet._get_source() as source:
        yield from ((element.tag.rpartition("}")[2], element) for _, element in iterparse(source))


def _is_formatted(cell: Any, text: str) -> bool:
    return cell.value is not None and cell.data_type in "nd" and str(cell.value).removesuffix(" 00:00:00") != text


def _text(cell: Any) -> str:
    if (value := cell.value) is None:
        return ""
    if cell.data_type == "e":
        return unreadable(value, f"shows the error {value}")
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    try:
        text = shown(value, cell.number_format)
    except UnknownFormatError:
        cause = f"has the number format {cell.number_format}, which is not supported; save the sheet as CSV UTF-8"
        return unreadable(str(value), cause)
    return shown_number(text, value) if isinstance(value, int | float) else text
