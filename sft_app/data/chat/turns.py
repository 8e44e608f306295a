"""From a conversation to texts, with the span of each answer. docs/masks.md gives the rules.

An answer is what the template writes for the finished turn, beyond the prompt that it writes when asked for that
turn. Answers share one text wherever that leaves each with exactly its own prompt.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from sft_app.data.chat.endings import Endings, common_prefix
from sft_app.data.chat.template import USE_CHATML, Template, probe_tool
from sft_app.data.records.conversation import BadRow, Conversation, Message, ToolCall
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

_ANCHOR = "QzxAnchor"
_UNIT = re.compile(r"<[^<>\s]{1,40}>|\w+|\S")
_TAG = re.compile(r"</?\w+>")
_WORD = re.compile(r"[^\W_]+")
_CACHED_SHAPES = 10_000
_KINDS = {"system": "the system prompt", "user": "a user's turn", "tool": "tool results"}


class Span(NamedTuple):
    start: int
    end: int  # just past the stop token


@dataclass(slots=True)
class Rendered:
    text: str
    answers: list[Span]


class _Dropped(BadRow):
    def __init__(self, kind: str, template: str) -> None:
        super().__init__(f"the chat template {template} drops or changes part of {kind} (another way: {USE_CHATML})")
        self.kind = kind


class TurnRenderer:
    def __init__(self, template: Template, endings: Endings) -> None:
        self.template, self.endings = template, endings
        self._sound_shapes: set[tuple[Any, ...]] = set()

    def render(self, chat: Conversation, answers: list[int], notices: list[Notice]) -> list[Rendered]:
        """`answers` are the indices of the messages to supervise."""
        self._check_shape(chat, answers)
        return self._render(chat, answers, notices)

    def _render(self, chat: Conversation, answers: list[int], notices: list[Notice]) -> list[Rendered]:
        entries = [self.template.as_dict(message) for message in chat.messages]
        samples: list[Rendered] = []
        for index in answers:
            prompt, answer = self._prompt_and_answer(chat, entries, index, notices)
            answer, trailer = self._end_with_stop(answer, chat.messages[index])
            self._require(_pieces_of_answer(chat.messages[index]), answer)
            spans = [Span(len(prompt), len(prompt) + len(answer))]
            for earlier in samples[::-1]:
                if prompt.startswith(earlier.text[: earlier.answers[-1].end]):
                    samples.remove(earlier)
                    spans = sorted(earlier.answers + spans)
            samples.append(Rendered(prompt + answer + trailer, spans))
        self._require(_pieces_of_prompt(chat, answers[-1]), prompt)
        return samples

    def _run(self, chat: Conversation, entries: list[dict[str, Any]], *, prompt: bool) -> str:
        return self.template.render(entries, prompt=prompt, tools=chat.tools, arguments=chat.template_args)

    def _prompt_and_answer(
        self, chat: Conversation, entries: list[dict[str, Any]], index: int, notices: list[Notice]
    ) -> tuple[str, str]:
        prompt = self._run(chat, entries[:index], prompt=True)
        finished = self._run(chat, entries[: index + 1], prompt=False)
        if not finished.startswith(prompt):
            return self._join_at_header(chat, entries, index, prompt, finished, notices)
        start, header = len(prompt), self.endings.header
        if finished.startswith(header, start) and not prompt.endswith(header):
            start += len(header)
        return finished[:start], finished[start:]

    def _join_at_header(
        self,
        chat: Conversation,
        entries: list[dict[str, Any]],
        index: int,
        prompt: str,
        finished: str,
        notices: list[Notice],
    ) -> tuple[str, str]:
        """The two renders differ, in the history or at the prompt's end. Take the history from the prompt."""
        # A mark at the end of the previous message shows where the history ends in each render.
        previous = chat.messages[index - 1]
        marked = [*entries[: index - 1], self.template.as_dict(replace(previous, content=previous.content + _ANCHOR))]
        _, found, prompt_tail = self._run(chat, marked, prompt=True).rpartition(_ANCHOR)
        _, also_found, turn_tail = self._run(chat, [*marked, entries[index]], prompt=False).rpartition(_ANCHOR)
        if not (found and also_found):
            raise _Dropped(_KINDS.get(previous.role, "an answer"), self.template.name)
        prompt_end, answer_start = _common_start(prompt_tail, turn_tail)
        unmet, answer = prompt_tail[prompt_end:], turn_tail[answer_start:]
        if not (prompt.endswith(prompt_tail) and finished.endswith(answer)):
            raise self._unclear()
        if unmet.strip():
            history = self._run(chat, entries[:index], prompt=False)
            generation_prompt = prompt[len(common_prefix(prompt, history)) :]
            if len(unmet.strip()) >= len(generation_prompt.strip()):
                # No part of the header matched, so only the answer's own text is sure to lie past it.
                message = chat.messages[index]
                own_text = (message.reasoning or message.content).strip()
                if not own_text or own_text not in answer or unmet.strip() != generation_prompt.strip():
                    raise self._unclear()
                answer_start += answer.index(own_text)
            found = f"with an answer that the template writes without the end of its generation prompt, {unmet[:60]!r}"
            notices.append(warning("unmet_prompt", f"{found}. They are trained as written: see docs/masks.md"))
        return prompt[: len(prompt) - len(prompt_tail)] + turn_tail[:answer_start], turn_tail[answer_start:]

    def _unclear(self) -> BadRow:
        return BadRow(
            f"the chat template {self.template.name} writes this answer so unlike its prompt that the two "
            f"cannot be joined (another way: {USE_CHATML})"
        )

    def _end_with_stop(self, answer: str, message: Message) -> tuple[str, str]:
        """The answer through its stop token, and the rest."""
        for ending in (self.endings.call, self.endings.plain) if message.tool_calls else (self.endings.plain,):
            if ending.addition:
                return answer + ending.addition, ""
            if answer.endswith(ending.stop + ending.trailer):
                return answer[: len(answer) - len(ending.trailer)], ending.trailer
        self._require(_pieces_of_answer(message), answer)
        body, stop, trailer = answer.rpartition(self.endings.plain.stop)
        if not stop or _WORD.search(_UNIT.sub(lambda unit: "" if unit[0][0] == "<" else unit[0], trailer)):
            raise BadRow(
                f"the chat template {self.template.name} ends an answer without its stop token "
                f"{self.endings.plain.stop} (another way: {USE_CHATML})"
            )
        return body + stop, trailer

    def _require(self, pieces: Iterator[tuple[str, str]], text: str) -> None:
        for kind, piece in pieces:
            if piece not in text and not _words_in_order(piece, text):
                raise _Dropped(kind, self.template.name)

    def _check_shape(self, chat: Conversation, answers: list[int]) -> None:
        """Refuse a template that has no place for some kind of content.

        Real text can turn up in the output by chance, so this renders unique words in its place, once per shape.
        """
        turns = tuple((m.role, bool(m.content), bool(m.reasoning), len(m.tool_calls)) for m in chat.messages)
        shape = (
            turns,
            tuple(answers),
            len(chat.tools),
            json.dumps(chat.template_args, default=str) if chat.template_args else None,
        )
        if shape in self._sound_shapes:
            return
        # Of answers that look alike, and follow turns that look alike, the last stands for all.
        distinct = {turns[max(index - 2, 0) : index + 1]: index for index in answers}
        try:
            self._render(_with_placeholders(chat), sorted(distinct.values()), [])
        except _Dropped as dropped:
            raise InputError(
                f"the chat template {self.template.name} does not render {dropped.kind}, so that part of the row "
                f"would be lost. Set {USE_CHATML}, or use a model whose template renders it."
            ) from None
        except BadRow:
            return  # the row itself will show whether it has this fault
        if len(self._sound_shapes) >= _CACHED_SHAPES:
            self._sound_shapes.clear()
        self._sound_shapes.add(shape)


