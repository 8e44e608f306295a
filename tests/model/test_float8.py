"""model.float8, with the products emulated on a CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sft_app.model.batch import PackedBatch
from sft_app.model.patches import float8
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step
from tests.training import faults

extras = pytest.mark.extras
HALF = ("trainer.precision=bf16-mixed", "verify.at_start=true")


def in_float8(base):
    model = packed_lm(base, "bf16-mixed", float8=True)
    model.switch.use(replace(model.path, patches=(*model.path.patches, *model.switch.asked_for)))
    return model


def losses(model, samples):
    (pack,) = packs_for("packed", samples)
    return model(PackedBatch.from_arrays(pack)).sample_losses


@extras
@pytest.mark.parametrize(("recipe", "is_isolated"), [(float8._RECIPE, True), ("tensorwise", False)])
def test_changing_one_sample_leaves_the_others_losses_as_they_were(monkeypatch, recipe, is_isolated):
    monkeypatch.setattr(float8, "_RECIPE", recipe)
    base, samples = tiny_family_model("llama"), random_samples([20, 31, 17])
    base.get_input_embeddings().weight.data[350, 0] = 100  # an outlier, which sets any scale that it is under
    name, tokens, mask = samples[1]
    model, changed = in_float8(base), [samples[0], (name, np.full_like(tokens, 350), mask), samples[2]]
    before, after = losses(model, samples), losses(model, changed)
    assert before[1] != after[1]
    assert torch.equal(before[::2], after[::2]) == is_isolated


@extras
def test_training_is_rounded_more_coarsely_and_validation_is_not():
    base, samples = tiny_family_model("qwen2"), random_samples([20, 31, 17])
    wanted, half = reference_step(base, samples), packed_lm(tiny_family_model("qwen2"), "bf16-mixed", lean_layers=False)
    model, packs = in_float8(base), packs_for("packed", samples)
    coarse, fine = (errors(training_step(one, packs), wanted)[1] for one in (model, half))
    assert 2 * fine < coarse < 0.15
    in_training = losses(model, samples)
    in_validation = losses(model.eval(), samples)
    model.switch.use(model.switch.paths("packed")[0])
    assert torch.equal(in_validation, losses(model, samples))
    assert not torch.equal(in_validation, in_training)


@extras
@pytest.mark.parametrize("words", [(), ("lora=default", "model.gradient_checkpointing=true")], ids=str)
def test_a_run_follows_bf16_and_its_export_passes(run, capsys, words):
    half = run.at("half", *HALF, *words)
    coarse = half.at("coarse", "model.float8=true")
    assert (half.train(), coarse.train()) == (0, 0)
    assert "failed" not in capsys.readouterr().err
    assert coarse.series("train/loss") != half.series("train/loss")
    assert coarse.series("train/loss") == pytest.approx(half.series("train/loss"), rel=5e-3)


@extras
@pytest.mark.parametrize("fault", ["scales that span samples", "a wrong gradient"])
def test_a_faulty_product_ends_the_run(run, monkeypatch, capsys, fault):
    linear = float8._linear
    if fault == "a wrong gradient":
        monkeypatch.setattr(float8, "_linear", lambda *args: 1.5 * linear(*args) - 0.5 * linear(*args).detach())
    else:
        monkeypatch.setattr(float8, "_RECIPE", "tensorwise")
    assert run.train(*HALF, "model.float8=true") == 2
    assert "The float8 products failed the check" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "does not go with 32-true"), (["lora=qlora"], "4-bit weights"), (HALF, r"sft-app[float8]")],
    ids=str,
)
def test_what_cannot_work_is_refused_before_the_weights_load(run, monkeypatch, capsys, words, cause):
    faults.no_weights(monkeypatch)
    monkeypatch.setattr(float8, "find_spec", lambda name: words != HALF)
    assert run.train("model.float8=true", *words) == 2
    assert cause in capsys.readouterr().err
