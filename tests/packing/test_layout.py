from collections import Counter

import numpy as np
import pytest

from sft_app.packing.assemble import assemble
from sft_app.packing.layout import LayoutOptions, attention_cost, lay_out
from sft_app.packing.plan import PlanOptions, make_plan
from tests.packing.corpora import (
    FakeCorpus,
    all_steps,
    chat_like,
    packs_of,
    pieces_of,
    random_lengths,
    random_tree,
    trained_targets,
    wanted_targets,
)

SMALL_MODEL = attention_cost(576)


def flops(step, batch):
    return sum(length + SMALL_MODEL * length**2 / 2 for length in step.lengths[batch.pieces].tolist())


@pytest.mark.parametrize("strategy", ["bfd", "shared", "pad", "bucket", "single"])
@pytest.mark.parametrize("seed", range(30))
def test_every_layout_trains_the_step_s_targets_and_counts_what_runs(seed, strategy):
    rng = np.random.default_rng(seed)
    corpus = random_tree(rng, 40) if seed % 2 else FakeCorpus(random_lengths(rng, 40, 60))
    cutting = ("none", "split", "wrapped")[seed % 3]
    max_length = int(corpus.lengths.max() + rng.integers(40)) if cutting == "none" else 25
    plan = make_plan(corpus, PlanOptions(seed, max_length, int(max_length * rng.uniform(1, 12)), cutting=cutting))
    step = plan.step(int(rng.integers(plan.total_steps)) + 1)
    budget, ranks = int(step.lengths.max() * rng.choice([1, 1.5, 4])), int(rng.choice([1, 2, 3, 8]))
    options = LayoutOptions(strategy.replace("shared", "bfd"), ranks, budget, max_length, strategy != "bfd")
    layout = lay_out(step, corpus, options)

    assert len(layout.ranks) == ranks and len({len(batches) for batches in layout.ranks}) == 1
    assert sorted(np.concatenate([batch.pieces for batch in layout.micro_batches])) == list(range(len(step.samples)))
    trained, computed, padding, pairs, row_fills = Counter(), 0, 0, 0, []
    for batch in layout.micro_batches:
        arrays = assemble(batch, step, corpus, pad_id=0)
        assert len(arrays.input_ids) <= max(budget, 2)
        assert arrays.sample_ids == tuple(corpus.sample_id(sample) for sample in step.samples[batch.pieces])
        assert strategy != "single" or len(arrays.sample_ids) <= 1
        trained += trained_targets(arrays)
        computed += len(arrays.input_ids)
        padding += (arrays.input_ids == 0).sum()
        pairs += (arrays.position_ids + 1).sum()
        if arrays.sample_ids:
            row_fills += (arrays.input_ids.reshape(arrays.rows, -1) != 0).mean(axis=1).tolist()
    assert trained == wanted_targets(corpus, pieces_of(step))

    pack_fills = [sum(length for _, _, length in pack) / max_length for pack in packs_of(step)]
    fills, effective = pack_fills if strategy in ("bfd", "shared") else row_fills, step.lengths.sum()
    assert strategy == "shared" or computed - padding == effective
    assert layout.attention_pairs == pairs
    assert layout.metrics() == pytest.approx(
        {
            "tokens/per_step": effective,
            "tokens/supervised_per_step": trained.total(),
            "tokens/computed_per_step": computed,
            "packing/fill_rate": np.mean(fills),
            "packing/fill_rate_min": min(fills),
            "packing/micro_batch_fill": computed / (ranks * len(layout.ranks[0]) * budget),
            "packing/padding_ratio": padding / computed,
            "packing/token_utilization": effective / computed,
        }
    )


@pytest.mark.parametrize("strategy", ["bfd", "pad", "bucket", "single"])
def test_fillers_appear_only_where_no_sample_is_left(strategy):
    corpus = FakeCorpus([10, 10, 10])
    step, options = make_plan(corpus, PlanOptions(0, 64, 64)).step(1), LayoutOptions(strategy, 4, 64, 64, True)
    for left in (3, 1, 0):
        layout = lay_out(step.without(range(left, 3)), corpus, options)
        assert [len(batches) for batches in layout.ranks] == [1] * 4
        assert layout.fillers == 4 - left
        assert np.isfinite(list(layout.metrics().values())).all()


def test_three_packs_are_regrouped_evenly_for_two_ranks():
    corpus = FakeCorpus([16] * 12)
    layout = lay_out(make_plan(corpus, PlanOptions(0, 64, 192)).step(1), corpus, LayoutOptions("bfd", 2, 64, 64, False))
    first, second = ([batch.computed_tokens for batch in batches] for batches in layout.ranks)
    assert first == second and len(first) == 2


@pytest.mark.parametrize(("budget", "count"), [(2048, 8), (4096, 4), (16384, 1)])
def test_full_packs_need_no_extra_micro_batch(budget, count):
    corpus = chat_like(np.random.default_rng(0))
    for step in make_plan(corpus, PlanOptions(0, 2048, 16384), max_steps=10).spread_steps(10):
        assert len(lay_out(step, corpus, LayoutOptions("bfd", 1, budget, 2048, False)).ranks[0]) == count


def test_bucket_pads_less_than_pad():
    corpus = chat_like(np.random.default_rng(0))
    steps = all_steps(make_plan(corpus, PlanOptions(0, 2048, 16384), max_steps=10))
    pad, bucket = (
        sum(lay_out(step, corpus, LayoutOptions(strategy, 1, 2048, 2048, False)).padding_tokens for step in steps)
        for strategy in ("pad", "bucket")
    )
    assert 0 < bucket < pad / 2


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("packs_per_rank", [4, 4.5])
@pytest.mark.parametrize("long_tail", [False, True])
def test_ranks_and_rounds_are_level(ranks, packs_per_rank, long_tail):
    rng = np.random.default_rng(0)
    corpus = FakeCorpus(rng.lognormal(np.log(140), 0.9, 20000).clip(16, 2048)) if long_tail else chat_like(rng, 3)
    plan = make_plan(corpus, PlanOptions(0, 2048, int(2048 * ranks * packs_per_rank)), max_steps=4)
    for step in all_steps(plan):
        layout = lay_out(step, corpus, LayoutOptions("bfd", ranks, 2048, 2048, False, SMALL_MODEL))
        costs = np.array([[flops(step, batch) for batch in batches] for batches in layout.ranks])
        assert costs.sum(axis=1).max() <= 1.03 * costs.sum(axis=1).mean()
        # No round can be faster than its longest sample, so that sample's excess is allowed for.
        excess = max(0, costs.max() - costs.mean())
        assert costs.max(axis=0).sum() <= 1.04 * costs.sum(axis=1).mean() + excess


def test_long_samples_are_dealt_by_cost_and_not_by_tokens():
    corpus = FakeCorpus([2048] * 2 + [32] * 128)
    for seed in range(5):
        step = make_plan(corpus, PlanOptions(seed, 2048, 8192)).step(1)
        layout = lay_out(step, corpus, LayoutOptions("bfd", 2, 2048, 2048, False, SMALL_MODEL))
        assert [[len(batch.pieces) for batch in batches] for batches in layout.ranks] == [[1, 64], [1, 64]]
