"""Lists of messages, as OpenAI, ShareGPT and their relatives write them."""

import json
import re
from typing import Any

from sft_app.data.readers.values import MAX_MESSAGES, as_flag, as_text, joined, normal_name, structured
from sft_app.data.records.conversation import BadRow, Message, ToolCall

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response", "tool_result"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LOSS_KEYS = ("weight", "loss", "loss_weight", "train", "training")
_NO_LOSS_KEY = "masked"
_PAIR_USER_KEYS = ("user", "human", "question", "prompt", "query", "instruction", "input")
_PAIR_ANSWER_KEYS = ("bot", "assistant", "gpt", "answer", "response", "completion", "output")
_PAIR_INPUT_KEYS = ("input", "context")
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


def read_messages(value: Any, column: str) -> list[Message]:
    entries = structured(value, f"column '{column}'") or []
    if isinstance(entries, dict):
        entries = [entries]
    if not isinstance(entries, list):
        raise BadRow(f"column '{column}' is not a list of messages")
    if all(isinstance(entry, list) and len(entry) == 2 and normal_name(str(entry[0])) in _ROLES for entry in entries):
        entries = [{"role": role, "content": content} for role, content in entries]
    messages: list[Message] = []
    for number, entry in enumerate(entries, 1):
        try:
            _append(messages, entry)
        except BadRow as error:
            raise BadRow(f"message {number} of '{column}': {error}") from None
        if len(messages) > MAX_MESSAGES:
            raise BadRow(f"the record is over the limit of {MAX_MESSAGES:,} messages")
    _link_results(messages)
    return messages


def is_written_messages(value: Any) -> bool:
    """Whether this is text that spells out a list of messages, as a CSV cell has to."""
    return isinstance(value, str) and bool(_WRITTEN_MESSAGES.fullmatch(value))


def read_tools(value: Any, column: str) -> list[dict[str, Any]]:
    """Tool definitions, each in OpenAI's wrapper, which is what templates expect."""
    entries = structured(value, f"column '{column}'") or []
    tools = []
    for entry in entries if isinstance(entries, list) else [entries]:
        tool = structured(entry, f"column '{column}'")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f"a tool in column '{column}' has no name")
        if function is tool:
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        tools.append(tool)
    return tools


def _first(entry: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := entry.get(key)) is not None:
            return value
    return None


def _append(messages: list[Message], entry: Any) -> None:
    if isinstance(entry, list) and len(entry) == 2:
        entry = {"user": entry[0], "bot": entry[1]}
    if not isinstance(entry, dict):
        raise BadRow("expected an object with a role and content, or a pair of user and answer")
    entry = {normal_name(key): item for key, item in entry.items()}
    spelling = _first(entry, _ROLE_KEYS)
    if spelling is None:
        messages += _pair(entry)
        return
    role = _ROLES.get(normal_name(str(spelling)))
    content = _first(entry, _CONTENT_KEYS)
    if role is None:
        raise BadRow(f"the role {str(spelling)[:40]!r} is not known; use system, user, assistant or tool")
    if any(entry.get(key) for key in ("image", "images", "audio", "video")):
        raise BadRow("it has an image, audio or video, and only text can be trained on")
    if role == "call":
        _append_calls(messages, _calls(content), _masked(entry))
    elif role == "assistant":
        messages.append(_answer(entry, content))
    elif content is None and (role == "user" or not any(key in entry for key in _CONTENT_KEYS)):
        raise BadRow(f"a {role} message has no content")
    elif entry.get("tool_calls") or entry.get("function_call"):
        raise BadRow(f"a {role} message has tool calls, which only the assistant can make")
    else:
        is_data = role == "tool" and isinstance(content, dict | list) and not _is_parts(content)
        text = json.dumps(content, ensure_ascii=False, default=str) if is_data else _content(content)[0]
        messages.append(
            Message(role, text, tool_call_id=_optional(entry, "tool_call_id"), name=_optional(entry, "name"))
        )


