import hashlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from sft_app.packing import passes
from sft_app.packing.bins import pack_lengths
from sft_app.packing.plan import PLANNER_VERSION, PlanOptions, Weights, auto_bucket_limits, make_plan
from sft_app.packing.replay import Replay
from tests.packing.corpora import FakeCorpus, all_steps, chat_like, packs_of, pieces_of, random_lengths

USUAL = PlanOptions(seed=0, max_length=2048, tokens_per_step=16384)


def random_case(seed, *, weighted=False):
    """Budgets below, at and between multiples of max_length, under each way of cutting."""
    rng = np.random.default_rng(seed)
    max_length, cutting = int(rng.integers(8, 200)), ("none", "none", "split", "wrapped")[seed % 4]
    longest = int(rng.integers(4, (1 if cutting == "none" else 3) * max_length + 1))
    lengths = random_lengths(rng, int(rng.choice([3, 20, 300])), longest)
    corpus = FakeCorpus(lengths, source_ids=np.sort(np.append([0, 1, 2], rng.integers(3, size=len(lengths) - 3))))
    fitting = min(int(lengths.max()), max_length)
    budget = int(rng.choice([fitting, max_length, 4 * max_length, rng.integers(fitting, 6 * max_length)]))
    weights = Weights(dict(zip("abc", rng.uniform(0.1, 1, 3), strict=True)), seed % 3 == 0) if weighted else None
    buckets = auto_bucket_limits(lengths) if rng.random() < 0.5 else ()
    return corpus, PlanOptions(seed, max_length, budget, buckets, cutting, weights)


def epochs_of(plan, corpus):
    epochs, tokens = [], 0
    for step in all_steps(plan):
        if tokens % corpus.lengths.sum() == 0:
            epochs.append([])
        epochs[-1].append(step)
        tokens += step.lengths.sum()
    return epochs


def check_budgets(steps, options):
    for step in steps:
        assert 0 < step.lengths.sum() <= options.tokens_per_step
        assert max(sum(length for _, _, length in pack) for pack in packs_of(step)) <= options.max_length
    for step in steps[:-1]:
        assert options.tokens_per_step - step.lengths.sum() < options.max_length


@pytest.mark.parametrize("seed", range(40))
def test_replay_keeps_its_share_on_top_of_the_same_steps(seed):
    (corpus, options), rng = random_case(seed, weighted=seed % 2), np.random.default_rng(seed)
    first, fraction, lengths = len(corpus.lengths), rng.uniform(0.05, 0.5), rng.integers(3, 40, 200)
    joined = FakeCorpus(np.append(corpus.lengths, lengths), source_ids=np.append(corpus.source_ids, [3] * 200))
    plain = make_plan(corpus, options, max_steps=30)
    plan, shorter = (make_plan(corpus, options, max_steps=n, replay=Replay(joined, first, fraction)) for n in (30, 9))
    steps, tokens = all_steps(plan), np.zeros(2)
    assert [pieces_of(step) for step in all_steps(shorter)] == [pieces_of(step) for step in steps[:9]]
    for step, without in zip(steps, all_steps(plain), strict=True):
        assert [piece for piece in pieces_of(step) if piece[0] < first] == pieces_of(without)
        tokens += np.bincount(step.samples >= first, step.lengths, 2)
        assert abs(tokens[1] - tokens[0] * fraction / (1 - fraction)) <= 20
        assert step.lengths.sum() <= plan.step_budget
    assert (plan.epoch_ends(0.5), plan.epochs_through(30)) == (plain.epoch_ends(0.5), plain.epochs_through(30))
    if options.weights:
        assert sum(row.target_share or row.planned_share for row in plan.mix) == pytest.approx(1)


@pytest.mark.parametrize(("tokens_per_step", "replayed"), [(100, 1), (2400, 6)])
def test_automatic_replay_is_a_fifth_and_at_least_one_sample_a_step(tokens_per_step, replayed):
    joined = FakeCorpus([20] * 600 + [100] * 50, source_ids=[0] * 600 + [1] * 50)
    options, replay = PlanOptions(0, 100, tokens_per_step), Replay(joined, 600, "auto")
    plan = make_plan(FakeCorpus([20] * 600), options, replay=replay)
    assert {int((step.samples >= 600).sum()) for step in all_steps(plan)} == {replayed}


