"""From a conversation to texts, with the span of each answer. docs/data.md gives the rules.

An answer is what the template writes for the finished turn, beyond the prompt that it writes when asked for that
turn. Answers share one text wherever each still follows exactly the prompt that it would get alone.
"""

import json
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from sft_app.data.chat import thoughts
from sft_app.data.chat.content import (
    KINDS,
    WORD,
    Dropped,
    documents_of,
    pieces_of_answer,
    pieces_of_prompt,
    require_pieces,
    with_placeholders,
    words_in_order,
)
from sft_app.data.chat.endings import Endings, common_prefix
from sft_app.data.chat.template import ANSWER, QUESTION, USE_CHATML, Template
from sft_app.data.conversation import MASK_END, MASK_START, BadRow, Conversation, Message
from sft_app.data.notices import unused_key
from sft_app.errors import InputError
from sft_app.notices import Notice

_ANCHOR = "QzxAnchor"
_UNIT = re.compile(r"<[^<>\s]{1,40}>|\w+|\S")
_MARKS = re.compile(f"[{MASK_START}{MASK_END}]")
_OPENED_THOUGHT = re.compile(r"<([\w:]*(?:think|reason)\w*)>(\s*)$")
_FEW_ANSWERS = 24
_CACHED_SHAPES = 10_000


class Span(NamedTuple):
    start: int
    end: int  # just past the stop token


@dataclass(slots=True)
class Rendered:
    text: str
    answers: list[Span]
    masked: list[Span] = field(default_factory=list)  # within answers


