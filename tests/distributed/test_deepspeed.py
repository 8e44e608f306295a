"""trainer=deepspeed changes where weights, gradients and state are, and nothing else."""

import signal

import pytest
import torch
from lightning import Callback

from sft_app import load_config
from sft_app.distributed import zero
from sft_app.distributed.parallelism import DeepSpeed
from sft_app.distributed.placement import Placement
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError
from tests.families import tiny_family_model
from tests.helpers import random_chats, write_jsonl
from tests.training import faults
from tests.training.support import GENTLE, Run, assert_same_curve, saved

pytestmark = pytest.mark.extras
STAGES = (1, 2, 3)
FIVE = "trainer.max_steps=5"


def under(stage):
    return "trainer=deepspeed", f"trainer.zero_stage={stage}", "verify.at_start=true"


@pytest.fixture(scope="module")
def alone(base_words, tmp_path_factory):
    """A rank has several micro-batches in a step, and the gradient is clipped."""
    words = (*base_words, FIVE, "batch.tokens_per_step=768", "batch.tokens_per_micro_batch=128")
    run = Run(tmp_path_factory.mktemp("alone") / "run", (*words, "optimizer.weight_decay=0.1"))
    assert run.train() == 0
    assert min(run.series("train/grad_norm")) > 1
    return run


def as_if_large(patch):
    """Tiny weights would all stay gathered, and fit into one bucket."""
    small = {"stage3_param_persistence_threshold": 100, "stage3_max_reuse_distance": 0}
    engine_config = zero.engine_config

    def with_small_limits(*arguments):
        config = engine_config(*arguments)
        config["zero_optimization"] |= small
        return config

    patch.setattr(zero, "BUCKET", 10_000)
    patch.setattr(zero, "engine_config", with_small_limits)


def assert_trains_like(alone, name, ranks, *words):
    run = alone.at(name, *words)
    assert run.train_on_ranks(ranks, fault=as_if_large) == [0] * ranks
    assert "Check passed" in run.output()
    assert "failed" not in run.output()
    assert_same_curve(run, alone)
    torch.testing.assert_close(run.weights(), alone.weights(), rtol=0, atol=2e-4)
    return run


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("stage", STAGES)
def test_five_steps_equal_those_of_one_process(alone, stage, ranks):
    assert_trains_like(alone, f"{stage}-{ranks}", ranks, *under(stage))


@pytest.mark.parametrize(("stage", "ranks"), [(1, 2), (2, 1), (3, 3)])
def test_offloaded(alone, stage, ranks):
    assert_trains_like(alone, f"offloaded-{stage}", ranks, *under(stage), "trainer.cpu_offload=true")


@pytest.mark.parametrize(
    ("stage", "family", "words"),
    [
        (1, "llama", []),
        (2, "llama", ["lora=default"]),
        (3, "llama", ["lora=default", "model.gradient_checkpointing=true"]),
        (3, "qwen3_moe", []),
        (2, "qwen3_5_text", ["model.gradient_checkpointing=true", GENTLE]),
    ],
    ids=str,
)
def test_adapters_experts_and_hybrids_on_shared_prefixes(run, tmp_path, stage, family, words):
    data = write_jsonl(tmp_path / "chats.jsonl", random_chats(100, system="the cat sleeps over a hill " * 8))
    sizes = ("batch.tokens_per_micro_batch=128", "batch.tokens_per_step=1024", "packing.share_prefixes=true")
    alone = run.at("alone", saved(tmp_path / "model", family), f"data.path={data}", FIVE, *sizes, *words)
    assert alone.train() == 0
    assert_trains_like(alone, "zero", 2, *under(stage))


def test_a_teacher_whose_head_is_tied(run, tmp_path):
    teacher = saved(tmp_path / "teacher", "llama", tie_word_embeddings=True).partition("=")[2]
    alone = run.at("alone", f"distill.teacher={teacher}", "trainer.max_steps=2")
    assert alone.train() == 0
    assert_trains_like(alone, "zero", 2, *under(3))