def _common_start(prompt: str, turn: str) -> tuple[int, int]:
    """Where the two texts part, in each. Compares whole markers and words, and lets white space differ."""
    in_prompt = in_turn = 0
    for one, other in zip(_UNIT.finditer(prompt), _UNIT.finditer(turn), strict=False):
        if one[0] != other[0]:
            break
        in_prompt, in_turn = one.end(), other.end()
    if turn.startswith(prompt[in_prompt:], in_turn):
        return len(prompt), in_turn + len(prompt) - in_prompt
    same = common_prefix(prompt[in_prompt:], turn[in_turn:])
    blank = len(same) - len(same.lstrip())
    return in_prompt + blank, in_turn + blank


def _pieces_of_answer(message: Message) -> Iterator[tuple[str, str]]:
    for call in message.tool_calls:
        yield "tool calls", call.name
        yield from (("tool calls", value) for value in call.arguments.values() if isinstance(value, str))
    yield "reasoning", message.reasoning
    yield "the text beside a tool call" if message.tool_calls else "an answer", message.content


def _pieces_of_prompt(chat: Conversation, end: int) -> Iterator[tuple[str, str]]:
    for tool in chat.tools:
        yield "tool definitions", tool["function"]["name"]
    for message in chat.messages[:end]:
        if message.role in _KINDS:
            yield _KINDS[message.role], message.content
        elif not message.tool_calls:
            # Templates drop earlier reasoning on purpose, also where the content holds it between tags.
            yield "an earlier answer", _TAG.split(message.content)[-1]
        for call in message.tool_calls:
            yield "tool calls", call.name


def _words_in_order(piece: str, text: str) -> bool:
    """Allows for a template that trims the text, quotes it, or lays out its tags anew."""
    position = 0
    for word in _WORD.findall(_TAG.sub(" ", piece)):
        found = text.find(word, position)
        if found < 0:
            return False
        position = found + len(word)
    return True


def _with_placeholders(chat: Conversation) -> Conversation:
    words = (f"qzx{number}q" for number in count())
    messages = [
        replace(
            message,
            content=message.content and next(words),
            reasoning=message.reasoning and next(words),
            tool_calls=tuple(ToolCall(next(words), {"qzx_key": next(words)}, call.id) for call in message.tool_calls),
        )
        for message in chat.messages
    ]
    return Conversation(messages, [probe_tool(next(words)) for _ in chat.tools], chat.template_args)