def _pair(entry: dict[str, Any]) -> list[Message]:
    user_keys, answer_keys, input_keys = (
        [key for key in keys if entry.get(key) is not None]
        for keys in (_PAIR_USER_KEYS, _PAIR_ANSWER_KEYS, _PAIR_INPUT_KEYS)
    )
    if not user_keys or (not any(key in entry for key in _PAIR_ANSWER_KEYS) and len(entry) > 1):
        raise BadRow(f"it has no role, and is not a pair of user and answer (keys: {', '.join(entry)[:200]})")
    for part, keys in (("prompt", [key for key in user_keys if key not in input_keys]), ("answer", answer_keys)):
        if len(keys) > 1:
            raise BadRow(f"either '{keys[0]}' or '{keys[1]}' could be the {part}; remove one of them")
    system = [Message("system", as_text(entry["system"], "the system prompt"))] if entry.get("system") else []
    prompt = joined(*(as_text(entry[key], "the prompt") for key in dict.fromkeys([user_keys[0], *input_keys])))
    answer = {key: entry.get(key) for key in (*_REASONING_KEYS, *_LOSS_KEYS, _NO_LOSS_KEY, "tool_calls")}
    return [*system, Message("user", prompt), _answer(answer, as_text(_first(entry, _PAIR_ANSWER_KEYS), "the answer"))]


def _answer(entry: dict[str, Any], content: Any) -> Message:
    text, thoughts = _content(content)
    reasoning = as_text(_first(entry, _REASONING_KEYS), "the reasoning") or thoughts
    calls = _calls(entry.get("tool_calls") or entry.get("function_call"))
    return Message("assistant", text, reasoning, calls, name=_optional(entry, "name"), masked=_masked(entry))


def _optional(entry: dict[str, Any], key: str) -> str | None:
    return as_text(entry.get(key), key) or None


def _masked(entry: dict[str, Any]) -> bool:
    flags = {key: as_flag(entry[key]) for key in (*_LOSS_KEYS, _NO_LOSS_KEY) if entry.get(key) is not None}
    for key, flag in flags.items():
        if flag is None:
            raise BadRow(f"{key} is {str(entry[key])[:40]}, and a turn can only be on (1, true) or off (0, false)")
    return bool(flags.pop(_NO_LOSS_KEY, False)) or not all(flags.values())


def _is_parts(content: Any) -> bool:
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image", "audio", "input_audio", "video")
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and part.get("type") in kinds and len(part) <= 3 for part in content)


def _content(content: Any) -> tuple[str, str]:
    """The text and the reasoning, from a string or from typed parts."""
    if not isinstance(content, list):
        return as_text(content, "the content"), ""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content:
        if not isinstance(part, dict):
            texts.append(as_text(part, "a part"))
            continue
        kind = part.get("type") or ("text" if "text" in part else next(iter(part), "empty"))
        if kind in ("text", "input_text", "output_text") and (text := _first(part, ("text", "content"))) is not None:
            (thoughts if part.get("thought") is True else texts).append(as_text(text, "a text part"))
        elif kind in ("thinking", "reasoning"):
            thoughts.append(_content(_first(part, (kind, "text")))[0])
        else:
            raise BadRow(f"it has a part of type {str(kind)[:40]!r}, and only text can be trained on")
    return "".join(texts), "".join(thoughts)


def _calls(value: Any) -> tuple[ToolCall, ...]:
    entries = structured(value, "the tool call") or []
    calls = []
    for entry in entries if isinstance(entries, list) else [entries]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise BadRow("a tool call has no name")
        arguments = _first(function, ("arguments", "parameters", "args", "input"))
        for _ in range(2):  # some exports encode the JSON string a second time
            arguments = structured(arguments, "the arguments of a tool call")
        if not isinstance(arguments, dict | None):
            raise BadRow("the arguments of a tool call are not a JSON object")
        calls.append(ToolCall(as_text(function["name"], "a tool's name"), arguments or {}, _optional(entry, "id")))
    return tuple(calls)


def _append_calls(messages: list[Message], calls: tuple[ToolCall, ...], masked: bool) -> None:
    """ShareGPT gives a call a turn of its own, though it belongs to the assistant's turn before it."""
    if not calls:
        raise BadRow("a tool call is empty")
    if messages and messages[-1].role == "assistant" and messages[-1].masked == masked:
        messages[-1].tool_calls += calls
    else:
        messages.append(Message("assistant", tool_calls=calls, masked=masked))


def _link_results(messages: list[Message]) -> None:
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
