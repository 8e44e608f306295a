"""Detects from the column names which column holds the prompt, the answer, the messages and so on."""

import re
import shlex
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from typing import Any

from sft_app.config.data import ColumnsConfig
from sft_app.data.conversation import BadRow
from sft_app.data.formats import COLUMNS, HARMLESS
from sft_app.data.formats.interface import plain_key
from sft_app.data.notices import unused_column
from sft_app.data.records.grouping import is_chat_id
from sft_app.data.records.token_rows import TOKEN_COLUMNS
from sft_app.data.values import brief, normal_name
from sft_app.notices import Notice

_NAMES = {
    "messages": ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human", "inputs", "input_text"),
    "input": ("input", "context"),
    "response": (
        *("output", "response", "completion", "answer", "solution", "target", "assistant", "bot", "gpt"),
        *("outputs", "targets", "output_text", "target_text"),
    ),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "documents": ("documents",),
}
# Columns that say where a text is from. Any other column beside `text` might be its answer.
_PROVENANCE = {"id", "idx", "index", "uuid", "source", "url", "meta", "metadata", "timestamp", "date", "license"}
_OTHERS = {"text", "chosen", "rejected", "input_ids", "labels"}
_BESIDE_CONTENT = ("domain", "id", "group", "weight", "images")
_READ_ANYWAY = {"id", "idx", "uuid"}
VERDICTS = ("label", "kto_tag")
_LIKELY = {"prompt": ("text", *_NAMES["prompt"]), "response": ("reply", "chosen", *_NAMES["response"][:7])}
_UNLIKELY = re.compile(
    r"(^|[\W_])(id|name|author|model|score|rating|lang|language|bad|wrong)($|[\W_])|reject|negative|non_pref"
)


@dataclass(frozen=True)
class Form:
    """How rows with one set of columns are read. `columns` maps a role (or `text`, or `input_ids`) to its column."""

    columns: dict[str, str]
    notices: tuple[Notice, ...]  # for the summary: which columns are read, and each that is not
    unused: tuple[str, ...]
    chat_id: str | None  # the column that says which chat a row is a part of


def known_columns(mapped: ColumnsConfig) -> frozenset[str]:
    given = {normal_name(name) for name in asdict(mapped).values() if name}
    return frozenset(given.union(_OTHERS, COLUMNS - {"request", "body", "choices"}, *_NAMES.values()))


def detect_form(row: Mapping[str, Any], mapped: dict[str, str], disabled: Set[str], read: Set[str], key: str) -> Form:
    """`mapped` and `disabled` are the roles that `data.columns` sets and turns off. Expressions use those in `read`."""
    names, used = list(row), {*mapped.values(), *read}
    for role in ("messages", "prompt", "text"):
        if role in mapped and mapped[role] not in names:
            raise BadRow(f"there is no column '{mapped[role]}' for {key}.columns.{role}. {_listing(names)}")
    content = {role: name for role, name in mapped.items() if role not in _BESIDE_CONTENT}
    free = [name for name in names if name not in content.values()]
    found = dict(content)
    chat_id = None if "group" in {*mapped, *disabled} else next(filter(is_chat_id, free), None)
    used.update(filter(None, [chat_id]))

    def form(columns: dict[str, str]) -> Form:
        return _form(columns, row, used, chat_id)

    def find(role: str) -> None:
        candidates = [name for name in _NAMES[role] if name in free]
        if role in found or role in disabled or not candidates:
            return
        if len(candidates) > 1:
            choice = " or ".join(_override(key, role, name) for name in candidates)
            raise BadRow(f"more than one column could be the {role}. Choose with {choice}")
        found[role] = candidates[0]
        free.remove(candidates[0])

    if "text" in found:
        return form({"text": found["text"]})
    if not content and isinstance(row.get("segments"), list):
        return form({"text": "segments"})
    if not content and "input_ids" in names:
        return form({"input_ids": "input_ids"})
    if "response" not in found and "chosen" in free:
        found["response"] = "chosen"
    if "prompt" not in found:
        find("messages")
    if "messages" in found:
        # The messages usually hold the answer, so several candidate answer columns are not an error.
        if answers := [name for name in _NAMES["response"] if name in free]:
            found.setdefault("response", answers[0])
    else:
        find("prompt")
        if "prompt" not in found and "input" in free:
            found["prompt"] = free.pop(free.index("input"))
        for role in ("input", "response", "reasoning", "history"):
            find(role)
        if "history" in found and not found.keys() & {"prompt", "response"}:
            found["messages"] = found.pop("history")
    find("system")
    find("tools")
    if "documents" not in read:
        find("documents")

    if found.get("response") == "chosen" and "response" not in mapped:
        _check_chosen(names, {*found.values(), *used}, key)
    if found.keys() & {"messages", "prompt"} or found.get("response") == "chosen":
        return form(found)
    if "text" in names and not content and set(names) <= {"text", *_PROVENANCE, *used}:
        return form({"text": "text"})
    raise BadRow(f"the columns do not say which is the prompt and which the answer. {advice(row, found, key)}")


