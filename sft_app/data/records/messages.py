"""Reads lists of messages. What is specific to one provider's format is in `data/formats`."""

import re
from dataclasses import replace
from typing import Any

from sft_app.data.conversation import BadRow, Message, ToolCall
from sft_app.data.formats import FORMATS, HARMLESS, ITEMS, PARTS, ROLES
from sft_app.data.formats.interface import Fields, Piece, Turn, as_list, plain_key
from sft_app.data.formats.openai_chat import read_calls
from sft_app.data.notices import FLAGGED_PROMPT, PARTIAL_LOSS, unused_key
from sft_app.data.records.loss_flags import loss_weight, with_marks
from sft_app.data.records.media import media_kind
from sft_app.data.values import MAX_MESSAGES, as_text, joined, normal_name, structured
from sft_app.notices import Notice

ONLY_TEXT_AND_IMAGES = "and only text and images can be trained on"
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_PAIR_USER_KEYS = ("user", "human", "question", "prompt", "query", "instruction", "input")
_PAIR_ANSWER_KEYS = ("bot", "assistant", "gpt", "answer", "response", "completion", "output")
_PAIR_INPUT_KEYS = ("input", "context")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "inline_data", "file_data")
_NEWER_FLAGS = ("loss_scale", "step_loss_mask", "loss_mask")
_PLAIN_ROLES = {name: role for name, role in ROLES.items() if role in ("system", "user", "assistant")}
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


