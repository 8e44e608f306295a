"""Chats that are written out as one text: with a chat template's markers, or as `Human:` and `Assistant:`."""

import re
from typing import Any, NamedTuple

from sft_app.data.conversation import BadRow
from sft_app.data.formats import ROLES

Messages = list[dict[str, str]]


class _Notation(NamedTuple):
    header: re.Pattern[str]  # its group is the role
    end: str


_MARKED = (
    _Notation(re.compile(r"<\|im_start\|>(\w+)[ \t]*(?:\r?\n|<\|im_sep\|>|\Z)"), "<|im_end|>"),
    _Notation(re.compile(r"<\|start_header_id\|>(\w+)<\|end_header_id\|>(?:\r?\n){0,2}"), "<|eot_id|>"),
    _Notation(re.compile(r"<start_of_turn>(\w+)(?:\r?\n|\Z)"), "<end_of_turn>"),
)
_SPOKEN = _Notation(re.compile(r"(?:\A|\n\n)(Human|Assistant): ?"), "")
_START = re.compile(r"\s*+(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<｜begin▁of▁sentence｜>)?\s*")
_END = re.compile(r"\s*+(?:</s>|<eos>|<\|end_of_text\|>|<\|endoftext\|>)?\s*")
_OPENS_A_TURN = re.compile(
    _START.pattern + r"(<\|(?:im_start|start_header_id|system|user|start)\|>|<start_of_turn>|<｜User｜>|\[INST\])"
)


def read_transcripts(
    row: dict[str, Any], columns: dict[str, str], key: str, *, markers: bool, raw: bool
) -> dict[str, str]:
    """Put messages in place of the row's transcripts, and return its columns by role.

    Without `markers`, a chat template's markers are not parsed, and `data.special_tokens` applies to them.
    """
    first = columns.get("text") or columns.get("prompt", "")
    text, answer_column = row.get(first), columns.get("response", "")
    marker = _OPENS_A_TURN.match(text) if markers and isinstance(text, str) else None
    turns = _messages(text, _MARKED) if marker and not raw else None
    if marker and turns is None and (raw or "text" in columns or marker[1] != "[INST]" or "[/INST]" in str(text)):
        raise BadRow(
            f"the text is formatted as a chat already ({marker[1]}), and is not read as one. "
            "Give its turns as messages, or train on all of it as it stands with data.special_tokens=parse"
            + (f", or leave out {key}.raw" if raw else "")
        )
    if "text" in columns:
        row[first] = turns or text
        return {"messages": first} if turns else columns
    if raw:
        return columns
    notations = (*_MARKED, _SPOKEN) if markers else (_SPOKEN,)
    whole = _messages(row.get(answer_column), notations) or []
    if len(whole) > 1 and _repeats_prompt(row[answer_column], whole, text, answer_column):
        row[answer_column] = whole
        if answer_column == "chosen":
            row["rejected"] = _messages(row.get("rejected"), notations)
        row.pop(first, None)
    elif (turns := turns or _prompt_turns(text)) and isinstance(answer := row.get(answer_column), str):
        opening = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
        ends = "|".join(re.escape(notation.end) for notation in _MARKED)
        answer = re.sub(rf"({ends}){_END.pattern}\Z", "", answer) if marker else answer.removeprefix(" ")
        row[first], row[answer_column] = turns, opening + answer
    elif answer_column == "chosen" and _both_open_with(text, row.get("chosen"), row.get("rejected")):
        row["chosen"] = row["chosen"].removeprefix(text).lstrip()
    return columns


def _messages(text: Any, notations: tuple[_Notation, ...]) -> Messages | None:
    """Parses a text that consists only of turns, and returns None for any other. The last end marker is optional."""
    if not isinstance(text, str):
        return None
    start = _START.match(text)
    text = text[start.end() :] if start else text
    notation = next((notation for notation in notations if notation.header.match(text)), None)
    if notation is None:
        return None
    pieces, messages = notation.header.split(text)[1:], []
    for index in range(0, len(pieces), 2):
        content, end, rest = (
            pieces[index + 1].partition(notation.end) if notation.end else (pieces[index + 1], "\n", "")
        )
        role = ROLES.get(pieces[index].lower())
        if role is None or not _END.fullmatch(rest) or not (end or index + 2 == len(pieces)):
            return None
        messages.append({"role": role, "content": content})
    return messages


def _prompt_turns(text: Any) -> Messages | None:
    """The turns of a prompt that ends in `Assistant:`. Any other transcript may be the subject of a task."""
    turns = _messages(text, (_SPOKEN,))
    return turns if turns and turns[1:] and turns[-1] == {"role": "assistant", "content": ""} else None


def _repeats_prompt(text: str, turns: Messages, prompt: Any, column: str) -> bool:
    """Whether a transcript in the answer column includes the prompt. If not, it may be a requested dialogue."""
    if turns[0]["role"] == "assistant":
        return False
    if not isinstance(prompt, str) or not prompt.strip():
        return column == "chosen"
    questions = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
    return prompt.strip() in questions or text.lstrip().startswith(prompt.strip())


def _both_open_with(prompt: Any, *answers: Any) -> bool:
    is_text = all(isinstance(text, str) and text.strip() for text in (prompt, *answers))
    return is_text and all(answer.startswith(prompt) and answer[len(prompt) :][:1].isspace() for answer in answers)
