"""Reads a row into an example, with the row's group, domain, id and weight."""

import json
import re
from collections.abc import Set
from dataclasses import asdict, dataclass, replace
from typing import Any

from sft_app.config.data import SourceConfig
from sft_app.data.conversation import BadRow, Conversation, Example, Message, RawText, SkippedRow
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
    images_from,
    missing_column,
    unused_column,
    unused_key,
)
from sft_app.data.records.expressions import RowExpressions
from sft_app.data.records.forms import VERDICTS, Form, advice, detect_form
from sft_app.data.records.grouping import chat_id_hash, hashed, opening_hashes, prompt_hash
from sft_app.data.records.images import attach_images, column_images, find_image_column
from sft_app.data.records.loss_flags import as_weight
from sft_app.data.records.messages import (
    ChatReader,
    is_written_messages,
    link_results,
    read_tools,
)
from sft_app.data.records.token_rows import read_tokenized
from sft_app.data.records.transcripts import read_transcripts
from sft_app.data.values import as_flag, as_record, as_text, brief, joined, normal_name, require_readable, structured
from sft_app.notices import Notice
from sft_app.redaction import masked

_EXTRA_CHARS = 100
_CACHED_FORMS = 1000


@dataclass(slots=True)
class Record:
    example: Example
    group: int  # the hash of `columns.group`, or else of the prompt
    openings: list[int]  # see `opening_hashes`. Empty with `columns.group`
    chat: int  # the hash of the id of the chat that the row is a part of, or 0
    domain: str | None
    user_id: str | None
    extras: str | None
    weight: float


