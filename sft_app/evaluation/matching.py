"""Extracts a final number, JSON or tool calls from an answer."""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
_MARK = re.compile(r"####[ \t]*([-$.\d\\(√π][^\n]*)|\\(?:boxed|fbox)\s*\{")
_HEADING = re.compile(r"\d+[.):]\s+[^\W\d]")
# Text around a number that does not change its value: units, currency signs, spacing, and `x =`.
_BESIDE = re.compile(
    r"\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?\d\}?)?|\^\{?\\circ\}?|\\(?:left|right|displaystyle|[,;:! ()])"
    r"|\\?[$%€£°]|\*\*|^\s*[a-zA-Z]\s*=|<\|[^|]*\|>"
    r"|(?<=[\d%])(?:\s+\(?(?:[a-zA-Z]{2,}|[mgshL])\b(?:[^\d\\]|(?<=\^)\d)*|\.\s*)$"
)
_MATH = r"(?:\\(?:sqrt|pi|frac)(?![a-z])|[√π]|(?<=[\d)])\^(?!\{?\\circ))"
_FORMULA = re.compile(rf"(?<![^\s$=])[^\s$=]*{_MATH}[^\s$]*")
_TAGGED_CALL = re.compile(
    r"<function=([\w.-]+)>(.*?)</function>|<tool_call>\s*([\w.-]+)\s*(<arg_key>.*?)</tool_call>", re.S
)
_TAGGED_ARGUMENT = re.compile(
    r"<parameter=([^>]+)>(.*?)</parameter>|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S
)
# A name in front of its arguments, as gpt-oss, Mistral and DeepSeek write it.
_NAME_BEFORE = re.compile(r"(?:to=functions\.|\[TOOL_CALLS\]|sep｜>|call▁begin｜>(?!function<))([\w.-]+)[^{}]{0,80}$")

Call = tuple[str, Any]


def final_number(text: str) -> Fraction | str | None:
    """The number after #### or in \\boxed, or else the last one. A formula such as 2\\sqrt{3} is returned as text."""
    text = _after_reasoning(text).replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace(",\\!", ",")
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\(frac|sqrt) ?(\d)", r"\\\1{\2}", text)
    text = re.sub(r"(?:(?<![\w.}^])(\d{1,9}) ?)?\\frac\{(-?\d{1,9})\}(?:\{([1-9]\d{0,8})\}|([1-9]))", _as_ratio, text)
    if marked := [answer for answer in _marked(text) if re.search(rf"\d|{_MATH}", answer)]:
        return _number_or_formula(marked[-1])
    text = re.sub(r"(?<=[a-zA-Z])\^\{?\d\}?", "", text)  # the exponent of a unit, as in m^2
    numbers, formulas = list(_NUMBER.finditer(text)), list(_FORMULA.finditer(text))
    if formulas and (not numbers or formulas[-1].end() >= numbers[-1].end()):
        return _number_or_formula(formulas[-1][0].rstrip(".,"))
    return _number_or_formula(numbers[-1][0]) if numbers else None


def _as_ratio(found: re.Match[str]) -> str:
    """Rewrites a LaTeX fraction or mixed number as `a/b`."""
    denominator = int(found[3] or found[4])
    return f"{int(found[1] or 0) * denominator + int(found[2])}/{denominator}"


def _marked(text: str) -> Iterator[str]:
    for mark in _MARK.finditer(text):
        if mark[1] is None:
            depths = accumulate((character == "{") - (character == "}") for character in text[mark.end() :])
            yield text[mark.end() :][: next((index for index, depth in enumerate(depths) if depth < 0), None)]
        elif not _HEADING.match(mark[1]):
            yield next(_marked(mark[1]), mark[1])


def _number_or_formula(text: str) -> Fraction | str:
    text = re.sub(r"\\(?:text|textbf|mathbf)\{([^{}]*\d[^{}]*)\}", r"\1", text)
    text = "".join(_BESIDE.sub("", text).split())
    return Fraction(text.replace(",", "")) if _NUMBER.fullmatch(text) and len(text) < 100 else text


def is_json(text: str) -> bool:
    try:
        json.loads(_after_reasoning(text), parse_constant=int)  # which refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return False
    return True


def tool_calls(text: str) -> list[Call]:
    """Each call's name and arguments, in a fixed order."""
    text, calls = _after_reasoning(text), []
    for name, body, other_name, other_body in _TAGGED_CALL.findall(text):
        pairs = _TAGGED_ARGUMENT.findall(body or other_body)
        arguments = {
            (key or other_key).strip(): _value((value or other).strip()) for key, value, other_key, other in pairs
        }
        calls.append((name or other_name, arguments or _value(body.strip() or "{}")))
    position = len(text) if calls else 0
    while (start := text.find("{", position)) >= 0:
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
            continue
        call = found["function"] if isinstance(found.get("function"), dict) else found
        if before := _NAME_BEFORE.search(text, max(position, start - 200), start):
            calls.append((before[1], found))
        elif (name := call.get("name") or call.get("tool_name")) and (
            keys := call.keys() & {"arguments", "parameters"}
        ):
            arguments = call[min(keys)]
            calls.append((str(name), _value(arguments) if isinstance(arguments, str) else arguments))
        position = end
    return sorted(calls, key=lambda call: json.dumps(call, sort_keys=True))


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2]
