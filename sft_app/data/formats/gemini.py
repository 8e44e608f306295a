"""Gemini's `contents` and `parts`."""

from typing import Any

from sft_app.data.formats.interface import Columns, Fields, Format, Turn, as_list, plain_key, rename


def _row(row: Columns) -> None:
    if "messages" in row or not (isinstance(row["contents"], list) or str(row["contents"]).lstrip().startswith("[{")):
        return
    contents = as_list(row.pop("contents"), "column 'contents'")
    row["messages"] = [{"role": "user"} | entry if isinstance(entry, dict) else entry for entry in contents]
    rename(row, "system", "systeminstruction", "system_instruction")


def _call(part: Fields, turn: Turn) -> None:
    call = part.inner(part.take("function_call"), "a tool call")
    turn.add_call(call.take("name"), call.take("args", "arguments"), call.take("id"))


def _response(part: Fields, turn: Turn) -> None:
    result = part.inner(part.take("function_response"), "a part")
    turn.add_result(result.take("response"), result.take("id"), result.take("name"))


def _tool(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    declared = next((value for key, value in tool.items() if plain_key(key) == "functiondeclarations"), None)
    return None if declared is None else [_as_json_schema(function) for function in as_list(declared, "the tools")]


def _as_json_schema(value: Any) -> Any:
    """Gemini spells types in capitals."""
    if not isinstance(value, dict):
        return [_as_json_schema(item) for item in value] if isinstance(value, list) else value
    return {
        "parameters" if plain_key(key) == "parametersjsonschema" else key: (
            item.lower() if key == "type" and isinstance(item, str) else _as_json_schema(item)
        )
        for key, item in value.items()
    }


FORMAT = Format(
    columns=("contents",),
    row=_row,
    roles={"model": "assistant"},
    parts={"function_call": _call, "function_response": _response},
    tool=_tool,
    harmless=("thought_signature",),
)
