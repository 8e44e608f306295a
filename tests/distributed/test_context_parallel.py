"""trainer.context_parallel and trainer.cpu_offload change the layout, and nothing else."""

import json

import pytest

from sft_app.model.attention.context import heads_per_rank
from tests.distributed.split_step import MODELS, Compare
from tests.training import faults
from tests.training.support import GENTLE, Run, assert_same_curve, saved

slow = pytest.mark.slow


@pytest.mark.parametrize(("ranks", "seeds"), [(3, 1), *(pytest.param(ranks, 3, marks=slow) for ranks in (2, 3, 4))])
def test_loss_and_gradient_are_the_reference_model_s(run, ranks, seeds):
    assert run.train_on_ranks(ranks, fault=Compare(seeds)) == [0] * ranks
    found = [float(line.rpartition(": ")[2]) for line in run.output().splitlines() if line.startswith(tuple(MODELS))]
    assert len(found) == seeds * len(MODELS)
    assert max(found) < 1e-5


@pytest.mark.parametrize(
    ("heads", "ranks", "wanted"), [((32, 8), 4, (8, 2)), ((32, 2), 8, (4, 1)), ((28, 4), 8, (4, 4))]
)
def test_key_heads_are_repeated_no_more_than_they_must(heads, ranks, wanted):
    assert heads_per_rank(*heads, ranks) == wanted


@pytest.mark.long
def test_a_run_resumes_under_another_split_with_the_same_metrics(run, unbroken):
    split = ("trainer.context_parallel=2", "batch.tokens_per_micro_batch=64", "verify.at_start=true")
    assert run.train_on_ranks(2, *split, "trainer=ddp", fault=faults.Signal(3)) == [75, 75]
    assert "Check passed" in run.output()
    assert run.train_on_ranks(2, *split, "trainer=fsdp", "trainer.cpu_offload=true", fault=faults.Signal(7)) == [75, 75]
    assert run.train("trainer.cpu_offload=true") == 0
    assert_same_curve(run, unbroken)
    assert run.series("val/token_accuracy") == unbroken.series("val/token_accuracy")
    assert int(max(max(line["samples"]["tokens"]) for line in run.lines("samples.jsonl"))) > 64


@slow
@pytest.mark.parametrize(
    "words",
    [["trainer=fsdp"], ["trainer=hsdp", "trainer.shard_size=2"], ["trainer=fsdp", "model.compile=true"]],
    ids=" ".join,
)
def test_beside_data_parallelism(run, unbroken, words):
    assert run.train_on_ranks(4, "trainer.context_parallel=2", "verify.at_start=true", *words) == [0] * 4
    assert "failed" not in run.output()
    assert_same_curve(run, unbroken)


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.long), pytest.param(4, marks=slow)])
def test_a_hybrid_trains_as_on_one_rank(run, tmp_path, ranks):
    alone = run.at("alone", saved(tmp_path / "model", "qwen3_5_text"), "trainer.max_steps=5", GENTLE)
    split = alone.at("split", f"trainer.context_parallel={ranks}", "trainer=fsdp", "verify.at_start=true")
    assert (alone.train(), split.train_on_ranks(ranks, "model.gradient_checkpointing=true")) == (0, [0] * ranks)
    assert "failed" not in split.output()
    assert_same_curve(split, alone)


@slow
def test_experts_train_and_verify(run, tmp_path):
    alone = run.at("alone", saved(tmp_path / "model", "qwen3_moe"), "trainer.max_steps=3")
    split = alone.at("split", "trainer.context_parallel=2")
    assert (alone.train(), split.train_on_ranks(2)) == (0, [0, 0])
    for key in ("train/loss", "train/aux_loss", "train/grad_norm", "experts/max_load"):
        assert split.series(key) == pytest.approx(alone.series(key), rel=1e-5)
    check = Run(tmp_path / "check", split.words, "verify")
    assert check.train_on_ranks(2, "trainer.precision=bf16-mixed", "packing.share_prefixes=true") == [0, 0]


def test_what_cannot_be_split_is_refused_before_the_weights_load(run, tmp_path, monkeypatch, capsys):
    hybrid = saved(tmp_path / "model", "jamba")
    faults.no_weights(monkeypatch)
    assert run.train("trainer.context_parallel=2") == 2
    assert "does not divide the 1 rank" in capsys.readouterr().err
    assert run.train("batch.tokens_per_micro_batch=40") == 2
    assert "trainer.context_parallel=2" in capsys.readouterr().err
    assert run.train_on_ranks(2, hybrid, "trainer.context_parallel=2", fault=faults.no_weights) == [2, 2]
    assert "mixes tokens outside our attention" in run.output()


def test_profile_divides_the_activations(run):
    def activations(count):
        words = [*run.words, "trainer.devices=4", f"trainer.context_parallel={count}"]
        assert Run(run.folder, tuple(words), "profile").train() == 0
        profile = json.loads((run.folder / "profile.json").read_text())
        return profile["tokens_per_micro_batch"], profile["memory"]["parts_gib"]["activations"]

    (whole, one), (quarter, four) = activations(1), activations(4)
    assert (whole, quarter) == (128, 32)
    assert one / 4 < four < one / 3