@pytest.mark.parametrize("seed", range(80))
def test_every_token_comes_once_an_epoch_within_the_budgets(seed):
    corpus, options = random_case(seed)
    plan = make_plan(corpus, options, max_tokens=2 * int(corpus.lengths.sum()))
    epochs, cut, cut_tokens = epochs_of(plan, corpus), set(), 0
    assert len(epochs) == 2
    for steps in epochs:
        check_budgets(steps, options)
        reached = [0] * len(corpus.lengths)
        for sample, start, length in sorted(piece for step in steps for piece in pieces_of(step)):
            assert start == reached[sample] and length > 0
            reached[sample] += length
            if start:
                cut.add(sample)
                cut_tokens += length
        assert reached == corpus.lengths.tolist()
    assert (plan.total_tokens, plan.cut_samples, plan.cut_tokens) == (2 * sum(reached), len(cut), cut_tokens)
    assert any(notice.kind == "cut_samples" for notice in plan.notices) == bool(cut)
    if options.cutting != "wrapped":
        assert cut == set(np.flatnonzero(corpus.lengths > options.max_length))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_the_run_length_changes_no_step(seed, weighted):
    corpus, options = random_case(seed, weighted=weighted)
    longest = [packs_of(step) for step in all_steps(make_plan(corpus, options, max_steps=20))]
    assert len(longest) == 20
    tokens = np.cumsum([sum(length for pack in step for _, _, length in pack) for step in longest]).tolist()
    for count in (1, 9):
        lengths = [{"max_steps": count}, {"max_tokens": tokens[count - 1]}, {"max_tokens": 10**9, "max_steps": count}]
        for length in lengths:
            assert [packs_of(step) for step in all_steps(make_plan(corpus, options, **length))] == longest[:count]
        assert make_plan(corpus, options, max_tokens=tokens[count - 1] + 1, max_steps=20).total_steps == count + 1


@pytest.mark.parametrize("seed", range(40))
def test_a_weighted_source_repeats_only_after_it_is_used_up(seed):
    corpus, options = random_case(seed, weighted=True)
    steps = all_steps(make_plan(corpus, options, max_tokens=3 * int(corpus.lengths.sum())))
    check_budgets(steps, options)
    seen = np.zeros(len(corpus.lengths))
    for step in steps:
        np.add.at(seen, step.samples, step.lengths)
        for source in range(3):
            repeats = (seen / corpus.lengths)[corpus.source_ids == source]
            assert np.ceil(repeats.max()) - np.floor(repeats.min()) <= 1


@pytest.mark.parametrize("supervised", [False, True])
def test_weights_are_shares_of_tokens(supervised):
    corpus = chat_like(np.random.default_rng(0))
    corpus.supervised = corpus.lengths // np.array([2, 3, 5])[corpus.source_ids]
    options = replace(USUAL, weights=Weights({"a": 50, "b": 30, "c": 20}, supervised))
    measure = corpus.supervised if supervised else corpus.lengths

    def by_step(plan):
        return np.array([np.bincount(corpus.source_ids[s.samples], measure[s.samples], 3) for s in all_steps(plan)])

    plan = make_plan(corpus, options, max_tokens=10**6)
    shares = by_step(plan).sum(0) / by_step(plan).sum()
    assert shares == pytest.approx([0.5, 0.3, 0.2], abs=0.005)
    assert [row.planned_share for row in plan.mix] == pytest.approx(shares)
    assert [row.target_share for row in plan.mix] == pytest.approx([0.5, 0.3, 0.2])
    tokens = by_step(make_plan(corpus, options, max_steps=300))
    for start in range(251):
        window = tokens[start : start + 50].sum(0)
        assert window / window.sum() == pytest.approx([0.5, 0.3, 0.2], abs=0.02)


def test_a_source_s_weight_is_divided_among_its_domains():
    corpus = FakeCorpus([10] * 400, source_ids=[0] * 100 + [1] * 300)
    corpus.domain_ids, corpus.domains = np.repeat([0, 1, 2], [100, 100, 200]), ("x", "y", "z")
    plan = make_plan(corpus, PlanOptions(0, 100, 1000, weights=Weights({"a": 7, "b": 3})), max_steps=10)
    assert [(row.name, round(row.target_share, 6)) for row in plan.mix] == [("x", 0.7), ("y", 0.1), ("z", 0.2)]
    assert [row.repeats for row in plan.mix] == pytest.approx([7, 1, 1])
    assert len(plan.notices) == 1 and "x 7.00 times" in plan.notices[0].text
    assert not make_plan(corpus, plan.options, max_steps=5).notices


@pytest.mark.parametrize("weights", [None, Weights({"a": 5, "b": 3, "c": 2})])
@pytest.mark.parametrize("buckets", [(), (128, 256, 512)])
def test_packs_and_steps_are_full(buckets, weights):
    corpus = chat_like(np.random.default_rng(1))
    steps = all_steps(make_plan(corpus, replace(USUAL, bucket_limits=buckets, weights=weights)))
    tokens, packs = [step.lengths.sum() for step in steps], sum(len(packs_of(step)) for step in steps)
    assert sum(tokens) / (packs * 2048) >= 0.993
    assert min(tokens[:-1]) >= 0.98 * 16384


@pytest.mark.parametrize("budget", [3000, 5000, 16000])
def test_steps_stay_full_when_max_length_does_not_divide_the_budget(budget):
    corpus = FakeCorpus(chat_like(np.random.default_rng(1)).lengths.clip(max=1000))
    steps = all_steps(make_plan(corpus, replace(USUAL, tokens_per_step=budget)))
    assert np.mean([step.lengths.sum() for step in steps[:-1]]) >= 0.99 * budget


def test_a_full_step_takes_no_extra_pack():
    plan = make_plan(FakeCorpus([99] * 1000), PlanOptions(0, 100, 20000))
    assert [len(packs_of(step)) for step in all_steps(plan)] == [200] * 5


