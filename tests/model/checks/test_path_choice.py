"""How each family is run, and that the way chosen equals the untouched model."""

import copy

import numpy as np
import pytest
import torch

from benchmarks.architectures import examine
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.checks.probe import Probe
from sft_app.model.patches import layers
from sft_app.model.patches.layers import HalfRotary, InPlaceEmbeddings, LeanMlps, LeanNorms, ReusedCasts
from sft_app.model.patches.less_work import HoldPrefixes, LastLayerAtTargets, SkipTails
from tests import faults
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step

PACKED = (
    "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gemma3_text phi3 gpt_oss gpt2 gpt_neox opt deepseek_v3 got_ocr2"
    " mamba jamba qwen3_5_text lfm2 falcon deepseek_v32"
)
FALLING_BACK = "bloom mpt rwkv"


def choose(model, longest=64, pack_length=128):
    return choose_path(model, np.arange(3, 300), longest=longest, pack_length=pack_length, share=True)


@pytest.mark.parametrize(
    ("family", "outcome"),
    [(name, "packed") for name in PACKED.split()]
    + [(name, "falls back to rows") for name in FALLING_BACK.split()]
    + [("xlm", "refused")],
)
def test_families(family, outcome):
    found, reason, error = examine(family)
    assert found == outcome, reason
    assert bool(reason) == (outcome != "packed" or family in ("mamba", "jamba", "deepseek_v32"))  # no sharing
    assert error < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "gpt_oss", "gpt2"])
def test_bf16_rounding_causes_no_false_alarm(family):
    choice = choose(packed_lm(tiny_family_model(family), "bf16-mixed"))
    assert (choice.mode, choice.can_share, choice.dropped) == ("packed", True, {})


def test_a_short_sample_beside_one_past_the_longrope_threshold_is_as_it_would_be_alone():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    model = tiny_family_model(
        "phi3", original_max_position_embeddings=40, max_position_embeddings=200, rope_parameters=rope
    )
    samples = random_samples([10, 60])
    reference = reference_step(copy.deepcopy(model), samples)
    trained = packed_lm(model)
    assert errors(training_step(trained, packs_for("packed", samples)), reference)[1] > 0.01
    assert choose(trained, longest=40).mode == "packed"
    assert choose(trained, longest=60).mode == "single"
    assert max(errors(training_step(trained, packs_for("single", samples)), reference)) < 1e-5


def test_chunked_attention_and_scaling_by_place_are_packed_only_where_they_do_not_show():
    model = packed_lm(tiny_family_model("llama4_text", attention_chunk_size=40, floor_scale=500))
    assert choose(model, longest=40).mode == "packed"
    assert "chunks of 40" in choose(model, longest=41).dropped["packed"]
    assert "place in the row" in choose(model, longest=40, pack_length=512).dropped["packed"]


def test_a_window_longer_than_the_probe_is_still_checked(monkeypatch):
    model = packed_lm(tiny_family_model("mistral", sliding_window=50))
    faults.lost_window(monkeypatch)
    assert "sliding window" in choose(model).dropped["packed"]
    assert model.text_config.sliding_window == 50


def test_a_wrong_patch_is_switched_off_and_the_rest_stays(monkeypatch):
    faults.wrong_lean_norm(monkeypatch)
    model, samples = tiny_family_model("llama"), random_samples([20, 30], prefix=9)
    reference = reference_step(copy.deepcopy(model), samples)
    trained = packed_lm(model)
    choice = choose(trained)
    assert (choice.mode, choice.can_share, list(choice.dropped)) == ("packed", True, [LeanNorms.name])
    assert trained.path.patches == (LeanMlps, InPlaceEmbeddings, HoldPrefixes, SkipTails, LastLayerAtTargets)
    assert max(errors(training_step(trained, packs_for("packed", samples, share=True)), reference)) < 1e-5


def test_two_wrong_patches_get_a_warning_each(monkeypatch):
    faults.wrong_lean_norm(monkeypatch, epsilon=10.0)
    monkeypatch.setattr(layers, "_rotary_tables", lambda *_, **__: 1 / 0)
    model = packed_lm(tiny_family_model("llama", num_hidden_layers=1), "bf16-mixed")
    choice = choose(model)
    assert (model.path.patches, list(choice.dropped)) == (
        (LeanMlps, ReusedCasts, InPlaceEmbeddings, HoldPrefixes, SkipTails, LastLayerAtTargets),
        [LeanNorms.name, HalfRotary.name],
    )
    for patch, notice in zip(choice.dropped, choice.notices, strict=True):
        assert (notice.kind, notice.is_warning, patch in notice.text) == ("dropped_part", True, True)


@pytest.mark.parametrize(("fault", "attempts"), [(None, 2), (faults.kernel_ignores_boundaries, 3)])
def test_patches_are_tried_one_by_one_only_if_they_are_to_blame(monkeypatch, fault, attempts):
    tried, attempt = [], Probe._attempt
    monkeypatch.setattr(Probe, "_attempt", lambda *call: tried.append(call) or attempt(*call))
    if fault:
        fault(monkeypatch)
    choice = choose(packed_lm(tiny_family_model("llama", num_hidden_layers=1), "bf16-mixed"))
    assert (len(tried), choice.notices) == (attempts, [])


def test_random_state_and_gradients_are_left_alone():
    model = packed_lm(tiny_family_model("gpt2", attn_pdrop=0.1), "bf16-mixed")
    before = torch.get_rng_state()
    assert choose(model).mode == "packed"
    assert torch.equal(torch.get_rng_state(), before)
    assert all(weight.grad is None for weight in model.parameters())


def test_tf32_is_off_for_the_check_alone():
    model, seen, matmul = packed_lm(tiny_family_model("llama")), set(), torch.backends.cuda.matmul
    model.register_forward_pre_hook(lambda *_: seen.add(matmul.allow_tf32))
    matmul.allow_tf32 = True
    try:
        choose(model)
        assert (seen, matmul.allow_tf32) == ({False}, True)
    finally:
        matmul.allow_tf32 = False
