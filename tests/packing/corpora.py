"""Made-up corpora for the planner, and counts that do not use it."""

from collections import Counter

import numpy as np

from sft_app.packing import layout
from sft_app.packing.step import Step


class FakeCorpus:
    """Token ids are made on demand, unless `rows` gives them."""

    def __init__(self, lengths=None, *, rows=None, source_ids=None, masks=None):
        self.rows, self.masks = rows, masks
        self.lengths = np.array([len(row) for row in rows] if lengths is None else lengths, dtype=np.int32)
        self.source_ids = np.zeros(len(self.lengths), np.int32) if source_ids is None else np.array(source_ids)
        self.domain_ids = self.source_ids
        self.sources = self.domains = tuple("abcdef"[: self.source_ids.max() + 1])
        self.supervised = self.lengths // 2 if masks is None else np.array([mask[1:].sum() for mask in masks])

    def tokens(self, index):
        return np.arange(self.lengths[index]) + 10_000 * index + 1 if self.rows is None else self.rows[index]

    def loss_mask(self, index):
        if self.masks is not None:
            return self.masks[index]
        return np.arange(self.lengths[index]) >= self.lengths[index] - self.supervised[index]

    def sample_id(self, index):
        return f"s:{index}"


def random_lengths(rng, count, longest):
    """One of several awkward shapes."""
    shapes = [
        rng.integers(2, longest + 1, count),
        rng.lognormal(np.log(longest / 8), 1, count),
        np.full(count, rng.integers(2, longest + 1)),
        rng.choice([2, longest // 2 + 1, longest], count),
        rng.integers(longest // 3, longest // 2 + 3, count),
    ]
    return np.clip(shapes[rng.integers(len(shapes))], 2, longest).astype(np.int32)


def chat_like(rng, scale=1):
    """Three sources with lengths like those of sums, short programs and chats: 1.3M tokens at scale 1."""
    sources = [(3600, 205, 0.28), (1000, 100, 0.4), (1400, 270, 0.5)]
    parts = [rng.lognormal(np.log(median), spread, count * scale) for count, median, spread in sources]
    source_ids = np.repeat([0, 1, 2], [len(part) for part in parts])
    return FakeCorpus(np.concatenate(parts).clip(55, 2048), source_ids=source_ids)


def random_tree(rng, count, run=20):
    """Rows that copy all or part of an earlier row and perhaps go on: nested, identical and contained rows."""
    rows = []
    for _ in range(count):
        parent = rows[rng.integers(len(rows))] if rows and rng.random() < 0.85 else np.empty(0, dtype=np.int64)
        tail = rng.integers(1, 4, rng.integers(run) * (rng.random() < 0.8))
        row = np.concatenate([parent[: rng.integers(len(parent) + run)], tail])
        rows.append(row if len(row) > 1 else rng.integers(1, 4, 2))
    masks = [np.append(rng.random(len(row) - 1) < 0.5, True) for row in rows]
    return FakeCorpus(rows=rows, masks=masks)


def all_steps(plan):
    return [plan.step(number) for number in range(1, plan.total_steps + 1)]


def pieces_of(step):
    return list(zip(step.samples.tolist(), step.starts.tolist(), step.lengths.tolist(), strict=True))


def packs_of(step):
    packs = {}
    for pack, piece in zip(step.packs.tolist(), pieces_of(step), strict=True):
        packs.setdefault(pack, []).append(piece)
    return list(packs.values())


def wanted_targets(corpus, pieces):
    """Each (sample, context, next token) that the pieces should train, when run one at a time."""
    wanted = Counter()
    for sample, start, length in pieces:
        tokens = corpus.tokens(sample)[start : start + length].tolist()
        mask = corpus.loss_mask(sample)[start : start + length]
        wanted.update((corpus.sample_id(sample), tuple(tokens[:i]), tokens[i]) for i in range(1, length) if mask[i])
    return wanted


def trained_targets(arrays):
    """The same, read from a micro-batch as attention would see it."""
    offsets, tokens = arrays.cu_seqlens.tolist(), arrays.input_ids.tolist()
    contexts = []
    for start, end, parent in zip(offsets, offsets[1:], arrays.parents, strict=False):
        before = contexts[offsets[parent + 1] - 1] if parent >= 0 else ()
        contexts += [before + tuple(tokens[start : position + 1]) for position in range(start, end)]
    assert [len(context) - 1 for context in contexts] == arrays.position_ids.tolist()
    targets = zip(arrays.target_samples, arrays.target_positions, arrays.target_ids.tolist(), strict=True)
    return Counter((arrays.sample_ids[sample], contexts[position], token) for sample, position, token in targets)


def whole_step(corpus):
    numbers = np.arange(len(corpus.lengths))
    return Step(1, numbers, np.zeros_like(numbers), corpus.lengths.astype(np.int64), numbers)


def held_layout(corpus, budget, world_size=1):
    """Each rank's micro-batches, with prefixes held even where that does not pay. None if no tree needs that."""
    options = layout.LayoutOptions("bfd", world_size, budget, budget, True, hold_prefixes=True)
    pieces = layout._arrange(whole_step(corpus), corpus, options)
    return layout._held_layout(pieces)
