"""Any torch optimizer: built from the config, saved, and resumed."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from sft_app.errors import InputError
from sft_app.run import optim
from sft_app.run.optim import check_optimizer, make_optimizer, state_bytes
from tests.training.optimizers import CHOICES, EIGHT_BIT, options, small_model, train

NUMBERS = sum(weight.numel() for weight in small_model().parameters())


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (options("Nope"), "cannot be imported"),
        (options("torch.nn.Linear"), "not a subclass of torch.optim.Optimizer"),
        (options("SGD", momentun=0.9), r"(?s)momentun.*It takes: lr, momentum"),
        (options("SGD", momentum=-1), "Invalid momentum"),
        (options("LBFGS"), "needs a closure"),
        (replace(options("Rprop"), weight_decay=0.1), "has no weight decay"),
        (EIGHT_BIT, r"needs torchao.*sft-app\[8bit\]"),
    ],
)
def test_a_bad_optimizer_is_named_with_no_model(monkeypatch, choice, message):
    monkeypatch.setattr(optim, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=message):
        check_optimizer(choice)


@pytest.mark.parametrize(("target", "message"), [("SparseAdam", "cannot take a step"), ("Muon", "2D")])
def test_an_optimizer_that_does_not_suit_the_model_is_named_before_step_1(target, message):
    check_optimizer(options(target))
    with pytest.raises(InputError, match=message):
        make_optimizer(small_model(), options(target))


def test_only_adamw_gets_its_keys():
    def groups(choice):
        return make_optimizer(small_model(), replace(choice, beta1=0.5, eps=0.25, weight_decay=0.1)).param_groups

    adamw, adam = groups(options("AdamW")), groups(options("Adam", betas=[0.7, 0.8]))
    assert (adamw[0]["betas"], adamw[0]["eps"], adamw[0]["fused"]) == ((0.5, 0.999), 0.25, True)
    assert (adam[0]["betas"], adam[0]["eps"], adam[0]["fused"]) == ((0.7, 0.8), 1e-8, None)
    assert [(group["weight_decay"], group["params"][0].ndim) for group in adam] == [(0.1, 2), (0, 1)]


@pytest.mark.parametrize(("name", "per_number"), [("adamw", 8), ("momentum", 4), ("sgd", 0), ("adafactor", 0.05)])
def test_the_size_of_the_state(name, per_number):
    assert state_bytes(CHOICES[name], small_model().parameters()) / NUMBERS == pytest.approx(per_number, abs=0.05)


@pytest.mark.parametrize("updates", [0, 2])
@pytest.mark.parametrize("name", CHOICES)
def test_a_resume_is_bit_equal(tmp_path, name, updates):
    train(CHOICES[name], range(updates), save=tmp_path)
    assert torch.equal(train(CHOICES[name], range(updates, 4), load=tmp_path), train(CHOICES[name], range(4)))


@pytest.mark.parametrize("updates", [0, 2])
def test_adamw_keeps_the_keys_of_format_1(tmp_path, updates):
    train(CHOICES["adamw"], range(updates), save=tmp_path)
    forms = ("model.{}", "optimizer.{}.exp_avg", "optimizer.{}.exp_avg_sq")
    wanted = {form.format(name) for name, _ in small_model().named_parameters() for form in forms}
    assert FileSystemReader(tmp_path).read_metadata().state_dict_metadata.keys() == wanted


@pytest.mark.parametrize(("saved", "resumed"), [("momentum", "sgd"), ("sgd", "momentum"), ("amsgrad", "adamw")])
def test_arguments_that_change_the_state_are_refused(tmp_path, saved, resumed):
    train(CHOICES[saved], range(2), save=tmp_path)
    with pytest.raises(InputError, match="holds other state"):
        train(CHOICES[resumed], range(2, 4), load=tmp_path)


def check_on_two_ranks(folder, choices, *more, tolerance=1e-6):
    for name, choice in choices.items():
        train(choice, range(2), save=folder / name / "one")
    command = [sys.executable, "-m", "tests.training.optimizers", folder]
    ranks = [subprocess.Popen([*command, rank, *choices, *more]) for rank in "01"]
    try:
        assert [rank.wait(timeout=500) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = torch.load(folder / "rank0.pt")
    for name, choice in choices.items():
        found, wanted = results[name], train(choice, range(4))
        assert "refusal" not in found, found["refusal"]
        assert torch.equal(found["resumed"], found["unbroken"]), name
        for weights in (found["from one"], train(choice, range(2, 4), load=folder / name / "two")):
            assert (weights - wanted).abs().max() < tolerance, name
        assert found["bytes"] == pytest.approx(state_bytes(choice, small_model().parameters()) / 2, rel=0.02)
    return results


@pytest.mark.slow
def test_sharded_state_resumes_on_any_rank_count_or_is_refused(tmp_path):
    choices = {name: choice for name, choice in CHOICES.items() if name != "adafactor"}
    results = check_on_two_ranks(tmp_path, choices, "adafactor", "shard_norm")
    assert "differs from the unsharded one" in results["shard_norm"]["refusal"]
    assert "trainer=ddp" in results["adafactor"]["refusal"]


@pytest.mark.extras
def test_adamw_8bit(tmp_path, monkeypatch):
    """The last layer's shards differ in size, and the second job finds the first one's compiled code."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    assert 2 < state_bytes(EIGHT_BIT, small_model().parameters()) / NUMBERS < 2.2
    train(EIGHT_BIT, range(2), save=tmp_path / "alone")
    assert torch.equal(train(EIGHT_BIT, range(2, 4), load=tmp_path / "alone"), train(EIGHT_BIT, range(4)))
    for job in ("first", "second"):
        check_on_two_ranks(tmp_path / job, {"8bit": EIGHT_BIT}, tolerance=1e-3)
