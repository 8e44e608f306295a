"""Which columns of a record hold what. Decided from their names, once for each set of names."""

import shlex
from collections.abc import Sequence, Set
from dataclasses import asdict, dataclass

from sft_app.config.data import ColumnsConfig
from sft_app.data.readers.values import normal_name
from sft_app.data.records.conversation import BadRow
from sft_app.data.records.token_rows import TOKEN_COLUMNS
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
}
# Columns that say where a text is from. Any other column beside `text` might be its answer.
_PROVENANCE = {"id", "idx", "index", "uuid", "source", "url", "meta", "metadata", "timestamp", "date", "license"}
_OTHERS = {"text", "chosen", "rejected", "input_ids", "labels"}
_READ_ANYWAY = {"id", "label", "rejected", "chat_template_kwargs", *TOKEN_COLUMNS}


@dataclass(frozen=True)
class Form:
    """For each role in `_NAMES`, and `text` and `input_ids`, the column that has it."""

    columns: dict[str, str]
    notice: Notice  # for the summary


def known_columns(mapped: ColumnsConfig) -> frozenset[str]:
    given = {normal_name(name) for name in asdict(mapped).values() if name}
    return frozenset(given.union(_OTHERS, *_NAMES.values()))


def detect_form(names: Sequence[str], mapped: dict[str, str], unwanted: Set[str], key: str) -> Form:
    """`names` are the record's columns that have a value. The user has `mapped` some roles, and turned some off."""
    for role in ("messages", "prompt", "text"):
        if role in mapped and mapped[role] not in names:
            raise BadRow(f"there is no column '{mapped[role]}' for {key}.columns.{role}. {_listing(names)}")
    content = {role: name for role, name in mapped.items() if role not in ("domain", "id", "group")}
    free = [name for name in names if name not in content.values()]
    found = dict(content)

    def find(role: str) -> None:
        candidates = [name for name in _NAMES[role] if name in free]
        if role in found or role in unwanted or not candidates:
            return
        if len(candidates) > 1:
            choice = " or ".join(_override(key, role, name) for name in candidates)
            raise BadRow(f"more than one column could be the {role}. Choose with {choice}")
        found[role] = candidates[0]
        free.remove(candidates[0])

    if "text" in found:
        return _form({"text": found["text"]}, names, mapped)
    if not content and "input_ids" in names:
        return _form({"input_ids": "input_ids"}, names, mapped)
    if "response" not in found and "chosen" in free:
        found["response"] = "chosen"
    if "prompt" not in found:
        find("messages")
    if "messages" in found:
        # The messages usually hold the answer, so a column that might be one is no cause for doubt.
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

    if found.get("response") == "chosen" and "response" not in mapped:
        _check_chosen(names, {*found.values(), *mapped.values()}, key)
    if found.keys() & {"messages", "prompt"} or found.get("response") == "chosen":
        return _form(found, names, mapped)
    if "text" in names and not content and set(names) <= {"text", *_PROVENANCE, *mapped.values()}:
        return _form({"text": "text"}, names, mapped)
    raise BadRow(f"the columns do not say which is the prompt and which the answer. {advice(names, found, key)}")


def _check_chosen(names: Sequence[str], used: Set[str], key: str) -> None:
    """With no rejected answer beside it, `chosen` may be a verdict on another column, or the number of one."""
    others = [name for name in names if name not in used and name not in _PROVENANCE and not name.endswith("_id")]
    if others and not any("reject" in name for name in others):
        raise BadRow(
            f"'chosen' has no 'rejected' beside it, so it may be a verdict and not an answer. {_listing(names)} "
            f"If it is the answer, set {key}.columns.response=chosen; if it is true or false, rename it to 'label'."
        )


def advice(names: Sequence[str], found: dict[str, str], key: str) -> str:
    """The columns, and the overrides that most likely fit them."""
    spare = [name for name in names if name not in _PROVENANCE and not name.endswith("_id")]
    spare = [name for name in spare if name not in found.values()]
    if "text" in spare:
        spare.insert(0, spare.pop(spare.index("text")))
    missing = [role for role in ("prompt", "response") if found.get(role) not in names]
    if missing == ["response"]:
        spare.sort(key=lambda name: not any(word in name for word in _NAMES["response"]))
    overrides = " ".join(
        _override(key, role, name) for role, name in zip(missing, [*spare, "NAME", "NAME"], strict=False)
    )
    raw = f" For raw text, set {key}.columns.text=text." if "text" in names else ""
    return f"{_listing(names)} Name them, as in: {overrides} (or {key}.columns.messages=NAME).{raw}"


def _override(key: str, role: str, name: str) -> str:
    return shlex.quote(f"{key}.columns.{role}={name[:80]}")


def _listing(names: Sequence[str]) -> str:
    return f"Columns: {', '.join(name[:40] for name in names[:30]) or 'none'}."


def _form(found: dict[str, str], names: Sequence[str], mapped: dict[str, str]) -> Form:
    used = ", ".join(role if role == name else f"{name} as {role}" for role, name in sorted(found.items()))
    unused = sorted(set(names) - set(found.values()) - set(mapped.values()) - _READ_ANYWAY)
    text = f"read from {used}" + (f" (not used: {', '.join(unused)[:200]})" if unused else "")
    return Form(found, Notice("columns", text))
