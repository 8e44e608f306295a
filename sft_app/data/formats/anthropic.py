"""Anthropic's Messages API. Its transcripts of `Human:` and `Assistant:` are read in records/transcripts.py."""

from typing import Any

from sft_app.data.formats.interface import Fields, Format, Turn


def _tool_use(block: Fields, turn: Turn) -> None:
    """Reads a tool call. Bedrock nests the same block one level deeper."""
    call = block if "name" in block else block.inner(block.take("tool_use"), "a part")
    turn.add_call(call.take("name"), call.take("input"), call.take("id", "tool_use_id"))


def _tool_result(block: Fields, turn: Turn) -> None:
    result = block.inner(block.take("tool_result"), "a part") if "tool_result" in block else block
    if not result.peek("is_error"):  # otherwise it is reported, since no template has a place for it
        result.take("is_error")
    turn.add_result(result.take("content"), result.take("tool_use_id"))


def _thinking(block: Fields, turn: Turn) -> None:
    inner = Turn("assistant", turn.read_content)
    turn.read_content(block.take("thinking", "reasoning", "text", "value"), inner)
    turn.thoughts += inner.texts


def _tool(tool: dict[str, Any]) -> list[dict[str, Any]] | None:
    if "input_schema" not in tool:
        return None
    kept = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    return [{"parameters" if key == "input_schema" else key: value for key, value in kept.items()}]


FORMAT = Format(
    parts={
        "tool_use": _tool_use,
        "tool_result": _tool_result,
        "thinking": _thinking,
        "reasoning": _thinking,
        "redacted_thinking": lambda block, turn: None,  # its `data` is reported
    },
    tool=_tool,
    harmless=("cache_control", "signature", "citations", "stop_reason", "stop_sequence", "usage"),
)
