"""Layouts in which a prefix is computed once for each rank's step."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from sft_app.packing.assemble import assemble
from sft_app.packing.layout import LayoutOptions, lay_out
from sft_app.packing.prefixes import find_prefixes
from sft_app.packing.tails import without_tails
from tests.packing.corpora import (
    FakeCorpus,
    held_layout,
    pieces_of,
    random_tree,
    trained_targets,
    wanted_targets,
    whole_step,
)


@pytest.mark.parametrize("seed", range(60))
def test_each_target_is_trained_once_within_the_budget_and_no_token_twice(seed):
    rng = np.random.default_rng(seed)
    corpus, world_size = random_tree(rng, rng.integers(50, 90), run=40), 1 + seed % 4
    step, budget = whole_step(corpus), int(corpus.lengths.max() + rng.integers(0, 10))
    ranks, found = held_layout(corpus, budget, world_size), Counter()
    assert len({tuple((batch.is_prefix, batch.depth) for batch in rank) for rank in ranks}) == 1
    for rank in ranks:
        stack, computed = [], 0
        for batch in rank:
            arrays = assemble(batch, step, corpus)
            del stack[batch.depth :]
            assert len(stack) == batch.depth
            assert sum(stack, [])[: arrays.held] == arrays.input_ids[: arrays.held].tolist()  # noqa: RUF017
            assert len(arrays.input_ids) - arrays.held == batch.computed_tokens
            assert len(arrays.input_ids) <= budget + 2
            stack += [arrays.input_ids[arrays.held :].tolist()] * batch.is_prefix
            computed += batch.computed_tokens if batch.is_prefix and not batch.is_filler else 0
            computed += int(step.lengths[batch.pieces].sum() - batch.shared.sum())
            found += trained_targets(arrays)
        pieces = np.concatenate([batch.pieces for batch in rank])
        order, shared = find_prefixes(corpus.rows)
        places = np.sort(np.argsort(order)[pieces])
        assert computed == corpus.lengths[pieces].sum() - shared[places[1:]].sum()
    assert found == wanted_targets(corpus, pieces_of(step))


@pytest.mark.parametrize(("prefix", "holds"), [(300, True), (10, False)])
def test_a_prefix_is_held_only_where_that_saves_time(prefix, holds):
    corpus = FakeCorpus(rows=[np.concatenate([np.arange(prefix), np.full(40, 1000 + n)]) for n in range(60)])
    options = LayoutOptions("bfd", 2, 512, 512, True, hold_prefixes=True)
    layout = lay_out(whole_step(corpus), corpus, options)
    assert any(batch.is_prefix for batch in layout.micro_batches) == holds
    if holds:
        assert (layout.computed_tokens, layout.padding_tokens) == (2 * 300 + 60 * 40, 0)
        assert lay_out(whole_step(corpus), corpus, replace(options, hold_prefixes=False)).computed_tokens > 5000


@pytest.mark.parametrize("seed", range(30))
def test_tails_hold_every_token_that_no_target_sees_and_no_other(seed):
    rng = np.random.default_rng(seed)
    corpus = random_tree(rng, 12, run=40)
    corpus.masks = [np.arange(len(row)) == rng.integers(1, len(row)) for row in corpus.rows]
    step = whole_step(corpus)
    for batch in lay_out(step, corpus, LayoutOptions("bfd", 1, 4096, 4096, True)).micro_batches:
        arrays = assemble(batch, step, corpus)
        shorter, kept = without_tails(arrays)
        assert trained_targets(shorter) == trained_targets(arrays)
        pairs = zip(arrays.target_samples, arrays.position_ids[arrays.target_positions], strict=True)
        assert set(kept) == {place for sample, last in pairs for place in arrays.sample_positions(sample)[: last + 1]}
