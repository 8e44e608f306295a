"""Three signs of a wrong row, and the score that joins them. Each sign is in nats per token, and high is bad."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import DataConfig
from sft_app.data.chat.chat_format import ChatFormat
from sft_app.data.chat.encoding import Encoder
from sft_app.data.conversation import BadRow, Message
from sft_app.data.corpus import Corpus
from sft_app.errors import InputError
from sft_app.evaluation.answers import answer_spans
from sft_app.packing.step import Step
from sft_app.storage import read_lines

Floats = NDArray[np.float64]  # one for each sample, and NaN where it is not known
_NEIGHBOURS = 64  # a loss is compared with so many of its domain, before and after it in the run
_FEWEST_IN_DOMAIN = 30
_ANSWERS_PER_STEP = 1024
_DECILES_APART = 2.563  # the first and the last decile of a normal distribution, in standard deviations


def training_excess(log: Path, corpus: Corpus) -> Floats:
    """How far a sample's loss lay above that of its neighbours in the run, as the mean over its visits.

    The log has each loss from before the step's update, so the first visit's cannot come from memory.
    """
    indices, visits, losses = {corpus.sample_id(index): index for index in range(len(corpus))}, [], []
    for samples in (line["samples"] for line in read_lines(log)):
        for name, loss in zip(samples["id"], samples["loss"], strict=True):
            if loss is not None and name in indices:
                visits.append(indices[name])
                losses.append(loss)
    visited, excess = np.array(visits, np.int64), np.array(losses, np.float64)
    for domain in np.unique(domains := corpus.domain_ids[visited]):
        members = np.flatnonzero(domains == domain)
        blocks = np.array_split(members, max(1, len(members) // _NEIGHBOURS))
        usual = [block.mean() for block in blocks], [np.median(excess[block]) for block in blocks]
        excess[members] -= np.interp(members, *usual)
    return mean_by_sample(visited, excess, np.ones(len(visited)), len(corpus))


def mean_by_sample(samples: NDArray[np.int64], sums: Floats, counts: Floats, size: int) -> Floats:
    totals, weights = np.bincount(samples, sums, size), np.bincount(samples, counts, size)
    return np.asarray(np.divide(totals, weights, out=np.full(size, math.nan), where=weights > 0))


@dataclass(frozen=True)
class BareAnswers:
    """Each answer of a corpus behind an empty prompt. An answer that fits its own prompt is far less likely here."""

    corpus: Corpus
    start: NDArray[np.int64]  # the empty prompt's tokens
    spans: NDArray[np.int64]  # (answers, 3): the sample, and where in it the answer starts and ends

    @classmethod
    def of(cls, corpus: Corpus, chat: ChatFormat, max_length: int) -> "BareAnswers":
        start = chat.leading_ids or list(chat.stop_ids[:1]) or [0]
        with suppress(BadRow, InputError):  # there may be no template
            start = Encoder(chat, DataConfig()).prompt([Message("user", "")])
        spans = [
            (index, first, end)
            for index in range(len(corpus))
            for first, end in answer_spans(corpus, index)
            # Raw text has no prompt to take away.
            if first > 1 and len(start) + end - first <= max_length
        ]
        return cls(corpus, np.array(start), np.array(spans, np.int64).reshape(-1, 3))

    def steps(self) -> Iterator[Step]:
        lengths = len(self.start) + self.spans[:, 2] - self.spans[:, 1]
        for first in range(0, len(lengths), _ANSWERS_PER_STEP):
            part = np.arange(first, min(first + _ANSWERS_PER_STEP, len(lengths)))
            yield Step.of(part, lengths[part])

    def tokens(self, index: int) -> NDArray[np.int64]:
        sample, first, end = self.spans[index]
        return np.append(self.start, self.corpus.tokens(sample)[first:end])

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        return np.arange(len(self.tokens(index))) >= len(self.start)

    def sample_id(self, index: int) -> str:
        return str(index)


def joined_score(signs: Sequence[Floats], domain_ids: NDArray[np.int32]) -> Floats:
    """The mean of the known signs, each in robust standard deviations from the median of the sample's domain."""
    groups = np.where(np.bincount(domain_ids)[domain_ids] >= _FEWEST_IN_DOMAIN, domain_ids, -1)
    scaled = np.full((len(signs), len(groups)), math.nan)
    for row, sign in zip(scaled, signs, strict=True):
        for group in np.unique(groups):
            # Small domains are judged by all rows.
            peers = sign[np.isfinite(sign) & ((groups == group) | (group < 0))]
            if len(peers):
                low, middle, high = np.quantile(peers, [0.1, 0.5, 0.9])
                row[groups == group] = (sign[groups == group] - middle) / max((high - low) / _DECILES_APART, 0.01)
    known = ~np.isnan(scaled)
    # A sample with no finite sign broke the model.
    return np.where(known.any(0), np.nansum(scaled, 0) / np.maximum(known.sum(0), 1), math.inf)
