"""The cells of a table that are more than text."""

import re
from collections.abc import Iterable
from typing import Any

from sft_app.data.records.conversation import BadRow

# Blank, a flag, anything like a number, or a list or an object.
_MAY_BE_A_VALUE = re.compile(r"\s*+(|true|false|[-+$€£.,]*\d[-+\d.,e%€ ]{0,38}|[\[{].*[\]}])\s*+", re.I | re.DOTALL)


class Cell(str):
    """A table has no types, so this text may stand for another JSON value. A workbook says which `number` it shows."""

    number: float | None = None


class UnreadableCell(str):
    """It fails its row only if its column is used."""

    cause = ""


def as_cell(text: str) -> str:
    return Cell(text) if _MAY_BE_A_VALUE.fullmatch(text) else text


def shown_number(text: str, number: float) -> Cell:
    cell = Cell(text)
    cell.number = number
    return cell


def unreadable(text: str, cause: str) -> UnreadableCell:
    cell = UnreadableCell(text)
    cell.cause = cause
    return cell


def require_readable(row: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if isinstance(cell := row.get(name), UnreadableCell):
            raise BadRow(f"the cell in column '{name}' {cell.cause}")