class ChatReader:
    """Reads the messages of one row. It collects their tools and template arguments, and adds to `notices`."""

    def __init__(self, notices: list[Notice]) -> None:
        self.notices, self._opened = notices, list[Fields]()
        self.tools: list[Any] = []
        self.template_args: dict[str, Any] = {}

    def messages(self, value: Any, column: str) -> list[Message]:
        entries = structured(value, f"column '{column}'") or []
        entries = [entries] if isinstance(entries, dict) else entries
        if not isinstance(entries, list):
            raise BadRow(f"column '{column}' is not a list of messages")
        if len(entries) <= MAX_MESSAGES and (plain := _plain_messages(entries)) is not None:
            return plain
        if all(
            isinstance(entry, list) and len(entry) == 2 and normal_name(str(entry[0])) in ROLES for entry in entries
        ):
            entries = [{"role": role, "content": content} for role, content in entries]
        turns: list[Turn] = []
        for number, entry in enumerate(entries, 1):
            try:
                for turn in self._turns(entry):
                    _append(turns, turn)
            except BadRow as error:
                raise BadRow(f"message {number} of '{column}': {error}") from None
            if len(turns) > MAX_MESSAGES:
                raise BadRow(f"the record is over the limit of {MAX_MESSAGES:,} messages")
        self._report_unused()
        messages = [self._message(turn) for turn in turns]
        link_results(messages)
        return messages

    def text(self, value: Any, column: str) -> str:
        """The text of a system prompt, which may be a string, a list of parts, or a message."""
        if not isinstance(value, list | dict):
            return as_text(value, f"column '{column}'")
        turn = Turn("system", self._read_content)
        if isinstance(value, dict):
            entry = Fields(value, "a message", self._opened)
            entry.take("role")
            if (value := entry.take(*_CONTENT_KEYS)) is None:
                raise BadRow(f"column '{column}' is an object, where text is expected")
        self._read_content(value, turn)
        self._report_unused()
        return joined(*(piece.value for piece in turn.texts))

    def _report_unused(self) -> None:
        for fields in self._opened:
            for key, value in fields.unused().items():
                if (kind := media_kind(key.lower(), value)) == "image":
                    raise BadRow(f"{fields.what} has an image in '{key}'; make it a part of type image")
                if kind:
                    raise BadRow(f"{fields.what} has {kind} in '{key}', {ONLY_TEXT_AND_IMAGES}")
                if plain_key(key) not in HARMLESS:
                    self.notices.append(unused_key(key, fields.what, value))
        self._opened.clear()

    def _turns(self, value: Any) -> list[Turn]:
        if isinstance(value, list) and len(value) == 2:
            value = {"user": value[0], "bot": value[1]}
        if not isinstance(value, dict):
            raise BadRow("expected an object with a role and content, or a pair of user and answer")
        entry = Fields(value, "a message", self._opened)
        author = entry.inner(entry.take("author"), "a message") if isinstance(entry.peek("author"), dict) else entry
        spelling, kind = author.take(*_ROLE_KEYS), entry.peek("type")
        if spelling is None and plain_key(str(kind)) in ITEMS:
            role, read = ITEMS[plain_key(entry.take("type"))]
            read(entry, turn := Turn(role, self._read_content))
            return [self._weighted(turn, entry)]
        if spelling is None and kind is None:
            return self._pair(entry)
        if spelling is None or kind in ("message", spelling):  # LangChain has the role under `type`
            entry.take("type")
            spelling = kind if spelling is None else spelling
        if not (role := ROLES.get(normal_name(str(spelling)), "")):
            raise BadRow(f"the role {str(spelling)[:40]!r} is not known; use system, user, assistant or tool")
        if media := next((key for key in ("audio", "video") if entry.peek(key)), None):
            raise BadRow(f"it has {media}, {ONLY_TEXT_AND_IMAGES}")
        turn = Turn(role, self._read_content, name=author.text("name") or None)
        turn.call_id = entry.text("tool_call_id") or None
        content = entry.take(*_CONTENT_KEYS)
        if role == "call":
            turn.role, turn.joins = "assistant", True
            read_calls(content, entry, turn)
            if not turn.calls:
                raise BadRow("a tool call is empty")
        else:
            self._read_content(content, turn)
        self._read_keys(entry, turn)
        has_key = role != "user" and any(key in entry for key in _CONTENT_KEYS)
        if turn.role != "assistant" and content is None and not (has_key or turn.results or turn.images):
            raise BadRow(f"a {role} message has no content")
        return [*turn.results, self._weighted(turn, entry)]

    def _read_keys(self, entry: Fields, turn: Turn) -> None:
        for chat_format in FORMATS:
            if chat_format.message:
                chat_format.message(entry, turn)
        if turn.role != "assistant" and turn.calls:
            raise BadRow(f"a {turn.role} message has tool calls, which only the assistant can make")
        if turn.role != "assistant" and turn.thoughts:
            raise BadRow(f"a {turn.role} message has reasoning, which only the assistant can have")
        if turn.role == "assistant" and turn.results:
            raise BadRow("an assistant's message holds a tool's result, which belongs in the message after it")
        self.tools += turn.tools
        self.template_args |= turn.template_args

    def _pair(self, entry: Fields) -> list[Turn]:
        user_keys, answer_keys, input_keys = (
            [key for key in keys if entry.peek(key) is not None]
            for keys in (_PAIR_USER_KEYS, _PAIR_ANSWER_KEYS, _PAIR_INPUT_KEYS)
        )
        if not user_keys or (not any(key in entry for key in _PAIR_ANSWER_KEYS) and len(entry.keys()) > 1):
            keys = ", ".join(entry.keys())[:200]
            raise BadRow(f"it has no role, and is not a pair of user and answer (keys: {keys})")
        prompt_keys = [key for key in user_keys if key not in input_keys]
        for part, candidates in (("prompt", prompt_keys), ("answer", answer_keys)):
            if len(candidates) > 1:
                raise BadRow(f"either '{candidates[0]}' or '{candidates[1]}' could be the {part}; remove one of them")
        texts = {
            "system": entry.text("system"),
            "user": joined(*map(entry.text, dict.fromkeys([user_keys[0], *input_keys]))),
            "assistant": entry.text(*_PAIR_ANSWER_KEYS),
        }
        system, user, answer = (Turn(role, self._read_content, [Piece(text)]) for role, text in texts.items())
        if entry.peek("image") or entry.peek("images"):
            raise BadRow("a pair of user and answer has an image; move it to the row's column of images")
        self._read_keys(entry, answer)
        return [*[system] * bool(texts["system"]), user, self._weighted(answer, entry)]

    def _read_content(self, content: Any, turn: Turn) -> None:
        if turn.role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
            turn.add_data(content)
        elif isinstance(content, list) or (isinstance(content, dict) and _kind(content) in PARTS):
            for part in content if isinstance(content, list) else [content]:
                self._read_part(part, turn)
        elif text := as_text(content, "the content"):
            turn.texts.append(Piece(text))

    def _read_part(self, value: Any, turn: Turn) -> None:
        if not isinstance(value, dict):
            turn.texts.append(Piece(as_text(value, "a part")))
            return
        part, lists = Fields(value, "a part", self._opened), (turn.texts, turn.thoughts, turn.calls)
        if (read := PARTS.get(_kind(value))) is None:
            kind = part.take("type") or next(iter(part.keys()), "empty")
            raise BadRow(f"it has a part of type {str(kind)[:40]!r}, {ONLY_TEXT_AND_IMAGES}")
        part.take("type")
        counts = [len(pieces) for pieces in lists]
        read(part, turn)
        if (weight := loss_weight(part)) is not None:
            self._note_flag(turn, weight, is_plain=False)
            for pieces, count in zip(lists, counts, strict=True):
                pieces[count:] = _scaled(pieces[count:], weight)

    def _weighted(self, turn: Turn, entry: Fields) -> Turn:
        if turn.role == "assistant" and not (turn.texts or turn.thoughts or turn.calls):
            turn.texts.append(Piece(""))
        if (weight := loss_weight(entry)) is not None:
            self._note_flag(turn, weight, is_plain=not any(key in entry for key in _NEWER_FLAGS))
            turn.texts, turn.thoughts = _scaled(turn.texts, weight), _scaled(turn.thoughts, weight)
            turn.calls = _scaled(turn.calls, weight)
        return turn

    def _note_flag(self, turn: Turn, weight: float, *, is_plain: bool) -> None:
        if weight and turn.role != "assistant":
            self.notices.append(FLAGGED_PROMPT)
        elif weight != 1 and turn.role == "assistant" and not is_plain:
            self.notices.append(PARTIAL_LOSS)

    def _message(self, turn: Turn) -> Message:
        content, reasoning = ("".join(piece.value for piece in pieces) for pieces in (turn.texts, turn.thoughts))
        calls = tuple(piece.value for piece in turn.calls)
        message = Message(turn.role, content, reasoning, calls, turn.call_id, turn.name, images=tuple(turn.images))
        pieces = [*turn.texts, *turn.thoughts, *turn.calls]
        weights = {piece.weight for piece in pieces if piece.value} or {piece.weight for piece in pieces}
        if turn.role != "assistant" or weights == {1}:
            return message
        if len(weights - {0}) > 1:
            raise BadRow("the parts of one message have different weights; they can only be turned on or off")
        message.masked, message.weight = weights == {0}, max(weights) or 1.0
        if len(weights) > 1:
            if not all(piece.weight for piece in turn.calls):
                raise BadRow("a tool call is flagged to carry no loss, and the rest of its message is not")
            self.notices.append(PARTIAL_LOSS)
            message.marked = replace(message, content=with_marks(turn.texts), reasoning=with_marks(turn.thoughts))
        return message


