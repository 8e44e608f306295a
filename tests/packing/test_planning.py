"""From the config to the plan, on a tokenized corpus."""

import re

import numpy as np
import pytest

from sft_app.autotune.hyperparameters import with_hyperparameters
from sft_app.config.compose import compose_config
from sft_app.data.prepare import prepare_data
from sft_app.errors import InputError
from sft_app.packing.layout import lay_out
from sft_app.packing.planning import (
    filler_advice,
    layout_options,
    plan_run,
    sharing_gain,
    sharing_pays,
    validation_steps,
)
from tests.helpers import WORDS
from tests.packing.corpora import all_steps, pieces_of


@pytest.fixture
def planned(overrides, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / "planning_cache"

    def plan(*changes):
        config = compose_config([*overrides, f"data.cache_dir={cache}", "data.val_fraction=0.1", *changes])
        data = prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples)
        config = with_hyperparameters(config, data)
        return config, data, plan_run(config.planning, data)

    return plan


def test_layout_settings_change_no_step(planned):
    steps = [pieces_of(step) for step in all_steps(planned("batch.length_buckets=auto")[2])]
    for changes in (["packing=pad", "trainer.devices=3"], ["packing=bucket", "batch.tokens_per_micro_batch=300"]):
        assert [pieces_of(step) for step in all_steps(planned("batch.length_buckets=auto", *changes)[2])] == steps


def test_a_run_s_length_is_in_epochs_steps_or_tokens(planned):
    _, data, plan = planned("trainer.epochs=null")
    epoch = data.train.lengths.sum()
    assert plan.total_tokens == epoch
    assert planned("trainer.epochs=3")[2].total_tokens == 3 * epoch
    assert 0 <= planned("trainer.epochs=1.5")[2].total_tokens - 1.5 * epoch < 512
    assert 0 <= planned("trainer.max_tokens=30000")[2].total_tokens - 30000 < 512
    assert planned("trainer.max_steps=100")[2].total_steps == 100
    assert planned("trainer.max_steps=100", "trainer.epochs=1")[2].total_steps == plan.total_steps
    assert planned("trainer.max_steps=5", "batch.tokens_per_step=1000000")[2].total_tokens == 5 * epoch


def test_a_micro_batch_has_to_hold_a_sample_and_a_step_does_not(planned):
    longest, key = planned()[1].kept.lengths.max(), "batch.tokens_per_micro_batch"
    assert planned("data.max_length=4096", f"{key}={longest}")[2].total_steps > 0
    with pytest.raises(InputError, match=f"Set {key}={longest} or more"):
        planned(f"{key}={longest - 1}")
    _, data, plan = planned("batch.tokens_per_step=40", "trainer.epochs=1")
    steps = all_steps(plan)
    assert sorted(sample for step in steps for sample in step.samples) == list(range(len(data.train)))
    assert all(step.lengths.sum() <= 40 or len(step.samples) == 1 for step in steps)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["packing=wrapped"], "packing.allow_split=true"),
        (["packing=bfd_split"], "packing.allow_split=true"),
        (["packing=pad", "packing.share_prefixes=true"], "cannot share"),
        (["packing.share_prefixes=maybe"], "auto, true, false"),
        (["batch.length_buckets=[0,64]"], "length_buckets"),
        (["batch.length_buckets=64"], "length_buckets"),
        (["data.exclude=[data:9999]"], "no sample has that id"),
        (["trainer.max_steps=1000000000000"], "too many to plan"),
        (["trainer.epochs=inf"], "trainer.epochs"),
    ],
)
def test_impossible_settings_are_refused(planned, changes, message):
    with pytest.raises(InputError, match=message):
        planned(*changes)


def test_an_excluded_id_leaves_its_step(planned):
    _, data, plan = planned()
    first, *rest = plan.step(3).samples.tolist()
    assert planned(f"data.exclude=[{data.train.sample_id(first)}]")[2].step(3).samples.tolist() == rest


@pytest.mark.parametrize("cutting", [[], ["packing=wrapped", "packing.allow_split=true", "data.max_length=40"]])
def test_validation_holds_each_token_once(planned, cutting):
    config, data, _ = planned(*cutting)
    tokens = np.zeros(len(data.validation))
    for step in validation_steps(config.planning, data.validation):
        np.add.at(tokens, step.samples, step.lengths)
        assert step.lengths.max() <= config.data.max_length
    assert len(tokens) > 5 and tokens.tolist() == data.validation.lengths.tolist()


@pytest.mark.parametrize("mode", ["packed", "rows", "single"])
def test_the_advised_budget_does_away_with_fillers(planned, mode):
    def advice(*changes):
        config, data, plan = planned(*changes)
        options = layout_options(config.planning, hidden_size=32, world_size=4, mode=mode, share_prefixes=False)
        layouts = [lay_out(step, data.train, options) for step in all_steps(plan)]
        batches = [batch for layout in layouts for batch in layout.micro_batches]
        return filler_advice(data.train, plan, options), np.mean([len(batch.pieces) == 0 for batch in batches])

    notice, share = advice("batch.tokens_per_step=128")
    assert share > 0.1
    notice, share = advice(re.search(r"batch.tokens_per_step=\d+", notice.text).group())
    assert notice is None and share <= 0.1


def test_sharing_pays_with_a_system_prompt_until_each_rank_has_one_sample(planned):
    def on(ranks, config, data, plan):
        return data.train, plan, layout_options(config.planning, hidden_size=32, world_size=ranks, share_prefixes=True)

    shared = planned(f"data.system={' '.join(WORDS * 10)}", "data.max_length=512", "batch.tokens_per_step=1024")
    assert sharing_gain(*on(1, *shared)) > sharing_gain(*on(2, *shared)) > 1.2
    assert sharing_pays(*on(1, *shared)) and not sharing_pays(*on(16, *shared))
