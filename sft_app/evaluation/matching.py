"""Reading a final number, JSON or tool calls out of an answer."""

import json
import re
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?")
_MARKED = re.compile(r"####[ \t]*([-$.\d][^A-Za-z\n]*)$|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", re.MULTILINE)
_TAGGED_CALL = re.compile(
    r"<function=([\w.-]+)>(.*?)</function>|<tool_call>\s*([\w.-]+)\s*(<arg_key>.*?)</tool_call>", re.S
)
_TAGGED_ARGUMENT = re.compile(
    r"<parameter=([^>]+)>(.*?)</parameter>|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S
)
# A name in front of its arguments, as gpt-oss, Mistral and DeepSeek write it.
_NAME_BEFORE = re.compile(r"(?:to=functions\.|\[TOOL_CALLS\]|sep｜>|call▁begin｜>(?!function<))([\w.-]+)[^{}]{0,80}$")

Call = tuple[str, Any]


def final_number(text: str) -> Fraction | None:
    """The one after #### or in \\boxed, and otherwise the last."""
    text = _after_reasoning(text).replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    marked = [found for groups in _MARKED.findall(text) for found in _NUMBER.findall("".join(groups))[:1]]
    numbers = marked or _NUMBER.findall(text)
    return Fraction(re.sub("[$,]", "", numbers[-1])) if numbers and len(numbers[-1]) < 100 else None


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
        own = found["function"] if isinstance(found.get("function"), dict) else found
        if before := _NAME_BEFORE.search(text, max(position, start - 200), start):
            calls.append((before[1], found))
        elif (name := own.get("name") or own.get("tool_name")) and (keys := own.keys() & {"arguments", "parameters"}):
            arguments = own[min(keys)]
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
