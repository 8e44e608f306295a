"""From examples to token ids and the flags that say which carry loss."""

import json
import re
from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import cached_property
from typing import Any

from sft_app.config.data import DataConfig
from sft_app.data.chat.backend import BREAK, FastTokenizer
from sft_app.data.chat.chat_format import ChatFormat
from sft_app.data.chat.endings import any_of
from sft_app.data.chat.images import ImageExpander
from sft_app.data.chat.turns import Rendered, Span, moved
from sft_app.data.conversation import (
    LOSS,
    TURN_END,
    BadRow,
    Conversation,
    Example,
    Message,
    RawText,
    SkippedRow,
    Tokenized,
    map_text,
)
from sft_app.data.images.files import PlacedImage
from sft_app.data.notices import EMPTY_ANSWER, ESCAPED, NO_ANSWER, OPENING_ANSWER, SEVERAL_SAMPLES
from sft_app.notices import Notice, warning

_SURROGATE = re.compile("[\ud800-\udfff]")

INNER_STOP = "inner_stop:"  # followed by a token id, the kind of a notice about a stop token inside an answer
_NO_START = "\0"  # put before a text, so that the tokenizer adds no space as it would at a start
_LONGEST_EXAMPLE = 16384

EncodedSample = tuple[list[int], bytearray]  # ids, and a byte of flags for each


