"""Harmony, as gpt-oss writes it: reasoning, calls and answers are messages on channels."""

from sft_app.data.conversation import BadRow
from sft_app.data.formats.interface import Fields, Format, Piece, Turn, as_list


def _message(entry: Fields, turn: Turn) -> None:
    if turn.role == "tool":
        entry.take("channel")
        entry.take("recipient")
        turn.name = turn.name and turn.name.removeprefix("functions.")
    if turn.role != "assistant":
        return
    channel, recipient = entry.text("channel").strip().lower(), entry.text("recipient")
    if channel not in ("", "analysis", "commentary", "final"):
        raise BadRow(f"the channel {channel[:40]!r} is not known; use analysis, commentary or final")
    if recipient not in ("", "all", "user"):
        text = "".join(piece.value for piece in turn.texts)
        is_function = recipient.startswith("functions.") or text.lstrip().startswith("{")
        turn.texts, turn.joins = [], True
        turn.add_call(recipient.removeprefix("functions."), text if is_function else {"input": text})
    elif channel == "analysis":
        turn.thoughts, turn.texts = turn.thoughts + turn.texts, []


def _settings(part: Fields, turn: Turn) -> None:
    if instructions := part.text("instructions"):
        turn.texts.append(Piece(instructions))
    if identity := part.text("model_identity"):
        turn.template_args["model_identity"] = identity
    if effort := part.text("reasoning_effort"):
        turn.template_args["reasoning_effort"] = effort.lower()
    if isinstance(namespaces := part.peek("tools"), dict) and namespaces.keys() == {"functions"}:
        turn.tools += as_list(dict(part.take("tools")["functions"]).get("tools"), "the tools")
    turn.joins = True


FORMAT = Format(
    message=_message,
    parts=dict.fromkeys(("system_content", "developer_content"), _settings),
    harmless=("content_type", "channel_config"),
)
