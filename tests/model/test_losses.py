"""A per-token loss of the user's, against plain autograd on the unmodified model's logits."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from sft_app import main
from sft_app.errors import InputError
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.losses import build_token_loss, chunking, dft
from sft_app.packing.assemble import pack_samples
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step

SAMPLES = random_samples([12, 30, 7], prefix=4)


def squared(log_probs, factor=1.0):
    return factor * log_probs.square()


class OwnHead(nn.Linear):
    pass


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunking, "MIN_CHUNK_ROWS", 7)


def test_dft_weighs_cross_entropy_by_a_probability_that_has_no_gradient():
    log_probs = torch.tensor([0.5, 0.1]).log().requires_grad_()
    losses = dft(log_probs)
    assert losses.tolist() == pytest.approx([0.5 * np.log(2), 0.1 * np.log(10)])
    assert torch.autograd.grad(losses.sum(), log_probs)[0].tolist() == pytest.approx([-0.5, -0.1])


@pytest.mark.parametrize(
    ("family", "token_loss"), [("phi", dft), ("gemma2", squared), ("mixtral", dft), ("own head", squared)]
)
def test_every_layout_equals_plain_autograd(family, token_loss):
    model = tiny_family_model("llama" if family == "own head" else family, num_hidden_layers=2)
    if family == "own head":
        model.lm_head.__class__ = OwnHead
    wanted = reference_step(copy.deepcopy(model), SAMPLES, token_loss)
    trained = packed_lm(model, token_loss=token_loss)
    for mode, share in [("packed", False), ("packed", True), ("rows", False), ("single", False)]:
        trained.switch.use(trained.switch.paths(mode)[0])
        packs = [*packs_for(mode, SAMPLES, share), pack_samples([])]
        assert max(errors(training_step(trained, packs), wanted)) < 1e-5, (mode, share)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_half_precision_stays_near_fp32(precision):
    model = tiny_family_model("phi", num_hidden_layers=2)
    wanted = reference_step(copy.deepcopy(model), SAMPLES, dft)
    assert max(errors(training_step(packed_lm(model, precision, dft), packs_for("packed", SAMPLES)), wanted)) < 0.03


def test_reported_losses_stay_cross_entropy_and_the_objective_stands_beside_them():
    model, batch = tiny_family_model("llama", num_hidden_layers=1), PackedBatch.from_arrays(pack_samples(SAMPLES))
    plain, trained = packed_lm(copy.deepcopy(model))(batch), packed_lm(model, token_loss=dft)
    with torch.inference_mode():
        validated = trained(batch)
    assert plain.objective is None
    for result in (trained(batch), validated):
        torch.testing.assert_close(result.sample_losses, plain.sample_losses)
        torch.testing.assert_close(result.objective, (plain.token_losses * (-plain.token_losses).exp()).sum())
        assert not result.objective.requires_grad


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_the_check_before_step_1_covers_the_token_loss(monkeypatch, factor):
    def choice():
        model = packed_lm(tiny_family_model("llama", num_hidden_layers=1), token_loss=lambda x: squared(x, factor))
        return choose_path(model, np.arange(3, 300), longest=64, pack_length=64, share=False)

    assert not choice().dropped
    monkeypatch.setattr(chunking, "losses_and_gradient", lambda loss, x: (loss(x), -factor * torch.ones_like(x)))
    broken = choice()
    assert broken.mode == "single"
    assert broken.unexpected[0].failure.name == "gradient"


def test_the_commands_verify_a_token_loss_and_give_one_curve_in_any_layout(run):
    words = ("loss=dft", "trainer.max_steps=3", "data.val_fraction=0", "optimizer._target_=torch.optim.SGD")
    padded, plain = run.at("padded", "packing=pad"), run.at("plain")
    assert main(["verify", *run.words, f"run_dir={run.folder.parent / 'verified'}", *words, "verify.packs=1"]) == 0
    assert run.train(*words) == padded.train(*words) == plain.train(*words[1:]) == 0
    assert run.series("train/grad_norm") == pytest.approx(padded.series("train/grad_norm"), rel=1e-5)
    assert run.series("train/loss")[0] == pytest.approx(plain.series("train/loss")[0], rel=1e-6)
    assert run.series("train/grad_norm")[0] < 0.1 * plain.series("train/grad_norm")[0]


class Learnt(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, log_probs):
        return -self.factor * log_probs


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: -x.mean(), r"returns shape \(\) for 8"),
        (lambda x: x.tolist(), "returns a list"),
        (lambda x: -x.detach(), "has no gradient"),
        (lambda x: x.round(), "has no gradient"),
        (lambda x: -x / len(x), "not element-wise"),
        (lambda x: -x * x.detach().softmax(0), "not element-wise"),
        (lambda x: (-x).sqrt(), "not finite at a log-probability of -?0"),
        (lambda x: x[:, 0], "IndexError"),
        (lambda logits, labels: logits, "cannot be called with one value"),
        (Learnt, "parameters of its own"),
    ],
)
def test_a_function_that_cannot_be_a_token_loss_is_named(monkeypatch, function, message):
    monkeypatch.setattr("tests.reference.mine", function, raising=False)
    with pytest.raises(InputError, match=message):
        build_token_loss({"_target_": "tests.reference.mine"})


def test_the_slot(monkeypatch):
    monkeypatch.setattr("tests.reference.mine", squared, raising=False)
    assert build_token_loss({}) is None
    assert build_token_loss({"_target_": "sft_app.model.losses.cross_entropy"}) is None
    assert build_token_loss({"_target_": "sft_app.model.losses.dft"})(torch.tensor([-1.0])) == pytest.approx(1 / np.e)
    assert build_token_loss({"_target_": "tests.reference.mine", "factor": 3})(torch.tensor([-2.0])) == 12
    with pytest.raises(InputError, match="cannot be imported"):
        build_token_loss({"_target_": "sft_app.model.losses.nope"})