def _check_chosen(names: Sequence[str], used: Set[str], key: str) -> None:
    """With no rejected answer beside it, `chosen` may be a verdict on another column, or the number of one."""
    others = [name for name in names if name not in used and name not in _PROVENANCE and not name.endswith("_id")]
    if others and not any("reject" in name for name in others):
        raise BadRow(
            f"'chosen' has no 'rejected' beside it, so it may be a verdict and not an answer. {_listing(names)} "
            f"If it is the answer, set {key}.columns.response=chosen; if it is true or false, rename it to 'label'."
        )


def advice(row: Mapping[str, Any], found: dict[str, str], key: str) -> str:
    """Lists the row's columns and suggests overrides. It names only likely columns, since people paste these."""
    missing = [role for role in ("prompt", "response") if found.get(role) not in row]
    spare = [name for name in row if name not in found.values() and name not in _PROVENANCE]
    spare = [name for name in spare if not _UNLIKELY.search(name) and isinstance(row[name], str)]
    offered = {}
    for role in missing:
        named = [name for name in spare if any(word in name for word in _LIKELY[role])]
        if len(named) == 1:
            offered[role] = spare.pop(spare.index(named[0]))
    if len(rest := [role for role in missing if role not in offered]) == len(spare):
        offered |= dict(zip(rest, spare, strict=True))
    overrides = " ".join(_override(key, role, offered.get(role, "NAME")) for role in missing)
    values = ", ".join(f"{name[:40]} ({brief(value, 30)})" for name, value in list(row.items())[:30])
    raw = f" For raw text, set {key}.columns.text=text." if "text" in row else ""
    return f"Columns: {values or 'none'}. Name them, as in: {overrides} (or {key}.columns.messages=NAME).{raw}"


def _override(key: str, role: str, name: str) -> str:
    return shlex.quote(f"{key}.columns.{role}={name[:80]}")


def _listing(names: Sequence[str]) -> str:
    return f"Columns: {', '.join(name[:40] for name in names[:30]) or 'none'}."


def _form(found: dict[str, str], row: Mapping[str, Any], used: Set[str], chat_id: str | None) -> Form:
    roles = ", ".join(role if role == name else f"{name} as {role}" for role, name in sorted(found.items()))
    read = {*found.values(), *used, *(name.partition(".")[0] for name in used), *_READ_ANYWAY}
    if "input_ids" in found:
        read |= {*TOKEN_COLUMNS, "position_ids", "seq_lengths"}
    elif "text" not in found:
        read |= {"chat_template_kwargs", *VERDICTS, *["rejected"] * (found.get("response") == "chosen")}
    unused = tuple(name for name in row if name not in read and plain_key(name) not in HARMLESS)
    roles += f", {chat_id} as group" if chat_id else ""
    notices = (Notice("columns", f"read from {roles}"), *(unused_column(name, row[name]) for name in unused))
    return Form(found, notices, unused, chat_id)
