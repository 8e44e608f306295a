"""ShareGPT's roles, as LLaMA-Factory and ms-swift extend them, and LLaMA-Factory's typed parts."""

import re

from sft_app.data.formats.interface import Columns, Fields, Format, Turn, as_list, rename
from sft_app.data.formats.openai_chat import read_calls
from sft_app.data.values import normal_name, structured

_CHAT_KEYS = ("messages", "conversations", "conversation")
_WRITTEN_CHAT = re.compile(rf"""\s*\{{\s*["']({"|".join(_CHAT_KEYS)})["']\s*:\s*\[""")


def _row(row: Columns) -> None:
    rename(row, "chosen", "chosen_messages", "chosen_response", "chosen_conversations")
    if "chosen" in row:
        rename(row, "rejected", "rejected_messages", "rejected_response", "rejected_conversations")
        _unwrap_chats(row)


def _unwrap_chats(row: Columns) -> None:
    """Each side of a preference may be a whole row, with its messages, system prompt and tools."""
    for name in ("chosen", "rejected"):
        side = row.get(name)
        if isinstance(side, str) and _WRITTEN_CHAT.match(side):
            side = structured(side, f"column '{name}'")
        if isinstance(side, dict) and (key := next((key for key in _CHAT_KEYS if side.get(key)), None)):
            row[name] = as_list(side[key], f"column '{name}'")
            if name == "chosen":
                others = {normal_name(other): item for other, item in side.items() if other != key and item is not None}
                row.update(others | row)


def _tool_call(part: Fields, turn: Turn) -> None:
    calls = part.take("value", "tool_call")
    if calls is None:
        turn.add_call(part.take("name"), part.take("arguments", "args"), part.take("id"))
    read_calls(calls, part, turn)


FORMAT = Format(
    columns=("chosen", "chosen_messages", "chosen_response", "chosen_conversations"),
    row=_row,
    roles={
        **dict.fromkeys(("human", "prompter"), "user"),
        **dict.fromkeys(("gpt", "chatgpt", "bot", "ai"), "assistant"),
        **dict.fromkeys(("observation", "ipython", "tool_response", "function_response", "tool_result"), "tool"),
        **dict.fromkeys(("function_call", "tool_call"), "call"),
    },
    parts={"tool_call": _tool_call},
)
