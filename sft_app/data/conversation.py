"""The examples that rows are read into (a chat, raw text or token ids), and the errors for rows that give none."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from sft_app.notices import Notice

# These Unicode noncharacters enclose the parts of an answer that carry no loss.
MASK_START, MASK_END = "\ufdd1", "\ufdd2"
# This one stands for an image in a message's content.
IMAGE = "\ufdd3"
# The bits in a token's byte of flags: it carries loss; it is the last token of an answer.
LOSS, TURN_END = 1, 2


class BadRow(Exception):
    """The record cannot be used. The message gives the cause."""


class SkippedRow(Exception):
    """The record is sound, but has nothing to learn from. `notice` says why, for the summary."""

    def __init__(self, notice: Notice) -> None:
        super().__init__(notice)
        self.notice = notice


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(slots=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    masked: bool = False  # the row turns the loss off for this turn
    given: bool = False  # part of the prompt, such as a few-shot example
    weight: float = 1.0  # the factor of this turn's loss
    marked: "Message | None" = None  # if only parts are masked: a copy with MASK_START and MASK_END around them
    # One for each IMAGE: its path, URL or bytes as the row has it, and an `ImageFile` once that has been found.
    images: tuple[Any, ...] = ()

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and bool(self.tool_calls or self.content.strip())

    @property
    def wants_loss(self) -> bool:
        return self.role == "assistant" and not (self.masked or self.given)


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_args: dict[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[Any]:
        return [image for message in self.messages for image in message.images]


@dataclass(slots=True)
class RawText:
    prompt: str  # carries no loss; empty for plain text
    text: str
    masked: tuple[tuple[int, int], ...] = ()  # spans of `text`


@dataclass(slots=True)
class Tokenized:
    ids: list[int]
    loss: list[bool]


Example = Conversation | RawText | Tokenized


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of an example, or of a part of one, with `change` applied to each of its strings."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)(map_text(item, change) for item in value)
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, Conversation | Message | ToolCall | RawText):
        texts = (name for name in value.__slots__ if name != "images")
        return replace(value, **{name: map_text(getattr(value, name), change) for name in texts})
    return value
