"""Puts the processor's tokens in the place of each image in a rendered chat."""

import re
from bisect import bisect_left
from itertools import accumulate

from sft_app.data.chat.turns import Rendered, Span
from sft_app.data.conversation import BadRow, Conversation
from sft_app.data.images.processor import Processor


class ImageExpander:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._checked_counts: set[int] = set()

    def expand(self, chat: Conversation, answers: list[int], texts: list[Rendered]) -> list[Rendered]:
        """`texts` are the chat's samples for the messages at `answers`. The last one ends with the last of those."""
        before = list(accumulate(len(message.images) for message in chat.messages))
        counts = [text.text.count(self._processor.mark) for text in texts]
        if counts[-1] != before[answers[-1]] or not {*counts} <= {before[index] for index in answers}:
            raise BadRow(
                f"the chat template writes {counts[-1]} of {self._processor.mark} for {before[answers[-1]]} images. "
                "It may take images only in a user's turn, or the text spells that token"
            )
        return [self._expanded(text, chat, count) for text, count in zip(texts, counts, strict=True)]

    def _expanded(self, rendered: Rendered, chat: Conversation, count: int) -> Rendered:
        processor, files = self._processor, chat.images[:count]
        text = processor.expanded(rendered.text, files)
        if count and count not in self._checked_counts:
            processor.require_same_expansion(rendered.text, files)
            self._checked_counts.add(count)
        marks = [found.start() for found in re.finditer(re.escape(processor.mark), rendered.text)]
        growth = [0, *accumulate(len(processor.expansion(file).text) - len(processor.mark) for file in files)]

        def moved(spans: list[Span]) -> list[Span]:
            return [Span(*(at + growth[bisect_left(marks, at)] for at in span)) for span in spans]

        return Rendered(text, moved(rendered.answers), moved(rendered.masked))
