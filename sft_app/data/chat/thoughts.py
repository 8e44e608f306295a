"""The markers around a model's reasoning."""

import re
from collections.abc import Sequence

_NAMED = r"[\w:]*(?:think|reason)\w*"
_CLOSING = {"<|channel>thought": "<channel|>", "[THINK]": "[/THINK]", "<|START_THINKING|>": "<|END_THINKING|>"}
_OPENS = "|".join([f"<{_NAMED}>", *map(re.escape, _CLOSING)])
_CLOSES = "|".join([f"</{_NAMED}>", *map(re.escape, _CLOSING.values())])

OPENED = re.compile(rf"({_OPENS})(\s*)$")
CLOSED = re.compile(rf"({_CLOSES})\s*$")
MARKER = re.compile(f"{_OPENS}|{_CLOSES}")
_EMPTY = re.compile(rf"\s*(?:{_OPENS})?\s*({_CLOSES})\s*")  # also one that the prompt has opened


def has_only_markers(text: str) -> bool:
    return not MARKER.sub("", text).strip()


def closing_markers(template: str) -> list[str]:
    """The markers that end reasoning under this template. Any other, such as </reason>, is just an answer's text."""
    return sorted({_closing(marker) for marker in MARKER.findall(template)})


def has_reasoning(content: str, closing: Sequence[str]) -> bool:
    """Whether an answer's text has a thought with words in it."""
    return any(marker in content for marker in closing) and not _EMPTY.match(content)


def following(prompt: str, answer: str) -> str:
    """`answer` as a model has to write it after `prompt`, which may have opened a thought, or closed one."""
    if (opened := OPENED.search(prompt[-40:])) and _closing(opened[1]) not in answer:
        return _closing(opened[1]) + opened[2] * 2 + answer
    if (closed := CLOSED.search(prompt[-40:])) and (empty := _EMPTY.match(answer)) and empty[1] == closed[1]:
        return answer[empty.end() :]
    return answer


def _closing(marker: str) -> str:
    return marker if CLOSED.match(marker) else _CLOSING.get(marker, f"</{marker[1:]}")
