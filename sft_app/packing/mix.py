"""Mix sources by tokens: pack each separately, then merge the packs so that every source keeps to its share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from sft_app.packing.arrays import Ints
from sft_app.packing.passes import PackRules, Packs, pack_pass, random_order


class Lengths(Protocol):
    """All that the planner knows of the data, with one array entry for each sample. Such as a `Corpus`."""

    @property
    def lengths(self) -> Ints: ...
    @property
    def supervised(self) -> Ints: ...
    @property
    def source_ids(self) -> Ints: ...
    @property
    def domain_ids(self) -> Ints: ...
    @property
    def sources(self) -> tuple[str, ...]: ...
    @property
    def domains(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class Weights:
    by_source: Mapping[str, float]  # every source that has samples, and no other
    supervised: bool = False  # shares of supervised tokens, not of effective ones

    def shares(self, corpus: Lengths) -> np.ndarray:
        weights = np.array([self.by_source.get(name, 0) for name in corpus.sources], dtype=np.float64)
        return np.asarray(weights / weights.sum())

    def measure(self, corpus: Lengths) -> Ints:
        """For each sample, the tokens that count towards its source's share."""
        return corpus.supervised if self.supervised else corpus.lengths


@dataclass(frozen=True)
class MixRow:
    name: str  # the domain
    target_share: float | None  # None without weights
    planned_share: float
    repeats: float  # how often the run goes through the domain


class _SourceStream:
    """A source's packs, pass after pass. Each pass first fills the last pack of the one before.

    The sources' packs are merged by due time: the source's tokens up to the pack's middle, divided by its share.
    """

    def __init__(self, corpus: Lengths, source: int, weights: Weights, rules: PackRules, seed: int) -> None:
        self._corpus, self._measure, self._rules, self._key = corpus, weights.measure(corpus), rules, (seed, source)
        self._samples = np.flatnonzero(corpus.source_ids == source).astype(np.int32)
        self._share = weights.shares(corpus)[source]
        self._passes: list[Packs] = []
        self._time = 0.0  # at the end of the passes so far
        self._open_since = 0.0  # at the start of the last pack, which the next pass may still add to
        self._open_pack: Ints = np.zeros(1, dtype=np.int64)  # a view of its entry in `sizes`
        self._room = 0
        self.tokens_per_time = float(
            self._share * corpus.lengths[self._samples].sum() / self._measure[self._samples].sum()
        )

    def until(self, time: float) -> tuple[Packs, np.ndarray]:
        """The packs that are due before `time`, and when each is due."""
        while self._open_since <= time:
            self._add_pass()
        packs = Packs.join(self._passes)
        spans = self._spans(packs)
        due = np.cumsum(spans) - spans / 2
        count = np.searchsorted(due, time)
        return packs.take(np.arange(count)), due[:count]

    def _spans(self, packs: Packs) -> np.ndarray:
        """The time that each pack takes. A piece counts for its part of the sample."""
        counted = self._measure[packs.samples] * (packs.lengths / self._corpus.lengths[packs.samples])
        return np.asarray(packs.totals(counted) / self._share)

    def _add_pass(self) -> None:
        lengths = self._corpus.lengths[self._samples]
        if copies := self._room // int(lengths.sum()):
            # A tiny source fits into the open pack many times over, and there is nothing to choose.
            samples = np.tile(self._samples, copies)
            packs = Packs(samples, np.zeros_like(samples), np.tile(lengths, copies), np.array([len(samples)]))
        else:
            rng = random_order(*self._key, len(self._passes))
            packs = pack_pass(self._samples, lengths, self._rules, rng, self._room)
        spans, last_tokens = self._spans(packs), int(packs.totals(packs.lengths)[-1])
        self._time += spans.sum()
        if self._room:
            self._open_pack += packs.sizes[0]
            packs = replace(packs, sizes=packs.sizes[1:])
        if len(packs.sizes):
            self._open_pack, self._open_since = packs.sizes[-1:], self._time - spans[-1]
            self._room = self._rules.capacity
        self._room = max(self._room - last_tokens, 0)
        self._passes.append(packs)


def mixed_packs(corpus: Lengths, weights: Weights, rules: PackRules, seed: int, tokens: int) -> Packs:
    """The start of the endless mixed stream, `tokens` long or more."""
    sources = np.flatnonzero(weights.shares(corpus)).tolist()
    streams = [_SourceStream(corpus, source, weights, rules, seed) for source in sources]
    time = (tokens + len(streams) * rules.max_length) / sum(stream.tokens_per_time for stream in streams)
    while True:
        parts, due = zip(*(stream.until(time) for stream in streams), strict=True)
        if sum(part.lengths.sum(dtype=np.int64) for part in parts) >= tokens:
            return Packs.join(parts).take(np.argsort(np.concatenate(due), kind="stable"))
        time *= 1.1


def mix_rows(corpus: Lengths, planned_tokens: np.ndarray, weights: Weights | None) -> list[MixRow]:
    """Each domain's part of a run that trains `planned_tokens` tokens of each sample."""

    def by_domain(values: np.ndarray) -> np.ndarray:
        return np.bincount(corpus.domain_ids, values, len(corpus.domains))

    held, planned = by_domain(corpus.lengths), by_domain(planned_tokens)
    counted, targets = planned, None
    if weights is not None:
        measure = weights.measure(corpus)
        counted = by_domain(planned_tokens * measure / corpus.lengths)
        # A source's share is divided among its domains as its tokens are.
        per_token = weights.shares(corpus) / np.bincount(corpus.source_ids, measure, len(corpus.sources)).clip(1)
        targets = by_domain(measure * per_token[corpus.source_ids])
    shares = counted / (counted.sum() or 1)
    return [
        MixRow(name, None if targets is None else float(targets[i]), float(shares[i]), float(planned[i] / held[i]))
        for i, name in enumerate(corpus.domains)
        if held[i]
    ]
