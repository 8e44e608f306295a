"""`filter` and `format`: sandboxed Jinja over a row's columns. A row's text is never run as a template."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sft_app.config.data import ReadingConfig
from sft_app.data.conversation import BadRow
from sft_app.data.notices import COMPUTED_CELLS
from sft_app.data.records.cell_values import Scalar, SpelledList, SpelledObject, as_value, plain
from sft_app.data.values import Cell, as_text, brief, normal_name
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

_TAGS = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_VALUE_FILTERS = ("abs", "int", "float", "round", "sum", "min", "max", "sort", "tojson")
_VALUE_TESTS = ("none", "true", "false", "boolean", "number", "integer", "float", "string", "sameas")
_PRINTING = (nodes.Output, nodes.TemplateData, nodes.Name, nodes.Const, nodes.Concat)


class _Jinja(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_printed)
        self.filters |= {name: _on_values(self.filters[name]) for name in _VALUE_FILTERS} | {"string": str}
        self.tests |= {name: _on_values(self.tests[name]) for name in _VALUE_TESTS}

    def getitem(self, obj: Any, argument: Any) -> Any:
        is_number_key = isinstance(argument, Scalar) and isinstance(obj, dict) and str(argument) not in obj
        return super().getitem(obj, argument.value if is_number_key else argument)


def _on_values(function: Any) -> Callable[..., Any]:
    return wraps(function)(lambda *arguments, **options: function(*map(plain, arguments), **options))


def _only_prints(node: nodes.Node) -> bool:
    is_column = isinstance(node, nodes.Getitem | nodes.Getattr) and getattr(node.node, "name", "") == "row"
    return is_column or isinstance(node, _PRINTING)


def _printed(value: Any) -> Any:
    if isinstance(value, Scalar | SpelledList | SpelledObject):
        return str(value)
    if isinstance(value, dict | list):
        return json.dumps(plain(value), ensure_ascii=False, default=str)
    return value if isinstance(value, Undefined) else as_text(value, "a column")


class _Columns(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if (plain := normal_name(str(name))) in self:
            return self[plain]
        raise KeyError(name)


class RowExpressions:
    """A source's compiled `filter` and `format`. Each column is a variable, and is also `row["its name"]`."""

    def __init__(self, options: ReadingConfig, key: str) -> None:
        self._key = key
        self._jinja = _Jinja()
        self._computes = False  # the templates do more than print columns
        self._variables: set[str] = set()
        self.columns: set[str] = set()  # all that the expressions read
        self.notices: list[Notice] = []
        self.needs_images = ""  # if the prompt is constant, the error for a row that has no image either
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

    def apply(self, row: dict[str, Any], nulls: list[str], notices: list[Notice]) -> bool:
        """Whether the row is kept. If so, it gets the columns `format.prompt` and `format.response`."""
        columns, keep = dict.fromkeys(nulls) | row, self._filter

        def values_of(*, any_text: bool) -> dict[str, Any]:
            is_read = self.columns.__contains__ if "row" not in self._variables else bool
            return {
                name: as_value(item, any_text=any_text) if is_read(name) else item for name, item in columns.items()
            }

        # `score >= 4` can mean only one thing, also where JSON has the score in quotes.
        if keep and not self._run("filter", lambda given: bool(keep(**given)), values_of(any_text=True)):
            return False
        values = values_of(any_text=False)
        if self._computes and any(isinstance(row.get(name), Cell) for name in self.columns):
            notices.append(COMPUTED_CELLS)
        for role, template in self.templates.items():
            row[f"format.{role}"] = self._run(f"format.{role}", template.render, values)
        return True

    def _template(self, role: str, text: str) -> Any:
        if not self._parse(f"format.{role}", text):
            problem = (
                f"{self._key}.format.{role} reads no column, so every row would get the same. Write {{{{ NAME }}}}."
            )
            if role != "prompt":
                raise InputError(problem)
            self.needs_images = problem
        if "\\n" in _TAGS.sub("", text):
            found = f"{self._key}.format.{role} has a backslash and an n, which would stay two characters."
            fix = r'For a new line, write {{ "\n" }}; for the two characters, {{ "\\n" }}.'
            self.notices.append(warning("literal_newline", f"{found} {fix}"))
        return self._compiled(f"format.{role}", lambda: self._jinja.from_string(text))

    def _parse(self, name: str, text: str) -> set[str]:
        tree = self._compiled(name, lambda: self._jinja.parse(text))
        variables: set[str] = self._compiled(name, lambda: meta.find_undeclared_variables(tree))
        self._variables |= variables
        self.columns |= {normal_name(variable) for variable in variables - {"row"}}
        self._computes |= name != "filter" and not all(map(_only_prints, tree.find_all(nodes.Node)))
        for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
            if isinstance(node.node, nodes.Name) and node.node.name == "row":
                column = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", "get")
                self.columns |= {normal_name(str(column))} - set(dir(dict))
        return variables

    def _compiled(self, name: str, build: Callable[[], Any]) -> Any:
        try:
            return build()
        except TemplateSyntaxError as error:
            raise InputError(f"{self._key}.{name} is not valid Jinja: {error.message}.") from None

    def _run(self, name: str, function: Callable[[dict[str, Any]], Any], values: dict[str, Any]) -> Any:
        given = {word: values[normal_name(word)] for word in self._variables if normal_name(word) in values}
        try:
            return function({"row": _Columns(values)} | given)
        except UndefinedError as error:
            raise BadRow(
                f"{self._key}.{name}: {error}. Columns: {', '.join(values)[:400]}. "
                "If only some rows lack it, write (NAME | default(VALUE))"
            ) from None
        except Exception as error:  # an expression is a program, and can raise anything
            read = ", ".join(f"{column} is {brief(values.get(column), 30)}" for column in sorted(self.columns))
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise BadRow(f"{self._key}.{name} fails on it: {cause} ({read})") from None
