import numpy as np
import pytest

from sft_app.packing.assemble import assemble, pack_samples
from sft_app.packing.layout import LayoutOptions, lay_out
from sft_app.packing.plan import PlanOptions, make_plan
from sft_app.packing.prefixes import MIN_SHARED_RUN
from tests.packing.corpora import FakeCorpus, random_tree, trained_targets, wanted_targets


def triples(corpus):
    return [(corpus.sample_id(i), corpus.tokens(i), corpus.loss_mask(i)) for i in range(len(corpus.lengths))]


def distinct_prefixes(rows):
    return len({tuple(row[: end + 1].tolist()) for row in rows for end in range(len(row))})


def under_prompts(prompts, each, prompt_length, tail_length, header=0):
    """`each` samples under each of several prompts, with tails that differ from their first token on."""
    heads = [np.append(np.full(header, 7), np.full(prompt_length - header, 10 + prompt)) for prompt in range(prompts)]
    return FakeCorpus(rows=[np.append(head, np.full(tail_length, 100 + i)) for head in heads for i in range(each)])


def shared_layout(corpus, ranks, budget=2048):
    step = make_plan(corpus, PlanOptions(0, budget, 10**7 // budget * budget)).step(1)
    assert len(step.samples) == len(corpus.lengths)
    return step, lay_out(step, corpus, LayoutOptions("bfd", ranks, budget, budget, True))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_tree_stores_each_prefix_once_and_keeps_every_target(seed):
    corpus = random_tree(np.random.default_rng(seed), 1 + seed // 2)
    wanted = wanted_targets(corpus, [(i, 0, length) for i, length in enumerate(corpus.lengths)])
    every_run = pack_samples(triples(corpus), share_prefixes=True, min_run=1)
    long_runs = pack_samples(triples(corpus), share_prefixes=True)
    assert len(every_run.input_ids) == distinct_prefixes(corpus.rows)
    assert len(long_runs.input_ids) < len(every_run.input_ids) + MIN_SHARED_RUN * len(corpus.rows)
    assert (np.diff(long_runs.cu_seqlens)[long_runs.parents[long_runs.parents >= 0]] >= MIN_SHARED_RUN).all()
    for arrays in (every_run, long_runs):
        assert trained_targets(arrays) == wanted
        for sample, row in enumerate(corpus.rows):
            assert arrays.input_ids[arrays.sample_positions(sample)].tolist() == row.tolist()


def test_a_few_common_tokens_split_no_segment():
    arrays = pack_samples(triples(under_prompts(1, 5, MIN_SHARED_RUN - 1, 20)), share_prefixes=True)
    assert arrays.parents.tolist() == [-1] * 5


def test_identical_and_contained_samples_add_no_token():
    row = np.arange(1, 41)
    arrays = pack_samples(triples(FakeCorpus(rows=[row, row[:20], row])), share_prefixes=True)
    assert (arrays.cu_seqlens.tolist(), arrays.sample_segments.tolist()) == ([0, 20, 40], [1, 0, 1])
    assert np.bincount(arrays.target_samples).tolist() == [20, 10, 20]


@pytest.mark.parametrize(("ranks", "tokens"), [(1, 1400), (2, 980), (4, 770), (7, 680)])
def test_micro_batches_are_budgeted_in_computed_tokens(ranks, tokens):
    _, layout = shared_layout(under_prompts(1, 28, 560, 30), ranks)
    assert [[batch.computed_tokens for batch in batches] for batches in layout.ranks] == [[tokens]] * ranks


@pytest.mark.parametrize("header", [0, 20])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_several_system_prompts_are_each_computed_once(ranks, header):
    _, layout = shared_layout(under_prompts(4, 10, 600, 30, header), ranks)
    per_prompt, batches = 600 - header + 300, len(layout.micro_batches)
    assert batches == max(2, ranks)
    assert layout.computed_tokens == 4 * per_prompt + batches * header
    assert max(layout.costs) <= 1.01 * min(layout.costs)


def test_many_answers_to_each_prompt_land_together_on_level_ranks():
    corpus = under_prompts(100, 4, 200, 40, header=20)
    _, layout = shared_layout(corpus, 8)
    assert layout.computed_tokens <= 1.12 * (100 * (180 + 4 * 40))
    assert max(layout.costs) <= 1.03 * np.mean(layout.costs)


def test_hundreds_of_branches_on_a_long_prefix_keep_to_the_budget():
    corpus = under_prompts(1, 400, 4000, 12)
    step, layout = shared_layout(corpus, 1, budget=8192)
    packs = [assemble(batch, step, corpus, 0) for batch in layout.micro_batches]
    assert len(packs) == 2 and max(len(pack.input_ids) for pack in packs) <= 8192
    assert sum(len(pack.input_ids) for pack in packs) == 2 * 4000 + 400 * 12