class RecordReader:
    """Reads one source's rows. With `markers`, text that has a chat template's markers is parsed into messages."""

    def __init__(
        self,
        options: SourceConfig,
        system: str | None,
        key: str,
        fingerprint: str = "",
        *,
        markers: bool = True,
        takes_images: bool = False,
    ) -> None:
        self._takes_images = takes_images
        self._fingerprint, self._markers = fingerprint, markers
        self.mapped = {role: normal_name(name) for role, name in asdict(options.columns).items() if name}
        self.raw, self.system, self.key = options.raw, system, key
        self.expressions = RowExpressions(options, key)
        self._disabled = {role for role, name in asdict(options.columns).items() if name == ""}
        self._optional = {name for role, name in self.mapped.items() if role != "response"}
        self.mapped |= {role: f"format.{role}" for role in self.expressions.templates}
        if "prompt" in self.expressions.templates:
            self._disabled.add("input")
        # Once the user has mapped the content columns, no provider's format may rewrite the row.
        self._rewrites = frozenset() if self.mapped.keys() & {"messages", "prompt", "response", "text"} else COLUMNS
        self._forms: dict[tuple[str, ...], Form | BadRow] = {}

    def read(self, value: Any, notices: list[Notice] | None = None) -> Record:
        """Appends to `notices`, even if it then raises SkippedRow or BadRow."""
        notices, record = [] if notices is None else notices, as_record(value)
        row = self._columns(record)
        if self.expressions:
            nulls = [normal_name(name) for name, item in record.items() if item is None]
            notices += (has_column(name) for name in (*row, *nulls))
            if not self.expressions.apply(row, nulls, notices):
                raise SkippedRow(FILTERED)
        extras = _extras(row)
        if not self._rewrites.isdisjoint(row):
            for chat_format in FORMATS:
                if chat_format.row and not row.keys().isdisjoint(chat_format.columns):
                    chat_format.row(row)
        form = self._form(row)
        require_readable(row, (*form.columns.values(), *self.mapped.values(), *self.expressions.columns, *VERDICTS))
        image_column = ""
        if "images" not in self._disabled:
            named = self.mapped.get("images")
            image_column = find_image_column(row, form.unused, named, self.key, takes_images=self._takes_images)
        row_notices = [*form.notices, *(missing_column(name) for name in self._optional if name not in row)]
        if image_column in form.unused:
            del row_notices[1 + form.unused.index(image_column)]
        columns = read_transcripts(row, form.columns, self.key, markers=self._markers, raw=self.raw)
        example, weight = self._example(row, columns, row_notices), self._weight(row)
        images = column_images(row[image_column], image_column) if image_column else []
        if self.expressions.needs_images and not images:
            raise BadRow(self.expressions.needs_images)
        if isinstance(example, Conversation):
            looks_for_marks = self._takes_images and "images" not in self._disabled
            attach_images(example.messages, images, self.key, takes_images=looks_for_marks)
        elif images:
            raise BadRow(f"the image in '{image_column}' needs a chat, and this row is raw text or token ids")
        notices += row_notices + [images_from(image_column)] * bool(images)
        group = self._label(row, "group")
        chat_id = _short_text(row.get(form.chat_id)) if form.chat_id else None
        return Record(
            example,
            group=hashed(group) if group else prompt_hash(example),
            openings=[] if group else opening_hashes(example),
            chat=chat_id_hash(chat_id.strip(), self._fingerprint) if chat_id and chat_id.strip() else 0,
            domain=self._label(row, "domain"),
            user_id=self._label(row, "id") if "id" in self.mapped else _short_text(row.get("id")),
            extras=extras,
            weight=weight,
        )

    def _form(self, row: dict[str, Any]) -> Form:
        if (names := tuple(row)) not in self._forms:
            if len(self._forms) >= _CACHED_FORMS:
                self._forms.clear()
            try:
                self._forms[names] = detect_form(row, self.mapped, self._disabled, self.expressions.columns, self.key)
            except BadRow as error:
                self._forms[names] = error  # so that all such rows get the first one's message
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

        self._parse_written_messages(row, columns)
        chat = ChatReader(notices)
        messages = self._turns(row, columns, text("input"), chat)
        questions = [message.content for message in messages if message.role == "user"]
        if questions and not any(map(str.strip, questions)) and any(message.is_answer for message in messages):
            raise BadRow("the user's turn is empty, so the answer has no prompt")
        if messages and (reasoning := text("reasoning")):
            messages[-1].reasoning = reasoning
        in_turn = messages.pop(0).content if messages and messages[0].role == "system" else None
        in_column = chat.text(row.get(columns["system"]), columns["system"]) if "system" in columns else ""
        if self.system and (in_turn or in_column):
            notices.append(TWO_SYSTEM_PROMPTS)
        system = joined(self.system or "", "" if in_column == in_turn else in_column, in_turn or "")
        if system or in_turn is not None:
            messages.insert(0, Message("system", system or in_turn or ""))
        arguments = structured(row.get("chat_template_kwargs"), "column 'chat_template_kwargs'") or {}
        if not isinstance(arguments, dict):
            raise BadRow("column 'chat_template_kwargs' is not an object")
        if documents := _documents(row.get(columns.get("documents", ""))):
            arguments = {"documents": documents} | arguments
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

    def _parse_written_messages(self, row: dict[str, Any], columns: dict[str, str]) -> None:
        """Parses prompt and answer if both spell out a list of messages. One alone is ambiguous: it may be text."""
        names = {role: columns.get(role, "") for role in ("prompt", "response")}
        if names["response"] == "chosen":
            names["rejected"] = "rejected"
        written = {role: name for role, name in names.items() if is_written_messages(row.get(name))}
        if len(written) > 1:
            row.update({name: structured(row[name], f"column '{name}'") for name in written.values()})
        elif written and (role := min(written)) in columns and role not in self.mapped:
            name = written[role]
            raise BadRow(
                f"column '{name}' spells out a list of messages. If they are the chat, set "
                f"{self.key}.columns.messages={name}; if they are text, {self.key}.columns.{role}={name}"
            )


def _documents(value: Any) -> list[dict[str, Any]]:
    """The row's documents in the form that templates take: objects with a `text`, and often a `title`."""
    if isinstance(value, str):
        value = (
            structured(value, "the documents") if re.match(r"""\s*(\[\s*[]{"']|\{\s*["'])""", value) else value.strip()
        )
    entries = value if isinstance(value, list) else [value] if value else []
    return [entry if isinstance(entry, dict) else {"text": as_text(entry, "a document")} for entry in entries]


def _split_at_choice(chosen: list[Message], rejected: Any) -> tuple[list[Message], list[Message]]:
    """Splits a chosen conversation into the turns that it shares with the rejected one, and the rest."""
    other = ChatReader([]).messages(rejected, "rejected") if isinstance(rejected, list) else chosen
    pairs = enumerate(zip(chosen[:-1], other, strict=False))
    shared = next((index for index, (left, right) in pairs if left != right), min(len(chosen) - 1, len(other)))
    return chosen[:shared], chosen[shared:]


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
        piece, flag = segment.text("text"), as_flag(segment.take("label"))
        if flag is None:
            raise BadRow("a segment needs label: true or false")
        notices += (unused_key(key, segment.what, item) for key, item in segment.unused().items())
        masked += [] if flag else [(len(text), len(text) + len(piece))]
        text += piece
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
    return (
        json.dumps({name: masked(text) if "://" in text else text for name, text in extras.items() if text})
        if extras
        else None
    )
