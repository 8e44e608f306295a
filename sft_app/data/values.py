"""The values in a row: JSON and table cells, read without changing their text, and the limits on a record."""

import ast
import datetime
import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from sft_app.data.conversation import BadRow, SkippedRow

MAX_RECORD_CHARS = 8 * 2**20
MAX_NESTING = 64
MAX_MESSAGES = 5000
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARS // 2**20} MiB"
TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep"
# Matches a cell that is blank, or looks like a boolean, a number, a list or an object.
_MAY_BE_A_VALUE = re.compile(r"\s*+(|true|false|[-+$€£.,]*\d[-+\d.,e%€ ]{0,38}|[\[{].*[\]}])\s*+", re.I | re.DOTALL)


class Row(NamedTuple):
    line: int
    value: Any  # a record; a str of JSON that a worker will parse; a BadRow; or a SkippedRow
    size: int


class Number(float):
    """A float that remembers its spelling, so that an answer of 1.10 or 1e3 stays that text."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __reduce__(self) -> tuple[type["Number"], tuple[str]]:
        return Number, (self.text,)


class Cell(str):
    """The text of a table cell that may stand for a number, boolean or list. A workbook also gives the `number`."""

    number: float | None = None


class UnreadableCell(str):
    """A workbook cell with no usable value. It makes its row a bad row only if its column is used."""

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


# pandas writes NaN for a missing value.
DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None, strict=False)


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON: {error.msg} (column {error.colno})") from None
    except ValueError:
        raise BadRow("a number has too many digits; write it as a string") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def as_record(value: Any) -> dict[str, Any]:
    """Parses a `Row`'s value into a dict of columns, or raises the error that the row holds."""
    if isinstance(value, BadRow | SkippedRow):
        raise value
    record = parse_json(value) if isinstance(value, str) else value
    if isinstance(record, list):
        return {"messages": record}
    if not isinstance(record, dict):
        raise BadRow("the record is not an object with columns")
    return record


def plain_value(value: Any) -> Any:
    """The `default` for `json.dumps` of a row that the user's code made."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal):
        return str(value)  # as from a Parquet file
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [item for nest in containers for item in (nest.values() if isinstance(nest, dict) else nest)]
    raise BadRow(TOO_DEEP)


def structured(value: Any, what: str) -> Any:
    """A list or object, which a CSV cell or a JSON string may hold as text. Blank text is None."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BadRow as error:
        try:
            # pandas writes lists to CSV in Python's notation.
            return parse_json(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"{what}: {error}") from None


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, dict | list | bytes):
        kind = "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else "binary data"
        raise BadRow(f"{what} is {kind}, where text is expected")
    return str(value)


def as_flag(value: Any) -> bool | None:
    """True or False as JSON or a spreadsheet spells them; None for anything else."""
    spelling = str(value).strip().lower()
    return True if spelling in ("true", "1", "1.0") else False if spelling in ("false", "0", "0.0") else None


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def brief(value: Any, length: int = 60) -> str:
    """The value as JSON, shortened for a message."""
    text = json.dumps(value[: length + 1] if isinstance(value, str | list) else value, ensure_ascii=False, default=str)
    return text if len(text) <= length else text[:length] + "…"


def normal_name(name: str) -> str:
    return name.strip().lower()