def is_written_messages(value: Any) -> bool:
    """Whether this is text that spells out a list of messages, as a CSV cell has to."""
    return isinstance(value, str) and bool(_WRITTEN_MESSAGES.fullmatch(value))


def read_tools(value: Any, column: str) -> list[dict[str, Any]]:
    """Tool definitions, each in OpenAI's wrapper, which is what templates expect."""
    tools = []
    for entry in as_list(value, f"column '{column}'"):
        given = structured(entry, f"column '{column}'")
        converted = (chat_format.tool(given) for chat_format in FORMATS if chat_format.tool and isinstance(given, dict))
        for tool in next((found for found in converted if found is not None), [given]):
            function = tool.get("function", tool.get("custom", tool)) if isinstance(tool, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise BadRow(f"a tool in column '{column}' has no name; a provider's built-in tool cannot be trained")
            if "function" not in tool:
                tool = {"type": "function", "function": {key: item for key, item in function.items() if key != "type"}}
            tools.append(tool)
    return tools


def _plain_messages(entries: list[Any]) -> list[Message] | None:
    """The fast path for messages that have only a role and a string. Returns None if any has more."""
    messages = []
    for entry in entries:
        if type(entry) is not dict or len(entry) != 2:
            return None
        role, content = entry.get("role") or entry.get("from"), entry.get("content", entry.get("value"))
        if type(role) is not str or type(content) is not str or role not in _PLAIN_ROLES:
            return None
        messages.append(Message(_PLAIN_ROLES[role], content))
    return messages


def _kind(part: dict[str, Any]) -> str:
    keys = {plain_key(key): value for key, value in part.items() if value is not None}
    return plain_key(str(keys.get("type") or ("text" if "text" in keys else next(filter(PARTS.get, keys), ""))))


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not a list of records with similar keys."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        if "type" not in part:
            return len(part) == 1 and _kind(part) in ("text", "json")
        is_typed = part["type"] in ("text", "input_text", "output_text", *_MEDIA) and len(part) <= 3
        return is_typed or part.keys() == {"type", "document"}

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _scaled(pieces: list[Piece], weight: float) -> list[Piece]:
    return [Piece(piece.value, piece.weight * weight) for piece in pieces]


def _append(turns: list[Turn], turn: Turn) -> None:
    """Appends a turn, or merges it into the last: some formats list reasoning and each call as separate entries."""
    if turn.role != "assistant":
        if turn.texts or not (turn.results or turn.joins):
            turns.append(turn)
        return
    before = turns[-1] if turns and turns[-1].role == "assistant" else None
    if before is None:
        turns.append(turn)
        return
    is_unfinished = bool(before.thoughts) and not (before.calls or any(piece.value for piece in before.texts))
    weights = {piece.weight for piece in (*before.texts, *before.calls, *turn.calls)}
    if is_unfinished or (turn.joins and len(weights) == 1):
        if before.thoughts and turn.thoughts:
            before.thoughts.append(Piece("\n\n", before.thoughts[-1].weight))
        before.texts, before.thoughts = before.texts + turn.texts, before.thoughts + turn.thoughts
        before.calls = before.calls + turn.calls
    else:
        turns.append(turn)


def link_results(messages: list[Message]) -> None:
    """Give each call an id, and each result its call's id and name: some templates need them."""
    waiting: list[ToolCall] = []
    count = 0
    for message in messages:
        if message.role == "assistant":
            waiting = list(message.tool_calls)
            for call in waiting:
                count += 1
                call.id = call.id or f"call{count:05}"
        elif message.role == "tool" and waiting:
            by_id = [call for call in waiting if call.id == message.tool_call_id]
            call = (by_id or [call for call in waiting if call.name == message.name] or waiting)[0]
            waiting.remove(call)
            message.tool_call_id = message.tool_call_id or call.id
            message.name = message.name or call.name
