"""Whether all of a chat's content is still there in the text that a template made of it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from sft_app.data.chat.template import USE_CHATML, probe_tool
from sft_app.data.conversation import IMAGE, BadRow, Conversation, Message, ToolCall

WORD = re.compile(r"[^\W_]+")
KINDS = {"system": "the system prompt", "user": "a user's turn", "tool": "tool results"}
DOCUMENTS = "documents"
_TAG = re.compile(r"</?\w+>")
_NEARBY = 2000


class Dropped(BadRow):
    def __init__(self, kind: str, template: str) -> None:
        self.fix = "data.format.prompt to put them into the prompt, or data.columns.documents= to leave them out"
        if kind != DOCUMENTS:
            self.fix = USE_CHATML
        super().__init__(f"the chat template {template} drops or changes part of {kind} (another way: {self.fix})")
        self.kind = kind


def require_pieces(pieces: Iterator[tuple[str, str]], text: str, template: str) -> None:
    position = 0  # pieces mostly come in their order, and a search from the start would be quadratic
    for kind, piece in pieces:
        if (found := text.find(piece.strip(), position, position + len(piece) + _NEARBY)) < 0:
            found = text.find(piece.strip())
        if found >= 0:
            position = found + len(piece.strip())
        elif not words_in_order(piece, text):
            raise Dropped(kind, template)


def pieces_of_answer(message: Message) -> Iterator[tuple[str, str]]:
    for call in message.tool_calls:
        yield "tool calls", call.name
        yield from (("tool calls", value) for value in call.arguments.values() if isinstance(value, str))
    yield "reasoning", message.reasoning
    yield "the text beside a tool call" if message.tool_calls else "an answer", message.content


def documents_of(chat: Conversation) -> list[dict[str, Any]]:
    documents = chat.template_args.get("documents")
    return [document for document in documents if isinstance(document, dict)] if isinstance(documents, list) else []


def pieces_of_prompt(chat: Conversation, end: int) -> Iterator[tuple[str, str]]:
    for tool in chat.tools:
        yield "tool definitions", tool["function"]["name"]
    for document in documents_of(chat):
        yield DOCUMENTS, max((value for value in document.values() if isinstance(value, str)), key=len, default="")
    for message in chat.messages[:end]:
        if message.role in KINDS:
            yield from ((KINDS[message.role], text) for text in message.content.split(IMAGE))
        elif not message.tool_calls:
            # Templates drop earlier reasoning on purpose, also where the content holds it between tags.
            yield "an earlier answer", _TAG.split(message.content)[-1]
        for call in message.tool_calls:
            yield "tool calls", call.name


def words_in_order(piece: str, text: str) -> bool:
    """Whether `text` has the words of `piece` in order. A template may trim or quote a text, or rewrite its tags."""
    position = 0
    for word in WORD.findall(_TAG.sub(" ", piece)):
        found = text.find(word, position)
        if found < 0:
            return False
        position = found + len(word)
    return True


def with_placeholders(chat: Conversation) -> Conversation:
    words = (f"qzx{number}q" for number in count())
    messages = [
        replace(
            message,
            content=message.content and next(words),
            marked=None,
            images=(),
            reasoning=message.reasoning and next(words),
            tool_calls=tuple(ToolCall(next(words), {"qzx_key": next(words)}, call.id) for call in message.tool_calls),
        )
        for message in chat.messages
    ]
    return Conversation(messages, [probe_tool(next(words)) for _ in chat.tools], chat.template_args)
