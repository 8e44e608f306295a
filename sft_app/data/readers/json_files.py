"""JSON Lines and JSON documents, told apart by content, and both read as a stream."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from sft_app.data.conversation import BadRow
from sft_app.data.values import DECODER, MAX_RECORD_CHARS, TOO_DEEP, TOO_LARGE, Row, check_nesting, parse_json
from sft_app.errors import InputError

_BLOCK = 2**20
# Files that were joined end to end carry a byte order mark in the middle; DOS tools end with Ctrl-Z.
_BLANK = " \t\r\n\ufeff\x1a"
_BETWEEN_RECORDS = re.compile(f"[{_BLANK},]*")
_WRAPPER = re.compile(
    r'\{\s*"(?:data|rows|records|examples|instances|items|train)"\s*:\s*\[(?=\s*\{\s*"(?!role"|from"))'
)


def json_rows(text: TextIO, name: str) -> Iterator[Row]:
    start = [row.value for _, row in zip(range(3), _lines(text), strict=False)]
    text.seek(0)
    return _lines(text) if _is_line_by_line(start) else _Document(text, name).rows()


def _lines(text: TextIO) -> Iterator[Row]:
    number = 0
    while line := text.readline(MAX_RECORD_CHARS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARS:
            yield Row(number, BadRow(TOO_LARGE), 0)
            while line and line[-1] not in "\r\n":
                line = text.readline(_BLOCK)
        elif line := line.lstrip("\ufeff").rstrip(_BLANK):
            yield Row(number, line, len(line))


def _is_line_by_line(start: list[Any]) -> bool:
    """Whether the file is JSON Lines, judging by its first three lines, any of which may be corrupt."""
    if len(start) < 2:
        return False
    if isinstance(start[0], BadRow):
        return True
    first = start[0].lstrip()
    if first.startswith("["):
        return _is_whole_value(first)
    # Inside a document, a line that is a whole value would be indented, or end in a comma.
    unindented = [line for line in start[1:] if isinstance(line, str) and line.startswith("{")]
    return not first.startswith("{") or any(map(_is_whole_value, [first, *unindented]))


def _is_whole_value(line: str) -> bool:
    try:
        return isinstance(parse_json(line), dict | list)
    except BadRow:
        return False


class _Document:
    """An array of records, an object that wraps one, or records one after another."""

    def __init__(self, text: TextIO, name: str) -> None:
        self.text, self.name = text, name
        self.buffer, self.position, self.line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        while self._peek():
            wrapper = _WRAPPER.match(self.buffer, self.position)
            if wrapper or self._peek() == "[":
                self._advance(wrapper.end() if wrapper else self.position + 1)
                while self._peek() not in ("]", ""):
                    yield self._value()
                self._expect("]")
                if wrapper:
                    self._expect("}")
            else:
                yield self._value()

    def _peek(self) -> str:
        """Move to the next value or bracket, and return its first character."""
        while True:
            gap = _BETWEEN_RECORDS.match(self.buffer, self.position)
            self._advance(gap.end() if gap else self.position)
            if len(self.buffer) - self.position > 4096 or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _expect(self, bracket: str) -> None:
        if self._peek() != bracket:
            raise self._fatal(self.line, f"expected {bracket} here; the file is cut short, or holds more than records")
        self._advance(self.position + 1)

    def _value(self) -> Row:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
                break
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if ran_out and len(self.buffer) - self.position > MAX_RECORD_CHARS:
                    raise self._fatal(self.line, TOO_LARGE) from None
                if not (ran_out and self._read_more()):
                    line = self.line + self.buffer.count("\n", self.position, error.pos)
                    raise self._fatal(line, f"not valid JSON: {error.msg}") from None
            except RecursionError:
                raise self._fatal(self.line, TOO_DEEP) from None
            except ValueError:
                raise self._fatal(self.line, "a number has too many digits") from None
        row = Row(self.line, value, end - self.position)
        self._advance(end)
        try:
            check_nesting(value)
            if row.size > MAX_RECORD_CHARS:
                raise BadRow(TOO_LARGE)
        except BadRow as error:
            return Row(row.line, error, 0)
        # A str in a Row stands for JSON that is still to be parsed.
        return row._replace(value=json.dumps(value)) if isinstance(value, str) else row

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        block = self.text.read(_BLOCK)
        if block:
            self.buffer, self.position = self.buffer[self.position :] + block, 0
        return bool(block)

    def _fatal(self, line: int, cause: str) -> InputError:
        return InputError(
            f"{self.name}:{line}: {cause}. A JSON document cannot be read past such a fault: "
            "repair it, or save the data with one record per line."
        )
