"""`filter` and `format`: sandboxed Jinja over a row's columns. A row's own text is only ever a value."""

import json
import operator
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sft_app.config.data import ReadingConfig
from sft_app.data.readers.values import as_flag, as_text, normal_name
from sft_app.data.records.conversation import BadRow
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_TAGS = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)


def _as_compared(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: str, other: Any) -> Any:
        if isinstance(other, str):
            both_numbers = isinstance(other, _Cell) and _NUMBER.fullmatch(self) and _NUMBER.fullmatch(other)
            return compare(float(self), float(other)) if both_numbers else compare(str(self), str(other))
        return compare(float(self) if _NUMBER.fullmatch(self) else as_flag(self), other)

    return method


class _Cell(str):
    """Text that spells a number or a flag. A filter has to treat a CSV file as it does the same rows in JSON."""

    __slots__ = ()
    __eq__, __ne__ = _as_compared(operator.eq), _as_compared(operator.ne)
    __lt__, __le__ = _as_compared(operator.lt), _as_compared(operator.le)
    __gt__, __ge__ = _as_compared(operator.gt), _as_compared(operator.ge)
    __add__, __sub__ = _as_compared(operator.add), _as_compared(operator.sub)
    __mul__, __truediv__ = _as_compared(operator.mul), _as_compared(operator.truediv)
    __mod__, __hash__ = _as_compared(operator.mod), str.__hash__

    def __bool__(self) -> bool:
        return bool(self != 0)


def _printed(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, Undefined) else as_text(value, "a column")


class _Columns(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if (plain := normal_name(str(name))) in self:
            return self[plain]
        raise KeyError(name)


class RowExpressions:
    """A column is a variable. One whose name is no identifier is `row["its name"]`."""

    def __init__(self, options: ReadingConfig, key: str) -> None:
        self._key = key
        self._jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_printed)
        self._variables: set[str] = set()
        self.columns: set[str] = set()  # all that the expressions read
        self.notices: list[Notice] = []
        self._filter: Callable[..., Any] | None = None
        if options.filter is not None:
            bare = re.sub(r"^\s*\{\{(.*)\}\}\s*$", r"\1", options.filter, flags=re.DOTALL)
            self._parse("filter", f"{{{{ {bare} }}}}")
            self._filter = self._compiled(
                "filter", lambda: self._jinja.compile_expression(bare, undefined_to_none=False)
            )
        self.templates = {role: self._template(role, text) for role, text in asdict(options.format).items() if text}

    def __bool__(self) -> bool:
        return bool(self._filter or self.templates)

    def apply(self, row: dict[str, Any], nulls: list[str]) -> bool:
        """Whether the row is kept. If so, it gets the columns `format.prompt` and `format.response`."""
        values, keep = dict.fromkeys(nulls) | row, self._filter
        if keep and not self._run("filter", lambda given: bool(keep(**given)), _as_cells(values)):
            return False
        for role, template in self.templates.items():
            row[f"format.{role}"] = self._run(f"format.{role}", template.render, values)
        return True

    def _template(self, role: str, text: str) -> Any:
        if not self._parse(f"format.{role}", text):
            raise InputError(
                f"{self._key}.format.{role} reads no column, so every row would get the same. Write {{{{ NAME }}}}."
            )
        if "\\n" in _TAGS.sub("", text):
            found = f"{self._key}.format.{role} has a backslash and an n, which stay two characters."
            self.notices.append(warning("literal_newline", found + ' For a new line, write {{ "\\n" }}.'))
        return self._compiled(f"format.{role}", lambda: self._jinja.from_string(text))

    def _parse(self, name: str, text: str) -> set[str]:
        tree = self._compiled(name, lambda: self._jinja.parse(text))
        variables: set[str] = self._compiled(name, lambda: meta.find_undeclared_variables(tree))
        self._variables |= variables
        self.columns |= {normal_name(own) for own in variables - {"row"}}
        for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
            if isinstance(node.node, nodes.Name) and node.node.name == "row":
                own = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", "get")
                self.columns |= {normal_name(str(own))} - set(dir(dict))
        return variables

    def _compiled(self, name: str, build: Callable[[], Any]) -> Any:
        try:
            return build()
        except TemplateSyntaxError as error:
            raise InputError(f"{self._key}.{name} is not valid Jinja: {error.message}.") from None

    def _run(self, name: str, function: Callable[[dict[str, Any]], Any], values: dict[str, Any]) -> Any:
        given = {own: values[normal_name(own)] for own in self._variables if normal_name(own) in values}
        try:
            return function({"row": _Columns(values)} | given)
        except UndefinedError as error:
            raise BadRow(
                f"{self._key}.{name}: {error}. Columns: {', '.join(values)[:400]}. "
                "If only some rows lack it, write (NAME | default(VALUE))"
            ) from None
        except Exception as error:  # an expression is a program, and can raise anything
            raise BadRow(f"{self._key}.{name} fails on it: {type(error).__name__}: {str(error)[:200]}") from None


def _as_cells(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _Cell(value)
        if isinstance(value, str) and len(value) < 40 and (_NUMBER.fullmatch(value) or as_flag(value) is not None)
        else value
        for name, value in values.items()
    }