def test_beside_context_parallelism(alone):
    assert_trains_like(alone, "context", 2, *under(3), "trainer.context_parallel=2")


@pytest.mark.parametrize("stage", STAGES)
def test_bf16_follows_fp32(alone, stage):
    half = alone.at(f"half-{stage}", *under(stage), "trainer.precision=bf16-mixed")
    assert half.train_on_ranks(2) == [0, 0]
    assert "failed" not in half.output()
    for key, tolerance in (("train/loss", 2e-3), ("train/grad_norm", 1e-2)):
        assert half.series(key) == pytest.approx(alone.series(key), rel=tolerance)


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_run_moves_between_deepspeed_and_fsdp(run, unbroken, stage):
    run = run.at("moved", "checkpoint.every_steps=2")
    for ranks, words, step in ((2, under(stage), 3), (3, ["trainer=fsdp"], 5)):
        assert run.train_on_ranks(ranks, *words, fault=faults.Signal(step, signal.SIGKILL))[0] == -signal.SIGKILL
    assert run.train_on_ranks(2, *under(stage), fault=faults.Signal(7, rank=1)) == [75, 75]
    assert run.train_on_ranks(1, *under(stage)) == [0]
    assert "step-00000007" in run.output()
    assert_same_curve(run, unbroken)
    torch.testing.assert_close(run.weights(), unbroken.weights(), rtol=0, atol=2e-4)


@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16-mixed"), (2, "bf16-mixed"), (3, "32-true")])
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step(run, stage, precision):
    skips, words = run.at("skips", FIVE), (f"trainer.precision={precision}",)
    assert skips.train_on_ranks(2, "trainer=fsdp", *words, fault=faults.InfiniteGradient((2,), rank=1)) == [0, 0]
    engine = skips.at("zero", *under(stage))
    assert engine.train_on_ranks(2, *words, fault=faults.InfiniteGradient((2,), rank=1)) == [0, 0]
    assert engine.series("train/skipped") == [1]
    assert engine.series("step") == skips.series("step")
    assert engine.series("train/loss") == pytest.approx(skips.series("train/loss"), rel=1e-3)


def wrong_backward_pass(patch):
    from sft_app.model.patches.norm import _RmsNorm

    backward = _RmsNorm.backward
    patch.setattr(_RmsNorm, "backward", staticmethod(lambda ctx, grad: backward(ctx, 1.1 * grad)))


@pytest.mark.parametrize("stage", [2, 3])
def test_the_check_sees_the_engine_s_gradients(alone, stage):
    run = alone.at(f"faulty-{stage}", *under(stage))
    assert run.train_on_ranks(2, fault=wrong_backward_pass) == [0, 0]
    assert "The lean norms failed the check (gradient" in run.output()
    assert_same_curve(run, alone)


class Masking(Callback):
    def on_after_backward(self, trainer, module):
        module.zero_grad()


def test_experts_that_a_rank_may_skip_are_refused():
    model, ranks = tiny_family_model("llama"), Ranks(Placement("self"), torch.device("cpu"))
    model.config.num_experts = 4
    with pytest.raises(InputError, match="experts that are separate modules"):
        DeepSpeed(load_config(under(1)), ranks).require_usable(model)
    DeepSpeed(load_config(under(2)), ranks).require_usable(tiny_family_model("llama4_text"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["optimizer._target_=torch.optim.SGD"], "does not work with optimizer._target_=torch.optim.SGD"),
        (["lora=qlora"], "does not work with lora=qlora"),
        (["callbacks=ema"], "cannot keep an average"),
        (["callbacks.mask._target_=tests.distributed.test_deepspeed.Masking"], "no gradients to show Masking"),
        (["trainer.precision=16-mixed"], "cannot scale an fp16 loss"),
    ],
    ids=str,
)
def test_what_it_cannot_do_is_refused_before_the_weights_load(run, words, cause):
    assert run.train_on_ranks(1, *under(3), *words, fault=faults.no_weights) == [2]
    assert cause in " ".join(run.output().split())
