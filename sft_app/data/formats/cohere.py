"""Cohere's roles, tool plans and tool results, in both versions of its chat API."""

from typing import Any

from sft_app.data.conversation import BadRow
from sft_app.data.formats.interface import Columns, Fields, Format, Piece, Turn, as_list, rename

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}


def _row(row: Columns) -> None:
    rename(row, "system", "preamble")
    if "chat_history" in row and "message" in row and "messages" not in row:
        asked = {"role": "user", "content": row.pop("message")}
        row["messages"] = [*as_list(row.pop("chat_history"), "column 'chat_history'"), asked]
        rename(row, "response", "text")
    rename(row, "history", "chat_history")


def _message(entry: Fields, turn: Turn) -> None:
    if turn.role == "assistant" and (plan := entry.text("tool_plan")):
        turn.thoughts.append(Piece(plan))
    for value in as_list(entry.take("tool_results"), "the tool results"):
        result = entry.inner(value, "a tool's result")
        call = result.take("call")
        turn.add_result(result.take("outputs"), name=call.get("name") if isinstance(call, dict) else None)


def _document(part: Fields, turn: Turn) -> None:
    if turn.role != "tool" or "document" not in part:
        raise BadRow("it has a part of type 'document', and only text can be trained on")
    turn.add_data(part.inner(part.take("document"), "a part").take("data"))


def _tool(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    given = tool.get("parameter_definitions")
    if not (isinstance(given, dict) and all(isinstance(parameter, dict) for parameter in given.values())):
        return None
    properties = {
        name: {
            key: _TYPES.get(str(item), item) if key == "type" else item
            for key, item in parameter.items()
            if key != "required"
        }
        for name, parameter in given.items()
    }
    required = [name for name, parameter in given.items() if parameter.get("required")]
    function = {key: value for key, value in tool.items() if key != "parameter_definitions"}
    return [function | {"parameters": {"type": "object", "properties": properties, "required": required}}]


FORMAT = Format(
    columns=("preamble", "chat_history"),
    row=_row,
    roles={"chatbot": "assistant"},
    message=_message,
    parts={"document": _document},
    tool=_tool,
)
