"""OpenAI's chat messages, with its logged requests and its preference files."""

from typing import Any

from sft_app.data.conversation import BadRow
from sft_app.data.formats.interface import Columns, Fields, Format, Piece, Turn, as_list, rename
from sft_app.data.values import structured


def _row(row: Columns) -> None:
    for name in ("request", "body"):  # a log, or a line of a batch
        if isinstance(row.get(name), dict) and "messages" in row[name] and "messages" not in row:
            row |= {key.lower(): value for key, value in row.pop(name).items() if value is not None}
    if "preferred_output" in row:
        rename(row, "chosen", "preferred_output")
        rename(row, "rejected", "non_preferred_output")
        if isinstance(row.get("input"), dict):
            row |= {key.lower(): value for key, value in row.pop("input").items() if value is not None}
    response = row.get("response")
    response = response.get("body", response) if isinstance(response, dict) else {}
    choices = response.get("choices") or row.get("choices")
    if "messages" in row and isinstance(choices, list) and choices and isinstance(choices[0], dict):
        if len(choices) > 1:
            raise BadRow("the response has several choices; keep the one to train on")
        if choices[0].get("finish_reason") in ("length", "content_filter"):
            raise BadRow(f"the response was cut off (finish_reason is {choices[0]['finish_reason']})")
        if "message" in choices[0]:
            row["messages"] = [*as_list(row["messages"], "column 'messages'"), choices[0]["message"]]
            del row["response" if "choices" in response else "choices"]


def read_calls(value: Any, within: Fields, turn: Turn) -> None:
    for entry in as_list(value, "the tool call"):
        call = within.inner(structured(entry, "the tool call"), "a tool call")
        call.take("type")
        if custom := call.take("custom"):
            tool = call.inner(custom, "a tool call")
            turn.add_call(tool.take("name"), {"input": tool.text("input")}, call.take("id"))
            continue
        tool = call.inner(call.take("function"), "a tool call") if isinstance(call.peek("function"), dict) else call
        turn.add_call(tool.take("name"), tool.take("arguments", "parameters", "args", "input"), call.take("id"))


def _message(entry: Fields, turn: Turn) -> None:
    if calls := entry.take("tool_calls") or entry.take("function_call"):
        read_calls(calls, entry, turn)
    if turn.role != "assistant":
        return
    if not turn.texts and (refusal := entry.text("refusal")):
        turn.texts.append(Piece(refusal))
    reasoning = entry.text("reasoning_content", "reasoning", "thinking")
    if reasoning not in ("", "".join(piece.value for piece in turn.thoughts)):
        turn.thoughts.insert(0, Piece(reasoning))


def _text(part: Fields, turn: Turn) -> None:
    if not any(key in part for key in ("text", "content", "value")):
        raise BadRow(f"a text part has no text (keys: {', '.join(part.keys())[:200]})")
    pieces = turn.thoughts if part.take("thought") is True else turn.texts
    pieces.append(Piece(part.text("text", "content", "value")))


FORMAT = Format(
    columns=("request", "body", "preferred_output", "choices", "response"),
    row=_row,
    roles={
        **dict.fromkeys(("system", "developer"), "system"),
        "user": "user",
        "assistant": "assistant",
        **dict.fromkeys(("tool", "function"), "tool"),
    },
    message=_message,
    parts={
        **dict.fromkeys(("text", "input_text", "output_text"), _text),
        "refusal": lambda part, turn: turn.texts.append(Piece(part.text("refusal"))),
    },
    harmless=("id", "index", "annotations", "logprobs", "custom_id"),
)
