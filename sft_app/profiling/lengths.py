"""Length statistics of a corpus, overall and for groups of its samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sft_app.data.corpus import Corpus
from sft_app.packing.arrays import Ints
from sft_app.packing.bins import group_members
from sft_app.packing.prefixes import find_prefixes, with_image_numbers
from sft_app.profiling.layouts import Waste

PERCENTILES = (50, 90, 95, 99)
_HISTOGRAM_BINS = 48
# The search for prefixes holds its tokens in memory, so it reads a random part of a larger group.
_SEARCHED_TOKENS = 2**24


@dataclass(frozen=True)
class Group:
    """The statistics of a group of samples, such as one domain."""

    samples: int
    tokens: int
    p50: int
    p90: int
    p95: int
    p99: int
    longest: int
    over_max_length: float  # share of the samples
    prompt_tokens: int  # all that carry no loss
    supervised_tokens: int
    duplicates: int  # samples whose tokens equal those of an earlier one in the group
    shared_prefix_share: float  # tokens that repeat the start of another sample in the group
    histogram: list[int]
    strategies: dict[str, Waste] = field(default_factory=dict)


def percentiles(lengths: Ints) -> list[int]:
    """For each of `PERCENTILES`, the shortest sample length that at least that percentage of samples stay within."""
    return [int(length) for length in np.percentile(lengths, PERCENTILES, method="inverted_cdf")]


def groups_by(corpus: Corpus, key: str) -> dict[str, Ints]:
    """The samples that have each value of `key`: "overall", "domain", "source", or "column:" and a column's name."""
    names: Sequence[str]
    if key == "overall":
        names, ids = ["all"], np.zeros(len(corpus), dtype=np.int32)
    elif key in ("domain", "source"):
        names, ids = (corpus.domains, corpus.domain_ids) if key == "domain" else (corpus.sources, corpus.source_ids)
    else:
        numbers: dict[str, int] = {}
        values = corpus.column(key.removeprefix("column:"))
        ids = np.array([numbers.setdefault(value or "(none)", len(numbers)) for value in values], dtype=np.int32)
        names = list(numbers)
    return {names[ids[members[0]]]: members for members in group_members(ids)}


def length_table(corpus: Corpus) -> tuple[list[str], list[list[str | int]]]:
    """A header, and a row of lengths for each domain. It reads no tokens."""
    rows: list[list[str | int]] = []
    for name, members in groups_by(corpus, "domain").items():
        lengths, supervised = corpus.lengths[members], int(corpus.supervised[members].sum())
        rows.append([name, len(members), int(lengths.sum()), supervised, *percentiles(lengths), int(lengths.max())])
    return ["domain", "samples", "tokens", "supervised", *(f"P{percent}" for percent in PERCENTILES), "longest"], rows


class LengthSurvey:
    """Reads every sample once, and then describes any group of them."""

    def __init__(self, corpus: Corpus, max_length: int) -> None:
        self._corpus, self._max_length = corpus, max_length
        digests = (corpus.content_hash(index)[:8] for index in range(len(corpus)))
        self._digests = np.fromiter(map(int.from_bytes, digests), dtype=np.uint64, count=len(corpus))
        self._described: dict[bytes, Group] = {}
        limits = np.geomspace(corpus.lengths.min(), corpus.lengths.max() + 1, _HISTOGRAM_BINS + 1)
        self.histogram_edges = np.unique(limits.round().astype(np.int64))

    def describe(self, members: Ints) -> Group:
        # A source is often a domain too, or the whole corpus.
        key = hashlib.sha256(members.data).digest()
        if key not in self._described:
            self._described[key] = self._measure(members)
        return replace(self._described[key], strategies={})

    def _measure(self, members: Ints) -> Group:
        lengths = self._corpus.lengths[members]
        tokens, supervised = int(lengths.sum()), int(self._corpus.supervised[members].sum())
        p50, p90, p95, p99 = percentiles(lengths)
        return Group(
            samples=len(members),
            tokens=tokens,
            p50=p50,
            p90=p90,
            p95=p95,
            p99=p99,
            longest=int(lengths.max()),
            over_max_length=float((lengths > self._max_length).mean()),
            prompt_tokens=tokens - supervised,
            supervised_tokens=supervised,
            duplicates=len(members) - len(np.unique(self._digests[members])),
            shared_prefix_share=self._shared_prefix_fraction(members, tokens),
            histogram=np.histogram(lengths, self.histogram_edges)[0].tolist(),
        )

    def _shared_prefix_fraction(self, members: Ints, tokens: int) -> float:
        if tokens > _SEARCHED_TOKENS:
            count = max(2, len(members) * _SEARCHED_TOKENS // tokens)
            members = np.random.default_rng(0).permutation(members)[:count]
        rows = [self._corpus.tokens(index) for index in members.tolist()]
        _, shared = find_prefixes(with_image_numbers(rows, [self._corpus.images(index) for index in members.tolist()]))
        return float(shared.sum() / self._corpus.lengths[members].sum())
