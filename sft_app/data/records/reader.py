"""One record in, one example out, with what the run keeps about its row."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from sft_app.config.data import SourceConfig
from sft_app.data.notices import (
    NO_ANSWER,
    PREFERRED_ONLY,
    REJECTED_ANSWER,
    TWO_SYSTEM_PROMPTS,
    missing_column,
)
from sft_app.data.readers.values import as_flag, as_record, as_text, joined, normal_name, structured
from sft_app.data.records.conversation import BadRow, Conversation, Example, Message, RawText, SkippedRow
from sft_app.data.records.forms import Form, advice, detect_form
from sft_app.data.records.messages import is_written_messages, read_messages, read_tools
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
    notices: list[Notice]


class RecordReader:
    def __init__(self, options: SourceConfig, system: str | None, key: str) -> None:
        self.mapped = {role: normal_name(name) for role, name in asdict(options.columns).items() if name}
        self.raw, self.system, self.key = options.raw, system, key
        self._unwanted = {role for role, name in asdict(options.columns).items() if name == ""}
        self._optional = {name for role, name in self.mapped.items() if role != "response"}
        self._forms: dict[tuple[str, ...], Form] = {}

    def read(self, value: Any) -> Record:
        row = self._columns(value)
        if any(_is_media(row[name]) for name in _MEDIA_COLUMNS.intersection(row).difference(self.mapped.values())):
            raise BadRow("the row has an image, audio or video, and only text can be trained on")
        names = tuple(row)
        if names not in self._forms:
            if len(self._forms) >= _CACHED_FORMS:
                self._forms.clear()
            self._forms[names] = detect_form(names, self.mapped, self._unwanted, self.key)
        form = self._forms[names]
        notices = [form.notice, *(missing_column(name) for name in self._optional if name not in row)]
        example = self._example(row, form.columns, notices)
        group = self._label(row, "group") or _group_text(example)
        return Record(
            example,
            group=int.from_bytes(hashlib.blake2b(group.encode(errors="replace"), digest_size=8).digest()),
            domain=self._label(row, "domain"),
            user_id=self._label(row, "id") if "id" in self.mapped else _short_text(row.get("id")),
            extras=_extras(row),
            notices=notices,
        )

    def _columns(self, value: Any) -> dict[str, Any]:
        """The values that are not null, by lower-case name."""
        row: dict[str, Any] = {}
        for name, item in as_record(value).items():
            if item is not None and row.setdefault(normal_name(name), item) is not item:
                raise BadRow(f"two columns are named '{normal_name(name)[:40]}', but for case or spaces")
        for path in self.mapped.values():
            if path not in row and (item := _nested(row, path)) is not None:
                row[path] = item
        return row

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
            return RawText("", text("text"))
        if _is_rejected(row, columns):
            raise SkippedRow(REJECTED_ANSWER)
        if "messages" not in columns and columns.get("response") not in row:
            raise SkippedRow(replace(NO_ANSWER, text=f"{NO_ANSWER.text}. {advice(tuple(row), columns, self.key)}"))
        if columns.get("response") == "chosen":
            notices.append(PREFERRED_ONLY)
        if self.raw:
            if columns.keys() - {"prompt", "input", "response"}:
                raise BadRow(f"{self.key}.raw=true needs a prompt and a response as text, and no more")
            return RawText(joined(text("prompt"), text("input")), text("response"))

        _parse_written_messages(row, columns, notices)
        messages = self._turns(row, columns, text("input"))
        questions = [message.content for message in messages if message.role == "user"]
        if questions and not any(map(str.strip, questions)) and any(message.is_answer for message in messages):
            raise BadRow("the user's turn is empty, so the answer has no prompt")
        if messages and (reasoning := text("reasoning")):
            messages[-1].reasoning = reasoning
        own = messages.pop(0).content if messages and messages[0].role == "system" else None
        if self.system and (own or text("system")):
            notices.append(TWO_SYSTEM_PROMPTS)
        system = joined(self.system or "", "" if text("system") == own else text("system"), own or "")
        if system or own is not None:
            messages.insert(0, Message("system", system or own or ""))
        tools = read_tools(row.get(columns["tools"]), columns["tools"]) if "tools" in columns else []
        arguments = structured(row.get("chat_template_kwargs"), "column 'chat_template_kwargs'") or {}
        if not isinstance(arguments, dict):
            raise BadRow("column 'chat_template_kwargs' is not an object")
        return Conversation(messages, tools, arguments)

    def _turns(self, row: dict[str, Any], columns: dict[str, str], extra_input: str) -> list[Message]:
        history = read_messages(row[columns["history"]], "history") if "history" in columns else []
        prompt_column, answer_column = columns.get("messages") or columns.get("prompt", ""), columns.get("response", "")
        prompt, answer = row.get(prompt_column), row.get(answer_column)
        if "messages" in columns or isinstance(prompt, list):
            if extra_input.strip():
                raise BadRow(f"column '{columns['input']}' cannot be added to a prompt that is a list of messages")
            context = read_messages(prompt, prompt_column)
            is_complete = "messages" in columns and context and context[-1].role == "assistant"
            if answer is None or (is_complete and answer_column != "chosen" and "response" not in self.mapped):
                return context
        else:
            content = joined(as_text(prompt, f"column '{prompt_column}'"), extra_input)
            context = [Message("user", content)] if content else []

        if isinstance(answer, list) or (isinstance(answer, dict) and answer.keys() & {"role", "from"}):
            completion = read_messages(answer, answer_column)
        else:
            completion = [Message("assistant", as_text(answer, f"column '{answer_column}'"))]
        if completion and completion[0].role != "assistant" and answer_column == "chosen":
            context, completion = _split_at_choice(completion, row.get("rejected"))
        elif completion and completion[0].role != "assistant" and all(turn in completion for turn in context):
            context = []  # the answer column repeats the whole conversation
        elif not context and any(message.is_answer for message in completion):
            raise BadRow(f"the row has an answer and no prompt. For raw text, set {self.key}.columns.text=NAME")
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
    other = read_messages(rejected, "rejected") if isinstance(rejected, list) else chosen
    pairs = enumerate(zip(chosen[:-1], other, strict=False))
    shared = next((index for index, (one, two) in pairs if one != two), min(len(chosen) - 1, len(other)))
    return chosen[:shared], chosen[shared:]


def _is_media(value: Any) -> bool:
    return bool(_MEDIA_FILE.search(value) if isinstance(value, str) else value)


def _is_rejected(row: dict[str, Any], columns: dict[str, str]) -> bool:
    if "label" not in row or "label" in columns.values():
        return False
    # Beside `completion` the label is a verdict. Elsewhere a 0 is more likely a class.
    is_verdict = columns.get("response") == "completion" or str(row["label"]).strip().isalpha()
    return is_verdict and as_flag(row["label"]) is False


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
