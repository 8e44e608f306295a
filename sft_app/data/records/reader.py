"""One record in, one example out, with what the run keeps about its row."""

import hashlib
import json
import re
from collections.abc import Set
from dataclasses import asdict, dataclass, replace
from typing import Any

from sft_app.config.data import SourceConfig
from sft_app.data.formats import COLUMNS, FORMATS
from sft_app.data.formats.interface import Fields
from sft_app.data.notices import (
    FILTERED,
    NO_ANSWER,
    PREFERRED_ONLY,
    REJECTED_ANSWER,
    TWO_SYSTEM_PROMPTS,
    ZERO_WEIGHT,
    has_column,
    missing_column,
    unused_column,
    unused_key,
)
from sft_app.data.readers.values import as_flag, as_record, as_text, brief, joined, normal_name, structured
from sft_app.data.records.conversation import BadRow, Conversation, Example, Message, RawText, SkippedRow
from sft_app.data.records.expressions import RowExpressions
from sft_app.data.records.forms import VERDICTS, Form, advice, detect_form
from sft_app.data.records.loss_flags import as_weight
from sft_app.data.records.messages import ChatReader, is_written_messages, link_results, read_tools
from sft_app.data.records.token_rows import read_tokenized
from sft_app.notices import Notice, warning

_MEDIA_COLUMNS = frozenset(("image", "images", "audio", "audios", "video", "videos"))
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|avi|mov|webm)\b|^(data|https?):", re.I)
_EXTRA_CHARS = 100
_CACHED_FORMS = 1000


@dataclass(slots=True)
class Record:
    example: Example
    group: int  # a 64-bit hash, which decides the side of the validation split
    domain: str | None
    user_id: str | None
    extras: str | None
    weight: float
    notices: list[Notice]


