"""The interface of a chat format. Formats take the keys of a message that they know, and the rest are reported."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sft_app.data.conversation import IMAGE, BadRow, ToolCall
from sft_app.data.values import as_text, structured

Columns = dict[str, Any]  # a row's values that are not null, by lower-case name


def plain_key(key: str) -> str:
    """Normalizes a key, so that toolUseId and tool_use_id are equal."""
    return key.strip().lower().replace("_", "")


class Fields:
    """A JSON object in a row, such as a message. It tracks which of its keys `take` has used."""

    def __init__(self, value: Any, what: str, opened: list["Fields"]) -> None:
        if not isinstance(value, dict):
            raise BadRow(f"{what} is not an object")
        self.what, self._opened = what, opened
        self._values = {plain_key(key): item for key, item in value.items() if item is not None}
        self._spellings, self._used = {plain_key(key): key for key in value}, set[str]()
        opened.append(self)

    def __contains__(self, key: str) -> bool:
        """Whether the key is present, even with a null value."""
        return plain_key(key) in self._spellings

    def peek(self, key: str) -> Any:
        return self._values.get(plain_key(key))

    def take(self, *keys: str) -> Any:
        """The value of the first of `keys` that has one. It marks that key as used, and others with the same value."""
        found = {name: self._values[name] for name in map(plain_key, keys) if name in self._values}
        value = next((item for item in found.values() if item != ""), "" if found else None)
        self._used.update(name for name, item in found.items() if item == value)
        return value

    def text(self, *keys: str) -> str:
        return as_text(self.take(*keys), f"'{keys[0]}' of {self.what}")

    def inner(self, value: Any, what: str) -> "Fields":
        return Fields(value, what, self._opened)

    def keys(self) -> list[str]:
        return [self._spellings[name] for name in self._values]

    def unused(self) -> dict[str, Any]:
        left = ((name, item) for name, item in self._values.items() if name not in self._used)
        return {self._spellings[name]: item for name, item in left if item not in ("", [], {})}


class Piece(NamedTuple):
    value: Any  # text, or a ToolCall
    weight: float = 1.0  # the factor of this piece's loss


@dataclass
class Turn:
    """One entry of a list of messages, as far as it has been read."""

    role: str  # system, user, assistant or tool; or "call", whose content is calls
    read_content: Callable[[Any, "Turn"], None]  # reads a string or a list of parts into a turn
    texts: list[Piece] = field(default_factory=list)
    thoughts: list[Piece] = field(default_factory=list)
    calls: list[Piece] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)  # one for each IMAGE in `texts`
    results: list["Turn"] = field(default_factory=list)  # tool results, which precede the turn itself
    name: str | None = None
    call_id: str | None = None
    joins: bool = False  # it continues the assistant's previous turn
    tools: list[Any] = field(default_factory=list)  # definitions, and the template's arguments, for the whole chat
    template_args: dict[str, Any] = field(default_factory=dict)

    def add_call(self, name: Any, arguments: Any, call_id: Any = None) -> None:
        if not name:
            raise BadRow("a tool call has no name")
        for _ in range(2):  # some exports encode the JSON string a second time
            arguments = structured(arguments, "the arguments of a tool call")
        if not isinstance(arguments, dict | None):
            raise BadRow("the arguments of a tool call are not a JSON object")
        call = ToolCall(as_text(name, "a tool's name"), arguments or {}, as_text(call_id, "a call's id") or None)
        self.calls.append(Piece(call))

    def add_result(self, content: Any, call_id: Any = None, name: Any = None) -> None:
        result = Turn("tool", self.read_content, name=as_text(name, "a tool's name") or None)
        result.call_id = as_text(call_id, "a call's id") or None
        self.read_content(content, result)
        self.results.append(result)

    def add_image(self, source: str | bytes | int | None) -> None:
        """A number is an index into the row's column of images, and None is that column's next image."""
        if self.role not in ("user", "tool"):
            raise BadRow(f"an image can only be in a user's turn or a tool's result, and not in the {self.role}'s")
        self.texts.append(Piece(IMAGE))
        self.images.append(source)

    def add_data(self, value: Any) -> None:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        self.texts.append(Piece(text))


Reader = Callable[[Fields, Turn], None]


@dataclass(frozen=True)
class Format:
    """What one provider adds to `{"role": ..., "content": ...}`. Real files mix formats, so all apply to every row.

    Attributes:
        row: Rewrites the format's columns to `messages`, `system` and `tools`. It sees rows with one of `columns`.
        roles: Its names for system, user, assistant and tool.
        items: Readers of the entries that have a `type` in place of a role, each with the role that it stands for.
        message: Reads the format's keys of a message, once the content has been read.
        parts: Readers of parts, by their `type` or by the one key that they have in its place.
        tool: Converts a tool definition to OpenAI's functions, or returns None if it is in another format.
        harmless: Keys and columns that have no bearing on what is trained.
    """

    columns: tuple[str, ...] = ()
    row: Callable[[Columns], None] | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    items: Mapping[str, tuple[str, Reader]] = field(default_factory=dict)
    message: Reader | None = None
    parts: Mapping[str, Reader] = field(default_factory=dict)
    tool: Callable[[dict[str, Any]], list[dict[str, Any]] | None] | None = None
    harmless: tuple[str, ...] = ()


def rename(row: Columns, new: str, *old: str) -> None:
    """Renames the first column of `old` that the row has to `new`, unless the row has `new` already."""
    if new not in row and (name := next((name for name in old if name in row), None)):
        row[new] = row.pop(name)


def as_list(value: Any, what: str) -> list[Any]:
    entries = structured(value, what) or []
    return entries if isinstance(entries, list) else [entries]
