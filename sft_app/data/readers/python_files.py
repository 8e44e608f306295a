"""Samples from Python source: write the function from its docstring, and the docstring from the function."""

import ast
import re
import textwrap
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

from sft_app.data.values import MAX_RECORD_CHARS, Row
from sft_app.notices import Notice

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SURROGATE = re.compile("[\ud800-\udfff]")  # an escape in a docstring can spell one


def python_rows(path: Path, relative_name: str, seen: set[str], notices: list[Notice]) -> Iterator[Row]:
    """`seen` holds the functions of earlier files. A copy is left out, or it could be on both sides of the split."""
    try:
        with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
            source = file.read(MAX_RECORD_CHARS + 1)
            if len(source) > MAX_RECORD_CHARS:
                raise ValueError("too large")
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        notices.append(Notice("unparsed_file", "left out, as too large or not valid for this version of Python"))
        return
    lines = source.split("\n")
    for name, function in _functions(tree.body, ""):
        docstring = ast.get_docstring(function)
        parts = _head_and_body(function, lines) if docstring else None
        if docstring is None or parts is None or _SURROGATE.search(docstring):
            continue
        head, body = parts
        code = _dedent(head + body, function.col_offset)
        if code in seen:
            continue
        seen.add(code)
        signature = _dedent(head, function.col_offset)
        tasks = {
            "function_from_docstring": (
                f"Write this Python function.\n\n{signature}\n{textwrap.indent(docstring, '    ')}",
                code,
            ),
            "docstring_from_function": (f"Write a docstring for this Python function.\n\n{code}", docstring),
        }
        for domain, (prompt, response) in tasks.items():
            record = {"prompt": prompt, "response": response, "task": domain, "file": relative_name}
            yield Row(function.lineno, record | {"id": f"{relative_name}:{name}"}, len(prompt) + len(response))


def _functions(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, _Function]]:
    """Functions and methods. One inside another function is part of that one's code."""
    for node in body:
        if isinstance(node, _Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.If | ast.Try):
            yield from _functions(node.body + node.orelse, prefix)


def _head_and_body(function: _Function, lines: list[str]) -> tuple[list[str], list[str]] | None:
    """The lines before and after the docstring; None if it shares a line with code, or no code follows."""
    docstring, *statements = function.body
    if not statements or statements[0].lineno == docstring.end_lineno:
        return None
    if lines[docstring.lineno - 1][: docstring.col_offset].strip():
        return None
    first = min(node.lineno for node in [function, *function.decorator_list])
    body = lines[docstring.end_lineno : function.end_lineno]
    while not body[0].strip():
        del body[0]
    return lines[first - 1 : docstring.lineno - 1], body


def _dedent(lines: list[str], width: int) -> str:
    # Not textwrap.dedent: a string or comment at the margin would stop it.
    return "\n".join(line if line[:width].strip() else line[width:] for line in lines).rstrip()
