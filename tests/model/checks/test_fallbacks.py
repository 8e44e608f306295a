"""A wrong kernel is told from one that only rounds differently, and a part that fails costs only that part."""

import copy
import json
import os

import numpy as np
import pytest
import torch

from sft_app import main
from sft_app.model.attention import eager
from sft_app.model.checks.compare import make_reference
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.checks.replay import run_reference
from sft_app.model.checks.routing import PinnedRouting
from sft_app.model.patches import layers
from sft_app.model.patches.layers import InPlaceEmbeddings, LeanMlps, LeanNorms
from sft_app.model.patches.less_work import HoldPrefixes, LastLayerAtTargets, SkipTails
from sft_app.packing.step import Sample
from tests import faults
from tests.families import tiny_family_model
from tests.helpers import read_jsonl, tiny_tokenizer, write_jsonl
from tests.large_scores import (
    FUSED,
    LEAKING,
    ROUNDING,
    backend,
    offer,
    save_with_large_scores,
    sdpa_call,
    with_large_scores,
)
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step
from tests.training.support import Run, assert_same_curve

SAMPLES = random_samples([20, 30, 17], prefix=9)


def choose(model, **options):
    return choose_path(model, np.arange(3, 300), longest=64, pack_length=128, share=True, **options)


def large_scores_model():
    return with_large_scores(tiny_family_model("llama", rope_parameters={"rope_type": "default", "rope_theta": 1e8}))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("path", ["portable", "rows with eager attention", "fused", "rounding"])
def test_large_scores_survive_half_precision_unless_they_are_rounded(monkeypatch, path, precision):
    model = large_scores_model()
    wanted = reference_step(copy.deepcopy(model), SAMPLES)
    offer(monkeypatch, *{"fused": [FUSED], "rounding": [ROUNDING]}.get(path, []))
    model.set_attn_implementation("eager")
    trained, mode = packed_lm(model, precision), "rows" if "rows" in path else "packed"
    trained.switch.use(trained.switch.paths(mode)[0])
    loss_error, _ = errors(training_step(trained, packs_for(mode, SAMPLES)), wanted)
    assert (loss_error < 1e-3) == (path != "rounding")


@pytest.mark.parametrize(
    ("kernel", "cause"), [(FUSED, None), (ROUNDING, "rounds its scores"), (LEAKING, "wrong forward pass")]
)
def test_with_large_scores_only_a_correct_kernel_is_accepted(monkeypatch, kernel, cause):
    offer(monkeypatch, kernel)
    model = packed_lm(large_scores_model(), "bf16-mixed")
    choice = choose(model)
    assert (choice.mode, choice.can_share, model.path.lean) == ("packed", True, True)
    assert model.attention == ("portable" if cause else "fused")
    assert list(choice.dropped) == ([kernel.label] if cause else [])
    assert not cause or cause in choice.dropped[kernel.label]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_experts_get_the_tolerance_of_a_dense_model(family):
    samples = [Sample(*sample) for sample in SAMPLES]
    found, dense = (
        make_reference(packed_lm(tiny_family_model(name), "bf16-mixed"), samples).tolerances
        for name in (family, "llama")
    )
    assert found.logits < 1.5 * dense.logits < 0.08
    assert found.gradient < 1.5 * dense.gradient < 0.1


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2", "deepseek_v3"])
def test_the_reference_for_long_samples_is_the_unmodified_model(monkeypatch, family):
    monkeypatch.setattr(eager, "BLOCK_SCORES", 2**13)
    model, samples = tiny_family_model(family), random_samples([90, 7])
    _, gradient = reference_step(copy.deepcopy(model), samples)
    trained = packed_lm(model)
    run_reference(trained, [Sample(*sample) for sample in samples], PinnedRouting(trained, [s[1] for s in samples]))
    found = [(0 * weight if weight.grad is None else weight.grad).flatten() for weight in trained.parameters()]
    supervised = sum(mask[1:].sum() for _, _, mask in samples)
    assert (torch.cat(found) / supervised - gradient).norm() < 1e-5 * gradient.norm()
    assert not model.is_gradient_checkpointing


def no_kernel_image(*_):
    raise RuntimeError("CUDA error: no kernel image is available for choice on the device")


def only_two_heads(query, *others):
    """Passes alone, where it gets two heads, and crashes in the model."""
    return sdpa_call(query, *others) if query.shape[1] == 2 else no_kernel_image()


def only_equal_lengths(query, key, *others):
    return sdpa_call(query, key, *others) if len(query) == len(key) else no_kernel_image()


@pytest.mark.parametrize("compare", [True, False])
@pytest.mark.parametrize("call", [no_kernel_image, only_two_heads, only_equal_lengths])
def test_the_next_back_end_is_tried_and_nothing_else_is_lost(monkeypatch, call, compare):
    offer(monkeypatch, backend("broken", call), FUSED)
    model = tiny_family_model("llama")
    wanted = reference_step(copy.deepcopy(model), SAMPLES)
    trained = packed_lm(model)
    choice = choose(trained, compare=compare)
    assert (trained.attention, trained.path.lean, choice.can_share) == ("fused", True, True)
    assert list(choice.dropped) == ["broken"]
    assert "no kernel image" in choice.dropped["broken"]
    assert max(errors(training_step(trained, packs_for("packed", SAMPLES, share=True)), wanted)) < 1e-5


def test_sharing_is_dropped_before_the_last_fused_kernel_is(monkeypatch):
    offer(monkeypatch, backend("plain only", only_equal_lengths))
    model = packed_lm(tiny_family_model("llama"))
    assert list(choose(model).dropped) == ["sharing"]
    assert (model.attention, model.path.lean) == ("plain only", True)