def test_packing_is_as_tight_as_textbook_best_fit_decreasing():
    ours = theirs = 0
    for seed in range(40):
        lengths, rooms = random_lengths(np.random.default_rng(seed), 200, 512), []
        for length in sorted(lengths.tolist(), reverse=True):
            room = min((room for room in rooms if room >= length), default=None)
            if room is not None:
                rooms.remove(room)
            rooms.append((512 if room is None else room) - length)
        count = len(set(pack_lengths(lengths, 512).tolist()))
        assert count <= 1.03 * len(rooms) + 1
        ours, theirs = ours + count, theirs + len(rooms)
    assert ours <= 1.002 * theirs


def test_buckets_fill_from_within_before_topping_up():
    lengths = np.array([45, 44, 28, 27, 11])
    plain, bucketed = pack_lengths(lengths, 100), pack_lengths(lengths, 100, (20,))
    assert lengths[plain == 0].tolist() == [45, 44, 11]
    assert lengths[bucketed == 0].tolist() == [45, 28, 27]
    assert pack_lengths(np.array([45, 44, 11]), 100, (20,)).tolist() == [0, 0, 0]


def test_sorting_does_not_show_in_the_order_of_steps(monkeypatch):
    monkeypatch.setattr(passes, "_WINDOW", 5000)
    corpus = chat_like(np.random.default_rng(2), scale=4)
    steps = all_steps(make_plan(corpus, USUAL))
    assert sorted(np.concatenate([step.samples for step in steps])) == list(range(len(corpus.lengths)))
    for values in (corpus.lengths, corpus.source_ids == 0, corpus.source_ids == 1, np.arange(len(corpus.lengths))):
        trend = np.corrcoef(np.arange(len(steps)), [values[step.samples].mean() for step in steps])[0, 1]
        assert abs(trend) < 3.5 / np.sqrt(len(steps))


@pytest.mark.parametrize("weights", [None, Weights({"a": 1})])
def test_each_epoch_and_seed_has_new_packs_even_if_no_two_lengths_are_equal(weights):
    corpus = FakeCorpus(np.random.default_rng(3).permutation(np.arange(50, 900))[:200])
    packs = Counter()
    for seed in (0, 1):
        plan = make_plan(corpus, replace(USUAL, seed=seed, weights=weights), max_tokens=3 * int(corpus.lengths.sum()))
        packs.update(frozenset(pack) for step in all_steps(plan) for pack in packs_of(step))
    assert len(packs) > 0.8 * packs.total()  # packing the whole corpus at once would give a sixth


def test_excluding_samples_changes_nothing_else():
    corpus, options = random_case(2)
    whole = make_plan(corpus, options, max_steps=30)
    excluded = set(whole.step(2).samples.tolist())
    plan = make_plan(corpus, options, max_steps=30, excluded=excluded)
    kept = [[piece for piece in pieces_of(step) if piece[0] not in excluded] for step in all_steps(whole)]
    assert [pieces_of(step) for step in all_steps(plan)] == kept
    assert plan.total_tokens == sum(length for step in kept for _, _, length in step)
    for sample in range(len(corpus.lengths)):
        assert plan.steps_with(sample) == [k for k, step in enumerate(kept, 1) if sample in [p[0] for p in step]]
    with pytest.raises(IndexError):
        plan.step(31)


def test_the_identity_names_what_moves_samples():
    corpus = FakeCorpus([5, 9, 30], source_ids=[0, 1, 1])
    options = PlanOptions(0, 64, 128, weights=Weights({"a": 1, "b": 3}))
    identity = make_plan(corpus, options).identity
    assert (
        make_plan(corpus, replace(options, weights=Weights({"a": 0.25, "b": 0.75})), max_steps=9).identity == identity
    )
    changes = [{"seed": 1}, {"max_length": 32}, {"tokens_per_step": 64}, {"bucket_limits": (8,)}, {"cutting": "split"}]
    changes += [{"weights": Weights({"a": 1, "b": 2})}, {"weights": Weights({"a": 1, "b": 3}, supervised=True)}]
    for change in changes:
        assert len(make_plan(corpus, replace(options, **change)).identity.items() - identity.items()) == 1


def test_saved_runs_would_resume_on_the_same_steps():
    """If this fails, the planner now orders samples differently: undo that, or raise PLANNER_VERSION."""
    corpus = FakeCorpus([2 + index * index % 150 for index in range(300)], source_ids=[0] * 200 + [1] * 100)
    digest = hashlib.sha256()
    for cutting, max_length in (("none", 256), ("split", 100), ("wrapped", 100)):
        for weights in (None, Weights({"a": 1, "b": 2})):
            plan = make_plan(corpus, PlanOptions(7, max_length, 1000, (40,), cutting, weights), max_steps=60)
            digest.update(repr([pieces_of(step) for step in all_steps(plan)]).encode())
    assert (PLANNER_VERSION, digest.hexdigest()[:16]) == (1, "b39f2d262968be01")
