"""Amazon Bedrock's Converse API. Its `toolUse` and `toolResult` blocks are read as Anthropic's."""

from typing import Any

from sft_app.data.formats.interface import Columns, Fields, Format, Piece, Turn, as_list
from sft_app.data.values import structured


def _row(row: Columns) -> None:
    settings = structured(row["toolconfig"], "column 'toolConfig'")
    if isinstance(settings, dict) and "tools" not in row:
        row["tools"] = [tool for tool in as_list(settings.get("tools"), "the tools") if "cachePoint" not in tool]
        del row["toolconfig"]


def _reasoning(block: Fields, turn: Turn) -> None:
    if text := block.inner(block.take("reasoning_content"), "a part").take("reasoning_text"):
        turn.thoughts.append(Piece(block.inner(text, "a part").text("text")))


def _guarded(block: Fields, turn: Turn) -> None:
    text = block.inner(block.take("guard_content"), "a part").take("text")
    turn.texts.append(Piece(block.inner(text, "a guarded part's text").text("text")))


def _tool(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    if not isinstance(spec := tool.get("toolSpec"), dict):
        return None
    schema = spec.get("inputSchema")
    parameters = structured(schema.get("json"), "a tool's schema") if isinstance(schema, dict) else None
    function = {key: value for key, value in spec.items() if key != "inputSchema"}
    return [function | ({"parameters": parameters} if parameters else {})]


FORMAT = Format(
    columns=("toolconfig",),
    row=_row,
    parts={
        "reasoning_content": _reasoning,
        "guard_content": _guarded,
        "json": lambda block, turn: turn.add_data(block.take("json")),
        "cache_point": lambda block, turn: None,
    },
    tool=_tool,
    harmless=("schema_version", "cache_point", "qualifiers"),
)