class TurnRenderer:
    def __init__(self, template: Template, endings: Endings) -> None:
        self.template, self.endings = template, endings
        self._checked_shapes: set[tuple[Any, ...]] = set()
        self._stripped_tag = _stripped_tag(template)

    def render(self, chat: Conversation, answers: list[int], notices: list[Notice]) -> list[Rendered]:
        """`answers` are the indices of the messages to supervise."""
        self._check_shape(chat, answers)
        for name, value in chat.template_args.items():
            if name not in self.template.source or name in ("messages", "add_generation_prompt"):
                notices.append(unused_key(name, "the template's arguments", value))
        return self._render(chat, answers)

    def _render(self, chat: Conversation, answers: list[int]) -> list[Rendered]:
        entries = [self.template.as_dict(message) for message in chat.messages]
        if len(answers) > _FEW_ANSWERS and (whole := self._by_windows(chat, entries, answers)):
            return [whole]
        samples: list[Rendered] = []
        for index in answers:
            prompt, sample = self._turn(chat, entries, index)
            for earlier in samples[::-1]:
                if prompt.startswith(earlier.text[: earlier.answers[-1].end]):
                    samples.remove(earlier)
                    sample.answers = sorted(earlier.answers + sample.answers)
                    sample.masked += earlier.masked
            samples.append(sample)
        require_pieces(pieces_of_prompt(chat, answers[-1]), prompt, self.template.name)
        return samples

    def _by_windows(self, chat: Conversation, entries: list[dict[str, Any]], answers: list[int]) -> Rendered | None:
        """Renders a long chat in linear time: each answer follows only the chat's start and the previous answer.

        Returns None unless the joined pieces match a full render, checked after 2, 3, 5, 9, ... and all answers.
        """
        first_answer = next(index for index, message in enumerate(chat.messages) if message.role == "assistant")
        _, whole = self._turn(chat, entries, answers[0])
        texts, length = [whole.text[: whole.answers[0].end]], whole.answers[0].end
        for number, (before, index) in enumerate(pairwise(answers), 1):
            window = replace(chat, messages=chat.messages[:first_answer] + chat.messages[before : index + 1])
            window_entries = entries[:first_answer] + entries[before : index + 1]
            try:
                earlier = self._turn(window, window_entries, first_answer)[1]
                prompt, turn = self._turn(window, window_entries, len(window_entries) - 1)
            except BadRow:
                return None
            start, end = earlier.answers[0].end, turn.answers[0].end
            if not prompt.startswith(earlier.text[:start]):
                return None
            whole.answers += moved(turn.answers, length - start)
            whole.masked += moved(turn.masked, length - start)
            texts.append(turn.text[start:end])
            length += end - start
            if number.bit_count() == 1 or index == answers[-1]:
                prompt, exact = self._turn(chat, entries, index)
                if exact.answers != whole.answers[-1:] or exact.text[:length] != "".join(texts):
                    return None
        require_pieces(pieces_of_prompt(chat, answers[-1]), prompt, self.template.name)
        return replace(whole, text=exact.text)

    def _turn(self, chat: Conversation, entries: list[dict[str, Any]], index: int) -> tuple[str, Rendered]:
        """One answer's context, and the text through that answer."""
        message = chat.messages[index]
        prompt, answer = self._answer(chat, entries, index, message)
        masked = []
        if message.marked:
            marked_entries = [*entries[:index], self.template.as_dict(message.marked)]
            marked = "".join(self._answer(chat, marked_entries, index, message.marked))
            if _MARKS.sub("", marked) != prompt + answer or marked.count(MASK_START) != marked.count(MASK_END):
                raise BadRow(f"the chat template {self.template.name} rewrites a turn that is only partly trained")
            places = [found.start() - number for number, found in enumerate(_MARKS.finditer(marked))]
            masked = [Span(*pair) for pair in zip(places[::2], places[1::2], strict=True)]
        answer, trailer = self._split_after_stop(answer, message)
        if self.endings.plain.then:
            answer, trailer = answer + self.endings.plain.then, ""
        require_pieces(pieces_of_answer(message), answer, self.template.name)
        return prompt, Rendered(prompt + answer + trailer, [Span(len(prompt), len(prompt) + len(answer))], masked)

    def _answer(
        self, chat: Conversation, entries: list[dict[str, Any]], index: int, message: Message
    ) -> tuple[str, str]:
        """The prompt that a server writes, and what the model has to write after it."""
        served = self._run(chat, entries[:index], prompt=True)
        finished = self._run(chat, entries[: index + 1], prompt=False)
        is_appended = finished.startswith(served)
        answer = (
            finished[len(served) :]
            if is_appended
            else self._answer_after_header(chat, entries, index, served, finished)
        )
        may_have_reasoning = message.reasoning or "</" in message.content
        with_reasoning = self._with_reasoning(served, answer, message) if may_have_reasoning else None
        return served, with_reasoning or thoughts.following(served, answer)

    def _with_reasoning(self, served: str, answer: str, message: Message) -> str | None:
        """The answer with its reasoning put back, if the template strips it though the model has to write it."""
        opened = _OPENED_THOUGHT.search(served[-40:])
        tag = opened[1] if opened else self._stripped_tag
        if tag is None:
            return None
        inline, closed, _ = message.content.partition(f"</{tag}>")
        reasoning = message.reasoning or (inline.strip().removeprefix(f"<{tag}>").strip() if closed else "")
        if not reasoning or served.rstrip().endswith(f"</{tag}>"):
            return None
        may_be_rendered = f"</{tag}>" in answer or (message.reasoning and self.template.renders_reasoning)
        if may_be_rendered and words_in_order(reasoning, answer):
            return None
        space = opened[2] if opened else "\n"
        rest = re.sub(rf"^\s*(<{tag}>)?\s*(</{tag}>)?\s*", "", answer)
        return f"{'' if opened else f'<{tag}>{space}'}{reasoning}{space}</{tag}>{space * 2}{rest}"

    def _run(self, chat: Conversation, entries: list[dict[str, Any]], *, prompt: bool) -> str:
        return self.template.render(entries, prompt=prompt, tools=chat.tools, arguments=chat.template_args)

    def _answer_after_header(
        self, chat: Conversation, entries: list[dict[str, Any]], index: int, prompt: str, finished: str
    ) -> str:
        """The finished turn's answer, where the two renders differ in the history or at the prompt's end."""
        # A mark at the end of the previous message shows where the history ends in each render.
        previous = chat.messages[index - 1]
        marked = [*entries[: index - 1], self.template.as_dict(replace(previous, content=previous.content + _ANCHOR))]
        _, found, prompt_tail = self._run(chat, marked, prompt=True).rpartition(_ANCHOR)
        _, also_found, turn_tail = self._run(chat, [*marked, entries[index]], prompt=False).rpartition(_ANCHOR)
        if not (found and also_found):
            raise Dropped(KINDS.get(previous.role, "an answer"), self.template.name)
        prompt_end, answer_start = _common_start(prompt_tail, turn_tail)
        unmatched, answer = prompt_tail[prompt_end:], turn_tail[answer_start:]
        if not (prompt.endswith(prompt_tail) and finished.endswith(answer)):
            raise self._mismatch_error()
        if unmatched.strip() and (header := _closing_header(unmatched, answer)):
            return answer.partition(header)[2]  # the prompt has more before the header, such as an instruction
        if unmatched.strip():
            history = self._run(chat, entries[:index], prompt=False)
            generation_prompt = prompt[len(common_prefix(prompt, history)) :] or self.endings.unasked_prompt
            if len(unmatched.strip()) >= len(generation_prompt.strip()):
                # No part of the header matched, so only the message's text is sure to lie past it.
                message = chat.messages[index]
                answer_text = (message.reasoning or message.content).strip()
                if not answer_text or answer_text not in answer or unmatched.strip() != generation_prompt.strip():
                    raise self._mismatch_error()
                answer_start += answer.index(answer_text)
        answer = turn_tail[answer_start:]
        return answer.lstrip() if prompt[-1:].isspace() and unmatched.isspace() else answer

    def _mismatch_error(self) -> BadRow:
        return BadRow(
            f"the chat template {self.template.name} writes this answer so unlike its prompt that the two "
            f"cannot be joined (another way: {USE_CHATML})"
        )

    def _split_after_stop(self, answer: str, message: Message) -> tuple[str, str]:
        """The answer up to and including its stop token, and the text after that."""
        for ending in (self.endings.call, self.endings.plain) if message.tool_calls else (self.endings.plain,):
            if ending.addition:
                return answer + ending.addition, ""
            if answer.endswith(ending.stop + ending.trailer):
                return answer[: len(answer) - len(ending.trailer)], ending.trailer
        require_pieces(pieces_of_answer(message), answer, self.template.name)
        body, stop, trailer = answer.rpartition(self.endings.plain.stop)
        if not stop or _has_words(trailer):
            raise BadRow(
                f"the chat template {self.template.name} ends an answer without its stop token "
                f"{self.endings.plain.stop} (another way: {USE_CHATML})"
            )
        return body + stop, trailer

    def _check_shape(self, chat: Conversation, answers: list[int]) -> None:
        """Refuse a template that has no place for some kind of content.

        Real text can turn up in the output by chance, so this renders unique words in its place, once per shape.
        """
        turns = tuple((m.role, bool(m.content), bool(m.reasoning), len(m.tool_calls)) for m in chat.messages)
        arguments = chat.template_args and chat.template_args | {"documents": bool(documents_of(chat))}
        shape = (turns, tuple(answers), len(chat.tools), json.dumps(arguments, default=str) if arguments else None)
        if shape in self._checked_shapes:
            return
        # Of answers that look alike, and follow turns that look alike, the last stands for all.
        distinct = {turns[max(index - 2, 0) : index + 1]: index for index in answers}
        try:
            self._render(with_placeholders(chat), sorted(distinct.values()))
        except Dropped as dropped:
            raise InputError(
                f"the chat template {self.template.name} does not render {dropped.kind}, so that part of the row "
                f"would be lost. Set {dropped.fix}, or use a model whose template renders it."
            ) from None
        except BadRow:
            return  # the row itself will show whether it has this fault
        if len(self._checked_shapes) >= _CACHED_SHAPES:
            self._checked_shapes.clear()
        self._checked_shapes.add(shape)


def _has_words(text: str) -> bool:
    """Whether the text has words outside of markers such as <|end|>."""
    return bool(WORD.search(_UNIT.sub(lambda unit: "" if unit[0][0] == "<" else unit[0], text)))


def _closing_header(unmatched: str, answer: str) -> str:
    """The markers that end the prompt, if the answer begins with them, and the prompt has words before them."""
    for unit in _UNIT.finditer(unmatched):
        header = unmatched[unit.start() :]
        if unit[0][0] == "<" and not _has_words(header) and answer.lstrip().startswith(header) and unit.start():
            return header
    return ""


def _stripped_tag(template: Template) -> str | None:
    """The tag whose content the template takes out of a last answer."""
    for tag in dict.fromkeys(re.findall(r"</([\w:]*(?:think|reason)\w*)>", template.source)):
        text = template.try_probe([QUESTION, replace(ANSWER, content=f"<{tag}>QzxThought</{tag}>{ANSWER.content}")])
        if ANSWER.content in text and "QzxThought" not in text:
            return str(tag)
    return None


def moved(spans: list[Span], by: int) -> list[Span]:
    return [Span(span.start + by, span.end + by) for span in spans]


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
