"""From a conversation to texts, with the span of each answer. docs/masks.md gives the rules.

An answer is what the template writes for the finished turn, beyond the prompt that it writes when asked for that
turn. Answers share one text wherever that leaves each with exactly its own prompt.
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
        self._sound_shapes: set[tuple[Any, ...]] = set()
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
        """In linear time: each answer is rendered after the chat's opening and the answer before it alone.

        The pieces have to add up to the whole chat's own text, at its end and at lengths that double. Otherwise, None.
        """
        opening = next(index for index, message in enumerate(chat.messages) if message.role == "assistant")
        _, whole = self._turn(chat, entries, answers[0])
        texts, length = [whole.text[: whole.answers[0].end]], whole.answers[0].end
        for number, (before, index) in enumerate(pairwise(answers), 1):
            window = replace(chat, messages=chat.messages[:opening] + chat.messages[before : index + 1])
            own = entries[:opening] + entries[before : index + 1]
            try:
                earlier = self._turn(window, own, opening)[1]
                prompt, turn = self._turn(window, own, len(own) - 1)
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
            twin = [*entries[:index], self.template.as_dict(message.marked)]
            marked = "".join(self._answer(chat, twin, index, message.marked))
            if _MARKS.sub("", marked) != prompt + answer or marked.count(MASK_START) != marked.count(MASK_END):
                raise BadRow(f"the chat template {self.template.name} rewrites a turn that is only partly trained")
            places = [found.start() - number for number, found in enumerate(_MARKS.finditer(marked))]
            masked = [Span(*pair) for pair in zip(places[::2], places[1::2], strict=True)]
        answer, trailer = self._end_with_stop(answer, message)
        require_pieces(pieces_of_answer(message), answer, self.template.name)
        return prompt, Rendered(prompt + answer + trailer, [Span(len(prompt), len(prompt) + len(answer))], masked)

    def _answer(
        self, chat: Conversation, entries: list[dict[str, Any]], index: int, message: Message
    ) -> tuple[str, str]:
        """The prompt that a server writes, and what the model has to write after it."""
        served = self._run(chat, entries[:index], prompt=True)
        finished = self._run(chat, entries[: index + 1], prompt=False)
        is_appended = finished.startswith(served)
        answer = finished[len(served) :] if is_appended else self._past_header(chat, entries, index, served, finished)
        if (message.reasoning or "</" in message.content) and (
            thought := self._with_reasoning(served, answer, message)
        ):
            return served, thought
        return served, thoughts.following(served, answer)

    def _with_reasoning(self, served: str, answer: str, message: Message) -> str | None:
        """Some templates take reasoning out of every turn, though the model writes it. It goes after the prompt."""
        opened = _OPENED_THOUGHT.search(served[-40:])
        tag = opened[1] if opened else self._stripped_tag
        if tag is None:
            return None
        inline, closed, _ = message.content.partition(f"</{tag}>")
        reasoning = message.reasoning or (inline.strip().removeprefix(f"<{tag}>").strip() if closed else "")
        if (
            not reasoning
            or (words_in_order(reasoning, answer) and f"</{tag}>" in answer)
            or served.rstrip().endswith(f"</{tag}>")
        ):
            return None
        if message.reasoning and (self.template.renders_reasoning and words_in_order(reasoning, answer)):
            return None
        space = opened[2] if opened else "\n"
        rest = re.sub(rf"^\s*(<{tag}>)?\s*(</{tag}>)?\s*", "", answer)
        return f"{'' if opened else f'<{tag}>{space}'}{reasoning}{space}</{tag}>{space * 2}{rest}"

    def _run(self, chat: Conversation, entries: list[dict[str, Any]], *, prompt: bool) -> str:
        return self.template.render(entries, prompt=prompt, tools=chat.tools, arguments=chat.template_args)

    def _past_header(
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
        unmet, answer = prompt_tail[prompt_end:], turn_tail[answer_start:]
        if not (prompt.endswith(prompt_tail) and finished.endswith(answer)):
            raise self._unclear()
        if unmet.strip() and (header := _closing_header(unmet, answer)):
            return answer.partition(header)[2]  # the prompt has more before the header, such as an instruction
        if unmet.strip():
            history = self._run(chat, entries[:index], prompt=False)
            generation_prompt = prompt[len(common_prefix(prompt, history)) :] or self.endings.unasked_prompt
            if len(unmet.strip()) >= len(generation_prompt.strip()):
                # No part of the header matched, so only the answer's own text is sure to lie past it.
                message = chat.messages[index]
                own_text = (message.reasoning or message.content).strip()
                if not own_text or own_text not in answer or unmet.strip() != generation_prompt.strip():
                    raise self._unclear()
                answer_start += answer.index(own_text)
        answer = turn_tail[answer_start:]
        return answer.lstrip() if prompt[-1:].isspace() and unmet.isspace() else answer

    def _unclear(self) -> BadRow:
        return BadRow(
            f"the chat template {self.template.name} writes this answer so unlike its prompt that the two "
            f"cannot be joined (another way: {USE_CHATML})"
        )

    def _end_with_stop(self, answer: str, message: Message) -> tuple[str, str]:
        """The answer through its stop token, and the rest."""
        answer, trailer = self._through_ending(answer, message)
        return (answer + self.endings.plain.then, "") if self.endings.plain.then else (answer, trailer)

    def _through_ending(self, answer: str, message: Message) -> tuple[str, str]:
        for ending in (self.endings.call, self.endings.plain) if message.tool_calls else (self.endings.plain,):
            if ending.addition:
                return answer + ending.addition, ""
            if answer.endswith(ending.stop + ending.trailer):
                return answer[: len(answer) - len(ending.trailer)], ending.trailer
        require_pieces(pieces_of_answer(message), answer, self.template.name)
        body, stop, trailer = answer.rpartition(self.endings.plain.stop)
        if not stop or WORD.search(_UNIT.sub(lambda unit: "" if unit[0][0] == "<" else unit[0], trailer)):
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
        shape = (
            turns,
            tuple(answers),
            len(chat.tools),
            json.dumps(chat.template_args | {"documents": bool(documents_of(chat))}, default=str)
            if chat.template_args
            else None,
        )
        if shape in self._sound_shapes:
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
        if len(self._sound_shapes) >= _CACHED_SHAPES:
            self._sound_shapes.clear()
        self._sound_shapes.add(shape)


def _closing_header(unmet: str, answer: str) -> str:
    """The markers that end the prompt, if the answer begins with them, and the prompt has words before them."""
    for unit in _UNIT.finditer(unmet):
        header = unmet[unit.start() :]
        is_markers = not WORD.search(_UNIT.sub(lambda own: "" if own[0][0] == "<" else own[0], header))
        if unit[0][0] == "<" and is_markers and answer.lstrip().startswith(header) and unit.start():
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
