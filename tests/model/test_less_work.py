"""Held prefixes, tails and the last layer's shortcuts leave the loss and the gradient as they are."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from sft_app.model import held
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.passes import run_passes
from sft_app.model.patches import less_work
from sft_app.packing import tails
from sft_app.packing.assemble import in_two_passes, pack_samples
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, random_samples, reference_step, training_step
from tests.trees import MODELS, model_named, random_step


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_random_trees_equal_one_sample_at_a_time(name, recompute):
    model = model_named(name)
    reference, trained = copy.deepcopy(model), packed_lm(model, gradient_checkpointing=recompute)
    samples, (packs,) = random_step(list(MODELS).index(name) * 2 + recompute)
    assert max(errors(training_step(trained, packs), reference_step(reference, samples))) < 1e-5


def test_a_micro_batch_that_runs_alone_computes_its_held_prefix_too():
    model, (_, (packs,)) = packed_lm(tiny_family_model("llama")), random_step(0)
    batches = list(map(PackedBatch.from_arrays, packs))
    with torch.no_grad():
        for batch, in_step in zip(batches, run_passes(model, batches), strict=True):
            torch.testing.assert_close(model(batch).sample_losses, in_step.sample_losses)


def test_the_experts_count_a_held_token_for_each_of_its_samples():
    model = packed_lm(tiny_family_model("qwen3_moe"))
    arrays = pack_samples(random_samples([30, 25, 28], prefix=20), share_prefixes=True)
    with torch.no_grad():
        loads = [loss.expert_load for loss in run_passes(model, map(PackedBatch.from_arrays, in_two_passes(arrays)))]
    assert sum(loads).sum(1).tolist() == [2 * 83] * len(loads[0])


def rows_through(model, batch, monkeypatch):
    """How many tokens the first and the last layer's MLP get."""
    seen = []
    for layer in (model.model.model.layers[0], model.model.model.layers[-1]):
        monkeypatch.setattr(layer.mlp, "forward", lambda rows: seen.append(rows.shape[1]) or rows, raising=False)
    model(batch)
    return seen


def test_only_what_a_target_depends_on_is_computed_unless_a_hook_watches(monkeypatch):
    model, mask = packed_lm(tiny_family_model("llama")), np.isin(np.arange(20), [10, 11, 12])
    batch = PackedBatch.from_arrays(pack_samples([(name, np.arange(20), mask) for name in "ab"]))
    assert rows_through(model, batch, monkeypatch) == [24, 6]
    model.model.model.norm.register_forward_hook(lambda *_: None)
    assert rows_through(model, batch, monkeypatch) == [40, 40]


def lost_gradient(monkeypatch):
    monkeypatch.setattr(held._Held, "backward", staticmethod(lambda _, grad: (grad, None, None)))


def shifted_tails(monkeypatch):
    def wrong(arrays):
        shorter, kept = tails.without_tails(arrays)
        return shorter, np.append(kept[1], kept[1:])

    monkeypatch.setattr("sft_app.model.batch.without_tails", wrong)


def keys_at_targets_only(monkeypatch):
    monkeypatch.setattr(less_work, "_per_token_parts", lambda layer: [layer.self_attn.v_proj, layer.mlp])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("fault", "patch"),
    [
        (lost_gradient, less_work.HoldPrefixes),
        (shifted_tails, less_work.SkipTails),
        (keys_at_targets_only, less_work.LastLayerAtTargets),
    ],
)
def test_a_faulty_part_is_dropped_on_its_own(monkeypatch, fault, patch, precision):
    fault(monkeypatch)
    model = packed_lm(tiny_family_model("llama", num_hidden_layers=2), precision)
    every = model.path
    choice = choose_path(model, np.arange(3, 300), longest=60, pack_length=128, share=True)
    assert (list(choice.dropped), choice.can_share) == ([patch.name], True)
    assert model.path == replace(every, patches=tuple(other for other in every.patches if other is not patch))


@pytest.mark.parametrize("compare", [False, True])
def test_a_model_that_loops_over_its_layers_runs_the_last_one_whole(compare):
    model = packed_lm(tiny_family_model("hrm_text"), "bf16-mixed")
    choice = choose_path(model, np.arange(3, 300), longest=60, pack_length=128, share=False, compare=compare)
    assert (list(choice.dropped), choice.unexpected) == ([less_work.LastLayerAtTargets.name], [])