class RecordReader:
    def __init__(self, options: SourceConfig, system: str | None, key: str) -> None:
        self.mapped = {role: normal_name(name) for role, name in asdict(options.columns).items() if name}
        self.raw, self.system, self.key = options.raw, system, key
        self.expressions = RowExpressions(options, key)
        self._unwanted = {role for role, name in asdict(options.columns).items() if name == ""}
        self._optional = {name for role, name in self.mapped.items() if role != "response"}
        self.mapped |= {role: f"format.{role}" for role in self.expressions.templates}
        if "prompt" in self.expressions.templates:
            self._unwanted.add("input")
        # Columns that the user has named mean what they say, and not what a format says.
        self._rewrites = frozenset() if self.mapped.keys() & {"messages", "prompt", "response", "text"} else COLUMNS
        self._forms: dict[tuple[str, ...], Form | BadRow] = {}

    def read(self, value: Any, notices: list[Notice] | None = None) -> Record:
        """`notices` is added to, also for a row that is skipped."""
        notices, record = [] if notices is None else notices, as_record(value)
        row = self._columns(record)
        if self.expressions:
            nulls = [normal_name(name) for name, item in record.items() if item is None]
            notices += (has_column(name) for name in (*row, *nulls))
            if not self.expressions.apply(row, nulls):
                raise SkippedRow(FILTERED)
        extras = _extras(row)
        if not self._rewrites.isdisjoint(row):
            for own in FORMATS:
                if own.row and not row.keys().isdisjoint(own.columns):
                    own.row(row)
        if any(_is_media(row[name]) for name in _MEDIA_COLUMNS.intersection(row).difference(self.mapped.values())):
            raise BadRow("the row has an image, audio or video, and only text can be trained on")
        form = self._form(row)
        told = [*form.notices, *(missing_column(name) for name in self._optional if name not in row)]
        example, weight = self._example(row, form.columns, told), self._weight(row)
        notices += told
        group = self._label(row, "group") or _group_text(example)
        return Record(
            example,
            group=int.from_bytes(hashlib.blake2b(group.encode(errors="replace"), digest_size=8).digest()),
            domain=self._label(row, "domain"),
            user_id=self._label(row, "id") if "id" in self.mapped else _short_text(row.get("id")),
            extras=extras,
            weight=weight,
            notices=notices,
        )

    def _form(self, row: dict[str, Any]) -> Form:
        if (names := tuple(row)) not in self._forms:
            if len(self._forms) >= _CACHED_FORMS:
                self._forms.clear()
            try:
                self._forms[names] = detect_form(row, self.mapped, self._unwanted, self.expressions.columns, self.key)
            except BadRow as error:
                self._forms[names] = error  # so that like rows get one message, with the first one's values
        if isinstance(form := self._forms[names], BadRow):
            raise BadRow(str(form))
        return form

    def _columns(self, record: dict[str, Any]) -> dict[str, Any]:
        """The values that are not null, by lower-case name."""
        row: dict[str, Any] = {}
        for name, item in record.items():
            if item is not None and row.setdefault(normal_name(name), item) is not item:
                raise BadRow(f"two columns are named '{normal_name(name)[:40]}', but for case or spaces")
        for path in self.mapped.values():
            if path not in row and (item := _nested(row, path)) is not None:
                row[path] = item
        return row

    def _weight(self, row: dict[str, Any]) -> float:
        if (name := self.mapped.get("weight")) not in row:
            return 1.0
        if not (weight := as_weight(row[name], f"column '{name}'")):
            raise SkippedRow(ZERO_WEIGHT)
        return weight

    def _label(self, row: dict[str, Any], role: str) -> str | None:
        name = self.mapped.get(role)
        return _encodable(as_text(row.get(name), f"column '{name}'").strip()) or None if name else None

    def _example(self, row: dict[str, Any], columns: dict[str, str], notices: list[Notice]) -> Example:
        def text(role: str) -> str:
            return as_text(row.get(columns[role]), f"column '{columns[role]}'") if role in columns else ""

        if self.system and (self.raw or "text" in columns or "input_ids" in columns):
            raise BadRow(f"{self.key}.system needs a chat, and this row is raw text or token ids")
        if "input_ids" in columns:
            return read_tokenized(row)
        if "text" in columns:
            is_segmented = isinstance(row.get(columns["text"]), list) and columns["text"] == "segments"
            return _segments(row["segments"], notices) if is_segmented else RawText("", text("text"))
        if _is_rejected(row, columns, {*self.mapped.values(), *self.expressions.columns}, notices):
            raise SkippedRow(REJECTED_ANSWER)
        if "messages" not in columns and columns.get("response") not in row:
            raise SkippedRow(
                replace(NO_ANSWER, text="skipped, with no answer column", example=advice(row, columns, self.key))
            )
        if columns.get("response") == "chosen":
            notices.append(PREFERRED_ONLY)
        if self.raw:
            if columns.keys() - {"prompt", "input", "response"}:
                raise BadRow(f"{self.key}.raw=true needs a prompt and a response as text, and no more")
            return RawText(joined(text("prompt"), text("input")), text("response"))

        _parse_written_messages(row, columns, notices)
        chat = ChatReader(notices)
        messages = self._turns(row, columns, text("input"), chat)
        questions = [message.content for message in messages if message.role == "user"]
        if questions and not any(map(str.strip, questions)) and any(message.is_answer for message in messages):
            raise BadRow("the user's turn is empty, so the answer has no prompt")
        if messages and (reasoning := text("reasoning")):
            messages[-1].reasoning = reasoning
        own = messages.pop(0).content if messages and messages[0].role == "system" else None
        in_column = chat.text(row.get(columns["system"]), columns["system"]) if "system" in columns else ""
        if self.system and (own or in_column):
            notices.append(TWO_SYSTEM_PROMPTS)
        system = joined(self.system or "", "" if in_column == own else in_column, own or "")
        if system or own is not None:
            messages.insert(0, Message("system", system or own or ""))
        arguments = structured(row.get("chat_template_kwargs"), "column 'chat_template_kwargs'") or {}
        if not isinstance(arguments, dict):
            raise BadRow("column 'chat_template_kwargs' is not an object")
        tools = read_tools(row.get(columns["tools"]), columns["tools"]) if "tools" in columns else []
        if arguments or chat.tools or chat.template_args:
            arguments = chat.template_args | arguments
            more = read_tools(arguments.pop("tools", None), "chat_template_kwargs") + read_tools(chat.tools, "messages")
            tools += [tool for tool in more if tool not in tools]
        return Conversation(messages, tools, arguments)

    def _turns(self, row: dict[str, Any], columns: dict[str, str], extra_input: str, chat: ChatReader) -> list[Message]:
        history = chat.messages(row[columns["history"]], "history") if "history" in columns else []
        prompt_column, answer_column = columns.get("messages") or columns.get("prompt", ""), columns.get("response", "")
        prompt, answer = row.get(prompt_column), row.get(answer_column)
        if "messages" in columns or isinstance(prompt, list):
            if extra_input.strip():
                raise BadRow(f"column '{columns['input']}' cannot be added to a prompt that is a list of messages")
            context = chat.messages(prompt, prompt_column)
            is_complete = "messages" in columns and context and context[-1].role == "assistant"
            if answer is None:
                return context
            if is_complete and answer_column != "chosen" and "response" not in self.mapped:
                chat.notices.append(unused_column(answer_column, answer))
                return context
        else:
            content = joined(as_text(prompt, f"column '{prompt_column}'"), extra_input)
            context = [Message("user", content)] if content else []

        if isinstance(answer, list) or (isinstance(answer, dict) and answer.keys() & {"role", "from"}):
            completion = chat.messages(answer, answer_column)
        else:
            completion = [Message("assistant", as_text(answer, f"column '{answer_column}'"))]
        if completion and completion[0].role != "assistant" and answer_column == "chosen":
            context, completion = _split_at_choice(completion, row.get("rejected"))
        elif completion and completion[0].role != "assistant" and all(turn in completion for turn in context):
            context = []  # the answer column repeats the whole conversation
        elif not context and any(message.is_answer for message in completion):
            raise BadRow(f"the row has an answer and no prompt. For raw text, set {self.key}.columns.text=NAME")
        link_results([*history, *context, *completion])
        for message in context:
            message.given = True
        return history + context + completion


