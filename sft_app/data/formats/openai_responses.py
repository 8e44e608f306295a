"""OpenAI's Responses API: `input` and `output` as lists of items."""

from sft_app.data.formats.interface import Columns, Fields, Format, Piece, Turn, as_list, rename


def _row(row: Columns) -> None:
    given, output = row.get("input"), row.get("output")
    has_items = isinstance(output, list) and any(isinstance(item, dict) and "type" in item for item in output)
    if not (has_items or (isinstance(given, list) and output is None and "instruction" not in row)):
        return
    rename(row, "system", "instructions")
    if isinstance(row.get("reasoning"), dict):  # the request's settings
        rename(row, "reasoning settings", "reasoning")
    if not row.keys() & {"output", "response", "completion", "answer", "target", "chosen"}:
        rename(row, "messages", "input")


def _call(item: Fields, turn: Turn) -> None:
    turn.joins = True
    arguments = {"input": item.text("input")} if "input" in item else item.take("arguments")
    turn.add_call(item.take("name"), arguments, item.take("call_id"))


def _output(item: Fields, turn: Turn) -> None:
    turn.call_id = item.text("call_id") or None
    turn.read_content(item.take("output"), turn)


def _reasoning(item: Fields, turn: Turn) -> None:
    """Reads a reasoning item, or its summary where the reasoning itself is withheld."""
    content, summary = item.take("content"), item.take("summary")
    parts = [item.inner(part, "a part") for part in as_list(content or summary, "the reasoning")]
    texts = [part.text("text") for part in parts if part.take("type") != "encrypted"]
    turn.thoughts.append(Piece("\n\n".join(texts)))


FORMAT = Format(
    columns=("input", "output"),
    row=_row,
    items={
        **dict.fromkeys(("function_call", "custom_tool_call"), ("assistant", _call)),
        **dict.fromkeys(("function_call_output", "custom_tool_call_output"), ("tool", _output)),
        "reasoning": ("assistant", _reasoning),
    },
    harmless=("status", "object", "created_at"),
)