def test_two_faults_cost_two_parts(monkeypatch):
    offer(monkeypatch, backend("broken", no_kernel_image), FUSED)
    faults.wrong_lean_norm(monkeypatch)
    model = packed_lm(tiny_family_model("llama"))
    choice = choose(model)
    assert (model.attention, choice.can_share, set(choice.dropped)) == ("fused", True, {"broken", LeanNorms.name})


def test_a_patch_is_dropped_before_sharing_is(monkeypatch):
    norm, unshared = layers._norm, 22 + 15 + 18  # the probe's tokens
    monkeypatch.setattr(layers, "_norm", lambda *call: norm(*call) * (1 if call[-1].shape[1] == unshared else 1.1))
    model = packed_lm(tiny_family_model("llama"))
    choice = choose(model)
    assert (choice.can_share, list(choice.dropped)) == (True, [LeanNorms.name])
    assert model.path.patches == (LeanMlps, InPlaceEmbeddings, HoldPrefixes, SkipTails, LastLayerAtTargets)


def test_train_says_what_it_dropped_and_verify_and_a_named_back_end_refuse(overrides, monkeypatch, capsys, tmp_path):
    offer(monkeypatch, backend("FlashAttention 2", no_kernel_image))
    assert main(["train", *overrides, "trainer.max_steps=1", "packing.require=true"]) == 0
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "FlashAttention" in line)
    assert "no kernel image" in line
    assert "runs on portable" in line
    assert main(["verify", *overrides, "verify.packs=1"]) == 1
    assert "FlashAttention 2" in json.loads((tmp_path / "run" / "verify.json").read_text())["failure"]
    capsys.readouterr()
    assert main(["train", *overrides, f"run_dir={tmp_path / 'named'}", "model.attention=portable"]) == 2
    assert "a crash in the FlashAttention 2 kernel. To train" in capsys.readouterr().err


def broken_back_ends(patch):
    """One fails alone on one rank. One crashes inside FSDP's forward pass, and one inside its backward pass."""

    def in_backward(query, *others):
        out = sdpa_call(query, *others)
        if query.shape[1] != 2 and out.requires_grad:
            out.register_hook(no_kernel_image)
        return out

    on_one_rank = no_kernel_image if os.environ["SLURM_PROCID"] == "1" else sdpa_call
    offer(patch, backend("A", on_one_rank), backend("B", only_two_heads), backend("C", in_backward), FUSED)


@pytest.mark.slow
def test_back_ends_fall_back_under_fsdp(overrides, tmp_path):
    run = Run(tmp_path / "run", (*overrides, "trainer.max_steps=2", "optimizer.lr=1e-3"))
    assert run.train_on_ranks(2, "trainer=fsdp", fault=broken_back_ends) == [0, 0]
    assert [f"{name} failed the check" in run.output() for name in "ABC"] == [True] * 3
    assert "fused attention" in run.output()
    alone = run.at("alone", "verify.at_start=false")
    assert alone.train() == 0
    assert_same_curve(run, alone)


@pytest.mark.parametrize("family", ["rwkv", "roberta", "bloom"])
def test_without_the_comparison_what_is_known_to_be_wrong_is_still_not_packed(family):
    model, samples = tiny_family_model(family), random_samples([4, 5, 4, 6])
    wanted = reference_step(copy.deepcopy(model), samples)
    trained = packed_lm(model)
    assert choose(trained, compare=False).mode == "rows"
    assert max(errors(training_step(trained, packs_for("rows", samples)), wanted)) < 1e-4


def test_a_model_with_convolutions_does_not_leak_in_an_unchecked_run(overrides, tmp_path):
    model, tokenizer, run_dir = tiny_family_model("lfm2"), tiny_tokenizer(), tmp_path / "run"
    model.save_pretrained(tmp_path / "lfm2")
    tokenizer.save_pretrained(tmp_path / "lfm2")
    texts = ["red cat runs over", "blue dog sleeps under", "green bird sings over", "the hill sleeps a"]
    data = write_jsonl(tmp_path / "short.jsonl", [{"text": text} for text in texts])
    words = [*overrides, f"model.name={tmp_path / 'lfm2'}", f"data.path={data}", "data.val_fraction=0"]
    assert main(["preview", *words]) == main(["profile", *words]) == 0
    assert main(["train", *words, "verify.at_start=false"]) == 0
    rows = read_jsonl(run_dir / "preview.jsonl")
    loss, gradient = reference_step(
        model, [("", np.array(row["input_ids"]), np.array(row["labels"]) >= 0) for row in rows]
    )
    step = read_jsonl(run_dir / "metrics.jsonl")[0]
    assert (step["train/loss"], step["train/grad_norm"]) == pytest.approx((loss, float(gradient.norm())), rel=1e-5)
    assert json.loads((run_dir / "profile.json").read_text())["run"]["strategy"] == "bfd"


@pytest.mark.slow
def test_a_pretrained_model_with_large_scores_trains_in_bf16_as_in_fp32(overrides, tmp_path):
    from transformers import AutoTokenizer

    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "large"
    save_with_large_scores(name, folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    data = ("data.path=null", "data.kind=python", "data.max_length=512", "data.val_fraction=0")
    words = (f"model.name={folder}", "trainer.max_steps=5", "optimizer.lr=1e-4", "packing.require=true")
    exact = Run(tmp_path / "run", (*overrides, *data, *words))
    half = exact.at("half", "trainer.precision=bf16-mixed")
    assert exact.train("verify.at_start=false") == half.train() == 0
    found, wanted = half.series("train/loss"), exact.series("train/loss")
    assert found[0] == pytest.approx(wanted[0], rel=0.02)
    # Single later steps differ more in any model: an update shows in bf16 only once it outgrows the weight's rounding.
    assert sum(found) == pytest.approx(sum(wanted), rel=0.02)
