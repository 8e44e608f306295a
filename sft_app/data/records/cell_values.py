"""Table cells in `filter` and `format`. A cell prints as it is spelled, and computes like the same JSON value."""

import operator
import re
from collections.abc import Callable
from typing import Any

from sft_app.data.conversation import BadRow
from sft_app.data.values import Cell, structured

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_FLAGS = {"true": True, "false": False}
_LONGEST_NUMBER = 40


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Scalar", other: Any) -> Any:
        value = _value(other)
        if isinstance(other, str) and (isinstance(value, str) or isinstance(self.value, str)):
            return compare(str(self), str(other))
        return compare(self.value, value)

    return method


def _arithmetic(operate: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Scalar", other: Any) -> Any:
        if operate is operator.add and isinstance(other, str) and not (self.is_number and _is_number(other)):
            return f"{other}{self}" if reflected else f"{self}{other}"
        if reflected and operate is operator.mod and isinstance(other, str) and not _is_number(other):
            return str(other) % ((self,) if "%s" in other else self.value)  # a format, as in '%.2f' % price
        return operate(_value(other), self.number) if reflected else operate(self.number, _value(other))

    return method


class Scalar(str):
    """A cell that compares and computes as its `value`. It is still a str, since a title may well be `1984`."""

    value: Any  # a number, a boolean, None for a blank cell, or text such as 1,5 that may mean several numbers

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __hash__ = str.__hash__

    @property
    def is_number(self) -> bool:
        return isinstance(self.value, int | float)

    @property
    def number(self) -> Any:
        if not self.is_number:
            raise ValueError(f"the cell {str(self)!r} is not a plain number")
        return self.value

    def __bool__(self) -> bool:
        return bool(re.search("[1-9]", self) if isinstance(self.value, str) else self.value)

    def __neg__(self) -> Any:
        return -self.number

    def __index__(self) -> int:
        return operator.index(self.number)

    def __float__(self) -> float:
        return float(self.number)

    def __format__(self, spec: str) -> str:
        return format(self.value if spec[-1:] in list("defg%,") else str(self), spec)


class _Spelled:
    text: str

    def __str__(self) -> str:
        return self.text


class SpelledList(_Spelled, list[Any]):
    pass


class SpelledObject(_Spelled, dict[str, Any]):
    pass


def as_value(text: Any, *, any_text: bool = False) -> Any:
    """Wraps a table cell for use in an expression. With `any_text`, any str that spells a number or boolean too."""
    if not isinstance(text, Cell) and not (any_text and isinstance(text, str)):
        return text
    spelling = text.strip().lower() if len(text) < _LONGEST_NUMBER else text
    value: Any
    if isinstance(text, Cell) and text.number is not None:
        value = text.number
    elif spelling in _FLAGS:
        value = _FLAGS[spelling]
    elif len(text) < _LONGEST_NUMBER and _NUMBER.fullmatch(text):
        value = int(text) if spelling.lstrip("+-").isdecimal() else float(text)
    elif not isinstance(text, Cell):
        return text
    elif text.lstrip().startswith(("[", "{")):
        return _container(text)
    else:
        value = str(text) if spelling else None
    scalar = Scalar(text)
    scalar.value = value
    return scalar


def _container(text: str) -> Any:
    try:
        value = structured(text, "a cell")
    except BadRow:
        return text
    container = SpelledList(value) if isinstance(value, list) else SpelledObject(value)
    container.text = str(text)
    return container


def _value(item: Any) -> Any:
    return item.value if isinstance(item, Scalar) else item


def _is_number(value: Any) -> bool:
    return isinstance(value, Scalar) and value.is_number


def plain(value: Any) -> Any:
    """Unwraps cells into plain JSON values. A code with a leading zero, such as 007, stays text."""
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else value
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, Scalar) and re.match(r"0\d", value) else _value(value)
