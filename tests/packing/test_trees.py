"""The samples of one chat or document meet in a step, and nothing else changes the shuffle."""

import random
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

from sft_app.autotune.hyperparameters import prepare_for, with_hyperparameters
from sft_app.config.compose import compose_config
from sft_app.packing.bundles import cheapest_cuts
from sft_app.packing.layout import lay_out
from sft_app.packing.planning import layout_options, plan_run, sharing_gain, validation_steps
from sft_app.packing.prefixes import find_prefixes
from sft_app.profiling.advice import step_advice
from tests.helpers import WORDS, write_jsonl
from tests.packing.corpora import all_steps


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def questions_on(documents, count, seed=0):
    rng = random.Random(seed)
    texts = [words(rng, rng.randint(100, 160)) for _ in range(documents)]
    rows = [
        {"prompt": f"{text} {words(rng, 5)}", "response": "red", "doc": n}
        for n, text in enumerate(texts)
        for _ in range(count)
    ]
    return rng.sample(rows, len(rows))


@pytest.fixture
def plan(tiny_model, tmp_path):
    def planned(rows, *more):
        base = [f"model.name={tiny_model}", f"data.cache_dir={tmp_path}", "data.val_fraction=0", "trainer.epochs=2"]
        base += [f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"] if rows else []
        config = compose_config([*base, "batch.tokens_per_step=4096", *more])
        data = prepare_for(config)
        planning = with_hyperparameters(config, data).planning
        return planning, data, plan_run(planning, data)

    return planned


def samples_of(plan):
    return [step.samples.tolist() for step in all_steps(plan)]


@pytest.mark.parametrize("system", [False, True])
def test_questions_on_a_document_meet_in_one_step(plan, system):
    rows = questions_on(60, 5)
    planning, data, planned = plan(rows, *[f"data.system={words(random.Random(1), 150)}"] * system)
    for step in [*all_steps(planned), *validation_steps(planning, data.train)]:
        assert set(np.unique([rows[sample]["doc"] for sample in step.samples], return_counts=True)[1]) == {5}
        assert step.lengths.sum() <= 4096
    assert set(np.bincount(np.concatenate(samples_of(planned)))) == {2}
    assert planned.total_tokens > 0.7 * 4096 * planned.total_steps  # with the system prompt, two trees fit
    if not system:
        tokens, shared = data.train.lengths.sum(), find_prefixes(list(map(data.train.tokens, range(300))))[1].sum()
        options = layout_options(planning, hidden_size=32, world_size=1, share_prefixes=True)
        assert sharing_gain(data.train, planned, options) > 0.95 * tokens / (tokens - shared)


def test_a_common_prompt_or_a_prompt_for_each_class_leaves_the_shuffle_as_it_is(plan):
    rng = random.Random(0)
    prompts = [words(rng, 150) for _ in range(3)]
    rows = [{"system": prompt, "prompt": words(rng, 80), "response": "red"} for prompt in prompts for _ in range(60)]
    for part in (rows, rows[:60], rows[:8]):
        assert samples_of(plan(part)[2]) == samples_of(plan(part, "packing.plan_trees=false")[2])


def test_the_plan_ignores_sharing_and_a_resume_notices_trees(plan):
    rows = questions_on(30, 4)
    planned = plan(rows)[2]
    assert samples_of(plan(rows, "packing.share_prefixes=false", "packing=pad")[2]) == samples_of(planned)
    shuffled = plan(rows, "packing.plan_trees=false")[2]
    assert samples_of(shuffled) != samples_of(planned)
    assert shuffled.identity != planned.identity


def test_a_run_that_began_under_version_0_1_keeps_its_shuffle(plan):
    rows = questions_on(30, 4)
    planning, data, _ = plan(rows)
    earlier = plan_run(planning, replace(data, identity={}))
    assert samples_of(earlier) == samples_of(plan(rows, "packing.plan_trees=false")[2])


def test_trees_of_two_thirds_of_a_step_are_cut_to_fill_it_only_where_that_costs_little(plan):
    prompt = f"data.system={words(random.Random(1), 900)}", "batch.tokens_per_step=22000"
    cheap, costly = (plan(questions_on(50, 14), *more)[2] for more in (prompt, ["batch.tokens_per_step=2800"]))
    assert cheap.total_tokens > 0.88 * 22000 * cheap.total_steps
    assert {len(samples) for samples in samples_of(costly)} == {14}


def test_profile_advises_a_step_that_comes_close_to_the_gain_that_the_data_allow(plan):
    planning, data, planned = plan(questions_on(50, 14), "batch.tokens_per_step=512")
    options = layout_options(planning, hidden_size=32, world_size=1, share_prefixes=True)
    tokens, shared = data.train.lengths.sum(), find_prefixes(list(map(data.train.tokens, range(700))))[1].sum()
    allowed = tokens / (tokens - shared)
    advised = plan(questions_on(50, 14), step_advice(data.train, planned, options, allowed).split()[0])[2]
    assert sharing_gain(data.train, planned, options) < 0.5 * allowed
    computed = sum(lay_out(step, data.train, options).computed_tokens for step in all_steps(advised))
    assert advised.total_tokens / computed > 0.78 * allowed
    assert step_advice(data.train, advised, options, allowed) is None


def test_the_automatic_step_grows_for_a_common_prompt_while_100_steps_remain(plan):
    rng = random.Random(0)
    rows = [{"prompt": words(rng, 6), "response": "red"} for _ in range(3000)]
    automatic = f"data.system={words(rng, 300)}", "batch.tokens_per_step=auto"
    usual, grown = (plan(rows, *automatic, f"packing.plan_trees={flag}")[2].total_steps for flag in (False, True))
    assert 100 <= grown < 110 < 170 < usual


def test_large_trees_are_cut_and_sources_keep_their_shares(plan, tmp_path):
    sources = {"large": (questions_on(40, 14), 3), "small": (questions_on(50, 2, seed=1), 1)}
    more = [f"data.sources.{name}.path={write_jsonl(tmp_path / name, rows)}" for name, (rows, _) in sources.items()]
    more += [f"data.sources.{name}.weight={weight}" for name, (_, weight) in sources.items()]
    _, _, planned = plan(None, *more, "batch.tokens_per_step=1024")
    assert max(step.lengths.sum() for step in all_steps(planned)) <= 1024
    assert planned.mix[0].planned_share == pytest.approx(0.75, abs=0.005)


@pytest.mark.parametrize("seed", range(30))
def test_no_other_cuts_cost_less(seed):
    rng = np.random.default_rng(seed)
    lengths, costs = rng.integers(1, 12, 9), rng.integers(0, 20, 9)

    def cost(cuts):
        parts = pairwise([*cuts, 9])
        fits = all(lengths[start:end].sum() <= 10 or end == start + 1 for start, end in parts)
        return sum(costs[cut] + 1 for cut in cuts[1:]) if fits else np.inf

    every = ([0, *cuts] for count in range(9) for cuts in combinations(range(1, 9), count))
    assert cost(cheapest_cuts(lengths, costs, 10)) == min(map(cost, every))
