"""Running an unedited chat template. What it expects of a message is found by trying, not from its name."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import product
from typing import Any

from jinja2 import TemplateError

from sft_app.data.conversation import IMAGE, BadRow, Message, ToolCall
from sft_app.errors import InputError
from sft_app.internals.transformers import compile_chat_template

USE_CHATML = "model.chat_template=chatml"
_USUAL_KEYS = ("reasoning_content", "thinking", "reasoning")
_REASONING_KEYS = {"keys": _USUAL_KEYS, "more keys": (*_USUAL_KEYS, "thought", "thoughts", "think", "tool_plan")}

# Probe conversations. No template contains these words.
QUESTION = Message("user", "QzxQuestion")
ANSWER = Message("assistant", "QzxAnswer")
FOLLOW_UP = Message("user", "QzxFollowUp")
ARGUMENT = "QzxArgument"
CALL = Message("assistant", tool_calls=(ToolCall("qzx_tool", {"qzx_key": ARGUMENT}, "call_1"),))
REASONED = Message("assistant", "QzxAnswer", "QzxReasoning")
RESULT = Message("tool", "QzxResult", tool_call_id="call_1", name="qzx_tool")


def probe_tool(name: str = "qzx_tool") -> dict[str, Any]:
    properties = {"qzx_key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["qzx_key"]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


@dataclass(frozen=True)
class Dialect:
    """The form in which a template expects messages, tools and reasoning."""

    typed_parts: bool = False
    arguments_as_text: bool = False
    null_content: bool = False  # beside a tool call
    nine_character_ids: bool = False
    no_tools: str = "none"  # what stands for no tools: "none", "empty" or "undefined"; or "refused"
    reasoning: str = "keys"  # or "more keys", or the type of the part that holds it
    empty_reasoning: bool = False  # on an answer that has none
    arguments_beside_name: bool = False  # as well as under `function`


class Template:
    def __init__(self, text: str, name: str, variables: dict[str, Any]) -> None:
        self.name, self.source = name, text
        try:
            self._compiled = compile_chat_template(text)  # `apply_chat_template` would deep-copy on each render
        except TemplateError as error:
            raise self.refusal(f"is not valid Jinja (line {getattr(error, 'lineno', '?')}: {error})") from error
        # One clock for all renders, or a prompt rendered before midnight would not match its answer.
        self.now = datetime.now()
        self._variables = {"documents": None, "strftime_now": self.now.strftime, **variables}
        self.dialect = Dialect()
        self._find_content_dialect()
        self._find_call_dialect()
        self.renders_reasoning = self._find_reasoning_dialect()

    def with_source(self, text: str) -> "Template | None":
        """A template with the same variables and another text, or None if that text fails on a plain chat."""
        try:
            return Template(text, self.name, self._variables)
        except InputError:
            return None

    def refusal(self, reason: str) -> InputError:
        return InputError(f"The chat template {self.name} {reason}. Use another, such as {USE_CHATML}.")

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        prompt: bool,
        tools: list[dict[str, Any]] | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> str:
        variables = self._variables | arguments if arguments else self._variables
        try:
            return str(
                self._compiled.render(variables, messages=messages, add_generation_prompt=prompt, **self.tools(tools))
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(
                f"the chat template {self.name} fails on it: {str(error)[:300]} (another way: {USE_CHATML})"
            ) from None

    def tools(self, tools: list[dict[str, Any]] | None) -> dict[str, Any]:
        if tools or self.dialect.no_tools != "undefined":
            return {"tools": tools or ([] if self.dialect.no_tools == "empty" else None)}
        return {}

    def probe(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        needs_tools = self.dialect.no_tools == "refused" or any(message.tool_calls for message in messages)
        tools = [probe_tool()] if needs_tools else None
        return self.render([self.as_dict(message) for message in messages], prompt=prompt, tools=tools)

    def try_probe(self, messages: Sequence[Message]) -> str:
        """Renders as `probe` does, but returns "" if the template fails."""
        try:
            return self.probe(messages)
        except BadRow:
            return ""

    def as_dict(self, message: Message) -> dict[str, Any]:
        content: Any = message.content
        if message.images:
            pieces = filter(None, re.split(f"({IMAGE})", content))
            content = [{"type": "image"} if text == IMAGE else {"type": "text", "text": text} for text in pieces]
        elif self.dialect.typed_parts:
            content = [{"type": "text", "text": content}]
        entry = {"role": message.role, "content": content}
        if message.reasoning and (kind := self.dialect.reasoning) in _REASONING_KEYS:
            entry |= dict.fromkeys(_REASONING_KEYS[kind], message.reasoning)
        elif message.reasoning:
            thought = {"type": kind, kind: message.reasoning, "text": message.reasoning}
            entry["content"] = [thought, *[{"type": "text", "text": message.content}] * bool(message.content)]
        elif self.dialect.empty_reasoning and message.role == "assistant":
            entry["reasoning_content"] = ""
        if message.tool_calls:
            entry["tool_calls"] = [self._call_dict(call) for call in message.tool_calls]
            has_content = message.content or (isinstance(entry["content"], list) and message.reasoning)
            if self.dialect.null_content and not has_content:
                entry["content"] = None
        if message.tool_call_id:
            entry["tool_call_id"] = self._call_id(message.tool_call_id)
        if message.name:
            entry["name"] = message.name
        return entry

    def _call_dict(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = call.arguments
        if self.dialect.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = {"name": call.name, "arguments": arguments}
        entry: dict[str, Any] = {"id": self._call_id(call.id or ""), "type": "function", "function": function}
        return entry | function if self.dialect.arguments_beside_name else entry

    def _call_id(self, given: str) -> str:
        if self.dialect.nine_character_ids and not (len(given) == 9 and given.isalnum()):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    def _find_content_dialect(self) -> None:
        reasons = []
        ways = product(("none", "empty", "undefined", "refused"), (False, True), (False, True))
        for no_tools, empty_reasoning, typed_parts in ways:
            self.dialect = Dialect(typed_parts, no_tools=no_tools, empty_reasoning=empty_reasoning)
            try:
                text = self.probe([QUESTION, ANSWER])
                self.probe([QUESTION], prompt=True)
            except BadRow as error:
                cause = str(error).partition("fails on it: ")[2].partition(" (another way")[0]
                reasons.append(f"fails on a plain chat: {cause}")
                continue
            if QUESTION.content in text and ANSWER.content in text and f"'{ANSWER.content}'" not in text:
                return
            reasons.append("leaves out the question or the answer of a plain chat")
        raise self.refusal(reasons[0])

    def _find_call_dialect(self) -> None:
        plain = self.dialect
        for flat, short_ids, null_content, as_text in product((False, True), repeat=4):
            self.dialect = replace(
                plain,
                arguments_as_text=as_text,
                null_content=null_content,
                nine_character_ids=short_ids,
                arguments_beside_name=flat,
            )
            text = self.try_probe([QUESTION, CALL])
            # Python's notation or escaped quotes mean that the arguments were not encoded exactly once.
            if ARGUMENT in text and f": '{ARGUMENT}'" not in text and f'\\"{ARGUMENT}' not in text:
                return
        self.dialect = plain

    def _find_reasoning_dialect(self) -> bool:
        plain = self.dialect
        for kind in (*_REASONING_KEYS, "thinking", "reasoning"):
            self.dialect = replace(plain, reasoning=kind)
            text = self.try_probe([QUESTION, REASONED])
            text += self.try_probe([QUESTION, replace(CALL, reasoning=REASONED.reasoning)])
            # A template that takes any part for text would make the reasoning a part of the answer.
            is_apart = REASONED.reasoning + REASONED.content not in text and f"'{REASONED.reasoning}'" not in text
            is_text = kind not in _REASONING_KEYS and not re.search(rf"""['"]{kind}['"]""", self.source)
            if REASONED.reasoning in text and is_apart and not is_text:
                return True
        self.dialect = plain
        return False