class Encoder:
    def __init__(self, chat: ChatFormat, options: DataConfig) -> None:
        self.chat, self.options = chat, options
        self.mask_options = {key: getattr(options, key) for key in ("train_on", "train_on_eos", "special_tokens")}
        tokenizer = chat.tokenizer
        self._control = any_of(chat.control_tokens)
        self._control_ids = frozenset(tokenizer.convert_tokens_to_ids(list(chat.control_tokens)))
        self._vocabulary_size = len(tokenizer)
        self._stop_ids = set(chat.stop_ids)
        self._expander = ImageExpander(chat.processor)
        self._eos: str | None = tokenizer.eos_token

    def encode(
        self, example: Example, notices: list[Notice], weights: list[float] | None = None
    ) -> list[EncodedSample]:
        """The samples of one example. The loss weight of each is appended to `weights`."""
        if isinstance(example, Tokenized):
            samples = [(1.0, self._pretokenized(example))]
        else:
            is_spelled = self.options.special_tokens == "parse" and bool(self._control.search(_all_text(example)))
            example, escaped = self._escape(self._strip_bos_eos(example) if isinstance(example, RawText) else example)
            backend = self._escaping_backend if escaped else self.backend
            if escaped:
                notices.append(ESCAPED)
            if isinstance(example, RawText):
                samples = [(1.0, self._raw(example, backend))]
            else:
                question = next((message.content[:40] for message in example.messages if message.role == "user"), "")
                inner: set[int] = set()
                samples = [
                    (weight, sample)
                    for weight, text in self._render(example, notices)
                    for sample in self._as_served(text, backend, question, inner)
                ]
                notices += (self._inner_stop(number, is_spelled) for number in inner)
        for _, (_, flags) in samples:
            flags[:1] = bytes(len(flags[:1]))  # nothing predicts the first token
        samples = [(weight, sample) for weight, sample in samples if supervised_count(sample[1])]
        if not samples:
            raise SkippedRow(NO_ANSWER)
        if len(samples) > len({weight for weight, _ in samples}):
            notices.append(SEVERAL_SAMPLES)
        if weights is not None:
            weights += (weight for weight, _ in samples)
        return [sample for _, sample in samples]

    def prompt(self, messages: list[Message], like: Conversation | None = None) -> list[int]:
        """The ids up to where the answer to `messages` starts. `like` has any tools and template arguments."""
        turns = [*(replace(message, given=True, marked=None) for message in messages), Message("assistant", "Yes.")]
        ids, flags = self.encode(replace(like or Conversation([]), messages=turns), [])[-1]
        return ids[: next(index for index, flag in enumerate(flags) if flag & LOSS)]

    def place_images(self, chat: Conversation, sample: EncodedSample) -> list[PlacedImage]:
        """Where the chat's images are in one of its samples. Their tokens lose any flag for loss."""
        ids, flags = sample
        placed = self.chat.processor.place(ids, chat.images)
        for start, end, *_ in placed:
            flags[start:end] = bytes(end - start)
        return placed

    def example(self, chat: Example, samples: list[EncodedSample], notices: list[Notice]) -> dict[str, Any] | None:
        """A test case for the export: a server's request for the chat's last answer, and the ids that are trained."""
        ids, flags = samples[-1]
        if not isinstance(chat, Conversation) or len(ids) > _LONGEST_EXAMPLE or ESCAPED in notices:
            return None
        template, index = self.chat.renderer(chat).template, max(self._answers(chat, []))
        if template.dialect.no_tools == "undefined" or len({message.weight for message in chat.messages}) > 1:
            return None
        messages = [template.as_dict(message) for message in chat.messages[:index]]
        ids = ids[: len(flags.rstrip(bytes([0, LOSS])))]  # up to the last stop token
        prompt = template.render(messages, prompt=True, tools=chat.tools, arguments=chat.template_args)
        text = self.chat.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        if files := [image for message in chat.messages[:index] for image in message.images]:
            text = self.chat.processor.collapsed(text, files)  # as the tokenizer alone would get it
            ids = self.backend.encode(text, 0)[2].ids
        if not text.startswith(prompt) or self.backend.encode(text, 0)[2].ids != ids:
            return None  # this tokenizer's decoding loses something
        return {
            "messages": messages,
            "prompt": prompt,
            "answer": text.removeprefix(prompt),
            "arguments": chat.template_args | template.tools(chat.tools),
            "date": template.now.isoformat(),
            "ids": ids,
        }

    def _inner_stop(self, number: int, is_spelled: bool) -> Notice:
        token = self.chat.tokenizer.convert_ids_to_tokens(number)
        if is_spelled:
            return warning("spelled_stop", f"with the stop token {token} inside an answer, where generation would end")
        return warning(f"{INNER_STOP}{number}", f"in which the template writes the stop token {token} inside an answer")

    @cached_property
    def backend(self) -> FastTokenizer:
        return FastTokenizer(self.chat.tokenizer, self.chat.control_tokens)

    @cached_property
    def _escaping_backend(self) -> FastTokenizer:
        return FastTokenizer(self.chat.tokenizer, self.chat.control_tokens, escaping=True)

    def _strip_bos_eos(self, example: RawText) -> RawText:
        """Removes a BOS or EOS spelled at the ends of raw text, so that it is not escaped. `_raw` adds the tokens."""
        if self.options.special_tokens != "escape" or example.masked:
            return example
        prompt, text = example.prompt, example.text
        if self._eos and text.rstrip().endswith(self._eos):
            text = text.rstrip().removesuffix(self._eos)
        if self.chat.leading_ids and (bos := self.chat.tokenizer.bos_token):
            prompt, text = (prompt.removeprefix(bos), text) if prompt else (prompt, text.removeprefix(bos))
        return RawText(prompt, text)

    def _escape(self, example: Conversation | RawText) -> tuple[Conversation | RawText, bool]:
        text = _all_text(example)
        if not text.isascii() and _SURROGATE.search(text):
            raise BadRow(
                "the text has bytes that are not UTF-8, or half of a surrogate pair; "
                "correct it, or name the whole file's encoding with data.encoding"
            )
        found = self._control.search(text) if self.options.special_tokens != "parse" else None
        if found is None:
            return example, False
        if self.options.special_tokens == "error" or BREAK in text:
            raise BadRow(f"the text spells the special token {found[0]} (see data.special_tokens)")
        if isinstance(example, RawText) and example.masked:
            raise BadRow(f"a segment spells the special token {found[0]}; set data.special_tokens=parse")
        return map_text(example, self._break_special_tokens), True

    def _break_special_tokens(self, text: str) -> str:
        pieces, position = [], 0
        while found := self._control.search(text, position):
            pieces.append(text[position : found.start() + 1])
            position = found.start() + 1
        return BREAK.join([*pieces, text[position:]])

    def _render(self, chat: Conversation, notices: list[Notice]) -> list[tuple[float, Rendered]]:
        """Renders a chat as (weight, text) pairs. Answers with different weights become separate samples."""
        by_weight: dict[float, list[int]] = {}
        for index in self._answers(chat, notices):
            by_weight.setdefault(chat.messages[index].weight, []).append(index)
        rendered = []
        for weight, answers in by_weight.items():
            texts = self.chat.renderer(chat).render(chat, answers, notices)
            texts = self._expander.expand(chat, answers, texts) if chat.images else texts
            rendered += [(weight, text) for text in texts]
        return rendered

    def _answers(self, chat: Conversation, notices: list[Notice]) -> list[int]:
        turns = [index for index, message in enumerate(chat.messages) if message.is_answer]
        if turns and turns[0] == 0:
            notices.append(OPENING_ANSWER)
            del turns[0]
        wanted = [index for index, message in enumerate(chat.messages) if message.wants_loss]
        if self.options.train_on == "last_answer":
            wanted = wanted[-1:]  # if that one is empty, an earlier answer is no substitute
        answers = sorted(set(turns).intersection(wanted))
        if not answers:
            raise SkippedRow(NO_ANSWER)
        if not all(chat.messages[index].is_answer for index in wanted):
            notices.append(EMPTY_ANSWER)
        flagged = (turn.masked or turn.marked or turn.weight != 1 for turn in chat.messages)
        if self.options.train_on == "all" and any(flagged):
            raise BadRow("a turn is flagged to carry no loss, which data.train_on=all contradicts")
        return answers

    def _raw(self, example: RawText, backend: FastTokenizer) -> EncodedSample:
        if not example.text.strip():
            raise SkippedRow(NO_ANSWER)
        if self._eos is None:
            raise BadRow("raw text needs an end-of-sequence token, and the tokenizer has none")
        text = example.prompt + example.text.removesuffix(self._eos) + self._eos
        masked = [Span(*span) for span in example.masked]
        ids, flags = self._tokenize(Rendered(text, [Span(len(example.prompt), len(text))], masked), backend)
        if ids[: len(self.chat.leading_ids)] == self.chat.leading_ids:
            return ids, flags
        return self.chat.leading_ids + ids, bytearray(len(self.chat.leading_ids)) + flags

    def _pretokenized(self, example: Tokenized) -> EncodedSample:
        if example.ids and not 0 <= min(example.ids) <= max(example.ids) < self._vocabulary_size:
            raise BadRow(f"input_ids are outside this tokenizer's {self._vocabulary_size:,} tokens")
        flags = bytearray(example.loss)
        for index, carries_loss in enumerate(example.loss):
            if carries_loss and not any(example.loss[index + 1 : index + 2]):
                flags[index] |= TURN_END
        return example.ids, flags

    def _as_served(
        self, rendered: Rendered, backend: FastTokenizer, question: str, inner: set[int]
    ) -> list[EncodedSample]:
        """A server tokenizes a prompt alone, so an answer that would merge with its prompt is encoded separately."""
        joined: list[Span] = []
        whole = self._tokenize(rendered, backend, question, inner, joined)
        if not joined or self.options.train_on == "all":
            return [whole]
        samples = {}
        if others := [span for span in rendered.answers if span not in joined]:
            text = rendered.text[: others[-1].end] if others[-1] < joined[-1] else rendered.text
            samples[others[-1]] = self._tokenize(Rendered(text, others, rendered.masked), backend, question)
        for span in joined:
            prompt, lead = (backend.encode(text, 0)[2].ids for text in (rendered.text[: span.start], _NO_START))
            by, text = len(_NO_START) - span.start, rendered.text[span.start : span.end]
            masked = moved([part for part in rendered.masked if span.start <= part.start < span.end], by)
            ids, flags = self._tokenize(Rendered(_NO_START + text, moved([span], by), masked), backend)
            if ids[: len(lead)] != lead:
                raise BadRow("the tokenizer cannot encode an answer apart from its prompt")
            samples[span] = prompt + ids[len(lead) :], bytearray(len(prompt)) + flags[len(lead) :]
        return [samples[span] for span in sorted(samples)]

    def _tokenize(
        self,
        rendered: Rendered,
        backend: FastTokenizer,
        question: str = "",
        inner: set[int] | None = None,
        joined: list[Span] | None = None,
    ) -> EncodedSample:
        """The ids of the whole text. A token with any of an answer in it carries loss.

        `inner` gets the stop ids that occur inside an answer. `joined` gets the answers that change the last tokens of
        their prompt.
        """
        repeated = rendered.text.find(question, 0, rendered.answers[0].start)
        prefix, skipped, encoding = backend.encode(rendered.text, max(repeated, 0))
        ids, chars = encoding.ids, encoding.token_to_chars
        positions = range(len(ids))
        elsewhere = bytearray([LOSS if self.options.train_on == "all" else 0])
        flags = elsewhere * len(ids)
        for span in rendered.answers:
            start, end = span.start - skipped, span.end - skipped
            first = bisect_right(positions, start, key=lambda position: chars(position)[1])
            stop = bisect_left(positions, end, first, key=lambda position: chars(position)[0]) - 1
            if first < stop and ids[first] in self._control_ids and chars(first)[0] < start:
                first += 1  # a header token that swallows the white space after it
            flags[first:stop] = bytes([LOSS]) * (stop - first)
            flags[stop] = TURN_END | (LOSS if self.options.train_on_eos else 0)
            if joined is not None:
                last = backend.last_ids(rendered.text[max(0, span.start - 256) : span.start])
                if (prefix[-2:] + ids[max(0, first - 2) : first])[-len(last) :] != last:
                    joined.append(span)
            if inner is not None:
                inner |= self._stop_ids.intersection(ids[first:stop])
        for span in rendered.masked:
            # A token that shares only white space with the span belongs to the word beside it.
            text, start, end = rendered.text[span.start : span.end], span.start - skipped, span.end - skipped
            low, high = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
            for position in positions[bisect_right(positions, start, key=lambda position: chars(position)[1]) :]:
                begin, finish = chars(position)
                if begin >= end:
                    break
                if (begin < high and finish > low) or (start <= begin and finish <= end):
                    flags[position] &= ~LOSS
        return prefix + ids, elsewhere * len(prefix) + flags


def supervised_count(flags: bytearray) -> int:
    return flags.count(LOSS) + flags.count(LOSS | TURN_END)


def _all_text(example: Conversation | RawText) -> str:
    if isinstance(example, RawText):
        return f"{example.prompt}\n{example.text}"
    texts = [
        text for message in example.messages for text in (message.content, message.reasoning, message.name) if text
    ]
    calls = [(call.name, call.id, call.arguments) for message in example.messages for call in message.tool_calls]
    if calls or example.tools or example.template_args:
        ids = [message.tool_call_id for message in example.messages]
        texts.append(json.dumps([calls, ids, example.tools, example.template_args], ensure_ascii=False, default=str))
    return "\n".join(texts)