def _parse_written_messages(row: dict[str, Any], columns: dict[str, str], notices: list[Notice]) -> None:
    """Two cells that spell out messages are an exported chat. One alone may be a transcript to read or to write."""
    names = [columns.get("prompt", ""), columns.get("response", "")]
    if names[1] == "chosen":
        names.append("rejected")
    written = [name for name in names if is_written_messages(row.get(name))]
    if len(written) > 1:
        row.update({name: structured(row[name], f"column '{name}'") for name in written})
    elif written:
        found = f"with a list of messages spelled out in the column '{written[0]}'"
        notices.append(warning("messages_as_text", f"{found}, which is used as text. For a chat, set columns.messages"))


def _split_at_choice(chosen: list[Message], rejected: Any) -> tuple[list[Message], list[Message]]:
    """A whole preferred conversation: the turns that it shares with the rejected one, and the rest."""
    other = ChatReader([]).messages(rejected, "rejected") if isinstance(rejected, list) else chosen
    pairs = enumerate(zip(chosen[:-1], other, strict=False))
    shared = next((index for index, (one, two) in pairs if one != two), min(len(chosen) - 1, len(other)))
    return chosen[:shared], chosen[shared:]


def _is_media(value: Any) -> bool:
    return bool(_MEDIA_FILE.search(value) if isinstance(value, str) else value)


def _is_rejected(row: dict[str, Any], columns: dict[str, str], used: Set[str], notices: list[Notice]) -> bool:
    for name in VERDICTS:
        if name not in row or name in columns.values() or name in used:
            continue
        # Beside `completion` or messages, a label is a verdict. Elsewhere a 0 is more likely a class.
        is_verdict = name != "label" or "messages" in columns or columns.get("response") == "completion"
        flag = as_flag(row[name]) if is_verdict or str(row[name]).strip().isalpha() else None
        if flag is None and name != "label":
            raise BadRow(f"{name} is {brief(row[name])}, and can only be true or false")
        if flag is None:
            notices.append(unused_column(name, row[name]))
        elif not flag:
            return True
    return False


def _segments(segments: list[Any], notices: list[Notice]) -> RawText:
    """Axolotl's text without a template: each segment has a `text`, and a `label` that says whether it is trained."""
    text, masked = "", []
    for value in segments:
        segment = Fields(value, "a segment", [])
        own, flag = segment.text("text"), as_flag(segment.take("label"))
        if flag is None:
            raise BadRow("a segment needs label: true or false")
        notices += (unused_key(key, segment.what, item) for key, item in segment.unused().items())
        masked += [] if flag else [(len(text), len(text) + len(own))]
        text += own
    return RawText("", text, tuple(masked))


def _nested(value: Any, path: str) -> Any:
    for name in path.split("."):
        if isinstance(value, dict):
            value = next((item for key, item in value.items() if normal_name(key) == name), None)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return None
    return value


def _group_text(example: Example) -> str:
    if isinstance(example, Conversation):
        return "\0".join(message.content.strip() for message in example.messages if message.role == "user")
    if isinstance(example, RawText):
        return (example.prompt or example.text).strip()
    first_target = example.loss.index(True) if True in example.loss else 0
    return str(example.ids[:first_target] if first_target > 1 else example.ids)


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _short_text(value: Any) -> str | None:
    if value is None or isinstance(value, dict | list | bytes):
        return None
    text = as_text(value, "")
    return _encodable(text) if 0 < len(text) <= _EXTRA_CHARS else None


def _extras(row: dict[str, Any]) -> str | None:
    """Short values, kept so that `profile.group_by` needs no second pass over the files."""
    extras = {}
    for name, value in row.items():
        if isinstance(value, dict):
            extras.update({f"{name}.{normal_name(key)}": _short_text(item) for key, item in value.items()})
        elif text := _short_text(value):
            extras[name] = text
    return json.dumps({name: text for name, text in extras.items() if text}) if extras else None
