"""ShareGPT's roles, as LLaMA-Factory and ms-swift extend them, and LLaMA-Factory's typed parts."""

from sft_app.data.formats.interface import Columns, Fields, Format, Turn, rename
from sft_app.data.formats.openai_chat import read_calls


def _row(row: Columns) -> None:
    rename(row, "chosen", "chosen_messages", "chosen_response", "chosen_conversations")
    if "chosen" in row:
        rename(row, "rejected", "rejected_messages", "rejected_response", "rejected_conversations")


def _tool_call(part: Fields, turn: Turn) -> None:
    calls = part.take("value", "tool_call")
    if calls is None:
        turn.add_call(part.take("name"), part.take("arguments", "args"), part.take("id"))
    read_calls(calls, part, turn)


FORMAT = Format(
    columns=("chosen_messages", "chosen_response", "chosen_conversations"),
    row=_row,
    roles={
        **dict.fromkeys(("human", "prompter"), "user"),
        **dict.fromkeys(("gpt", "chatgpt", "bot", "ai"), "assistant"),
        **dict.fromkeys(("observation", "ipython", "tool_response", "function_response", "tool_result"), "tool"),
        **dict.fromkeys(("function_call", "tool_call"), "call"),
    },
    parts={"tool_call": _tool_call},
)
