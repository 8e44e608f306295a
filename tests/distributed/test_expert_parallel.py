"""trainer.expert_parallel changes where the experts are, and nothing else."""

import json
import signal
from dataclasses import dataclass

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM

from sft_app.autotune.live_memory import LiveMemory
from sft_app.model.spread.exchange import Exchange
from sft_app.run import startup
from tests.helpers import random_chats, write_jsonl
from tests.training import faults
from tests.training.support import Run, assert_same_curve, saved

long, slow = pytest.mark.long, pytest.mark.slow
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {"qwen3_moe": {}, "qwen3_5_moe_text": HYBRID, "mixtral": {}, "gpt_oss": {}, "deepseek_v3": {}}
CHECKED = ("verify.at_start=true", "trainer.max_steps=5")


def on_one_rank(run, family, *words, **settings):
    model = saved(run.folder.with_name("model"), family, num_hidden_layers=2, **FAMILIES[family], **settings)
    alone = run.at("alone", model, "trainer.max_steps=5", *words)
    assert alone.train() == 0
    return alone


def assert_spread_run_equals(alone, ranks, *words):
    spread = alone.at("spread", *CHECKED, *words)
    assert spread.train_on_ranks(ranks) == [0] * ranks
    assert "failed" not in spread.output()
    assert_same_curve(spread, alone)
    for key in ("train/aux_loss", "experts/max_load"):
        assert spread.series(key) == pytest.approx(alone.series(key), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param(family, ranks, marks=slow if ranks == 4 else [] if family == "qwen3_moe" else long)
        for family in FAMILIES
        for ranks in (2, 4)
    ],
)
def test_five_steps_equal_those_of_one_rank(run, family, ranks):
    alone = on_one_rank(run, family, "model.gradient_checkpointing=true")
    assert_spread_run_equals(alone, ranks, f"trainer.expert_parallel={ranks}")


@pytest.mark.parametrize(
    ("family", "experts", "both", "spread"),
    [
        pytest.param("qwen3_moe", 4, [], ["trainer.context_parallel=2"], marks=long),
        pytest.param("gpt_oss", 4, ["lora=default"], [], marks=long),
        pytest.param("mixtral", 2, ["lora=default", "model.gradient_checkpointing=true"], [], marks=slow),
        pytest.param("gpt_oss", 2, [], [], marks=slow),
        pytest.param("qwen3_moe", 4, [], ["trainer=hsdp", "trainer.shard_size=2"], marks=slow),
        pytest.param("qwen3_moe", 4, [], ["trainer.cpu_offload=true", "model.offload_activations=true"], marks=slow),
    ],
    ids=str,
)
def test_beside_other_ways_to_divide_the_work(run, family, experts, both, spread):
    """Two ranks hold each expert. With two experts, they have to divide its rows."""
    alone = on_one_rank(run, family, *both, num_local_experts=experts)
    assert_spread_run_equals(alone, 4, "trainer.expert_parallel=2", *spread)


@long
def test_held_prefixes_and_a_rank_whose_experts_get_no_token(run, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", random_chats(100, system="the cat sleeps over a hill " * 8))
    model = tmp_path / "biased"
    saved(model, "gpt_oss", num_hidden_layers=2)
    biased = AutoModelForCausalLM.from_pretrained(model)
    biased.model.layers[0].mlp.router.bias.data[2:] = -100
    biased.save_pretrained(model)
    words = (f"data.path={data}", "packing.share_prefixes=true", "batch.tokens_per_micro_batch=128")
    alone = run.at("alone", f"model.name={model}", *words, "batch.tokens_per_step=1024", "trainer.max_steps=5")
    assert alone.train() == 0
    assert min(alone.series("experts/unused_fraction")) >= 0.25
    assert_spread_run_equals(alone, 2, "trainer.expert_parallel=2", "model.gradient_checkpointing=true")
    assert all(min(step["samples"]["micro_batch"]) for step in alone.at("spread").lines("samples.jsonl"))


@long
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_grouped_experts_of_half_precision_follow_fp32(run, family):
    alone = on_one_rank(run, family)
    half = alone.at("half", *CHECKED, "trainer.expert_parallel=2", "trainer.precision=bf16-mixed")
    assert half.train_on_ranks(2, "model.gradient_checkpointing=true") == [0, 0]
    assert "failed" not in half.output()
    for key, tolerance in (("train/loss", 5e-3), ("train/grad_norm", 5e-2)):
        assert half.series(key) == pytest.approx(alone.series(key), rel=tolerance)


@long
def test_a_killed_run_moves_between_spread_experts_and_plain_fsdp(run):
    alone = on_one_rank(run, "qwen3_moe", "trainer.max_steps=7", "checkpoint.every_steps=2")
    moved = alone.at("moved")
    for ranks, ways, step in ((4, 2, 3), (3, 1, 5)):
        words = ("trainer=fsdp", f"trainer.expert_parallel={ways}")
        assert moved.train_on_ranks(ranks, *words, fault=faults.Signal(step, signal.SIGKILL))[0] == -signal.SIGKILL
    assert moved.train_on_ranks(2, "trainer.expert_parallel=2") == [0, 0]
    assert "Resuming from" in moved.output()
    assert_same_curve(moved, alone)
    torch.testing.assert_close(moved.weights(), alone.weights(), rtol=0, atol=2e-4)


@pytest.mark.extras
def test_an_8_bit_optimizer_s_state_moves_between_spread_experts_and_fsdp(run, tmp_path):
    model = saved(tmp_path / "model", "qwen3_moe", num_hidden_layers=1, moe_intermediate_size=64)
    plain = run.at("plain", model, "optimizer=adamw_8bit", "trainer=fsdp", "trainer.max_steps=4")
    moved = plain.at("moved")
    assert plain.train_on_ranks(2) == [0, 0]
    assert moved.train_on_ranks(2, "trainer.expert_parallel=2", fault=faults.Signal(2)) == [75, 75]
    assert moved.train_on_ranks(2) == [0, 0]
    for key in ("train/loss", "train/grad_norm"):
        assert moved.series(key) == pytest.approx(plain.series(key), rel=1e-4)


@dataclass
class CountBytes:
    """Prints the most that the rank's tensors took while it loaded, and its experts' bytes in step 2."""

    def __call__(self, patch):
        build, found = startup.build_model, {}

        def counted_build(spec):
            with LiveMemory("cpu") as memory:
                model = build(spec)
            found["loading"] = memory.peak_bytes
            return model

        def count(optimizer, *_):
            experts = [weight for weight in optimizer.state if weight.ndim == 3]
            kinds = {"weights": experts, "gradients": [weight.grad for weight in experts]}
            kinds |= {name: [optimizer.state[weight][name] for weight in experts] for name in ("exp_avg", "exp_avg_sq")}
            held = {kind: sum(tensor.to_local().nbytes for tensor in tensors) for kind, tensors in kinds.items()}
            print("bytes", json.dumps(found | held), flush=True)

        patch.setattr(startup, "build_model", counted_build)
        register_optimizer_step_post_hook(count)


@long
def test_each_of_four_ranks_holds_a_quarter_of_the_experts(run, tmp_path):
    layers, experts, inner = 24, 8, 256
    model = saved(
        tmp_path / "model",
        "qwen3_moe",
        num_hidden_layers=layers,
        num_local_experts=experts,
        moe_intermediate_size=inner,
    )
    words = ("trainer.expert_parallel=4", "trainer.max_steps=1", "export.check=false", "data.val_fraction=0")
    assert run.train_on_ranks(4, model, *words, fault=CountBytes()) == [0] * 4
    whole = layers * experts * 3 * 64 * inner * 4
    for rank in range(4):
        found = json.loads(run.output(rank).rpartition("bytes ")[2].partition("\n")[0])
        assert whole / 4 < found.pop("loading") < whole / (2.7 if rank == 0 else 3.5)  # rank 0 reads a layer at a time
        assert set(found.values()) == {whole / 4}


def misdirect_tokens(patch):
    to_tokens = Exchange._to_tokens
    patch.setattr(Exchange, "_to_tokens", lambda self, rows: to_tokens(self, rows.roll(1, 0)))


def test_a_wrong_exchange_is_caught(run, tmp_path):
    words = (saved(tmp_path / "model", "qwen3_moe"), "trainer.expert_parallel=2")
    assert run.train_on_ranks(2, *words, fault=misdirect_tokens) == [1, 1]
    assert "experts' exchange: error" in run.output()


@pytest.mark.parametrize(
    ("family", "words", "cause"),
    [
        ("llama", [], "has no experts"),
        ("qwen3_moe", ["trainer.devices=3"], "2 does not divide the 3 rank"),
        ("qwen3_moe", ["trainer.expert_parallel=8"], "8 does not divide the 4 experts"),
        ("qwen3_moe", ["trainer.devices=6"], "do not divide evenly among the 3 ranks"),
        ("qwen3_moe", ["lora=qlora"], "4-bit experts"),
        ("qwen3_moe", ["trainer=ddp"], "needs FSDP"),
        ("qwen3_moe", ["trainer=deepspeed"], "needs FSDP"),
    ],
    ids=str,
)
def test_what_cannot_be_spread_is_refused_by_name(run, tmp_path, capsys, family, words, cause):
    model = saved(tmp_path / "model", family)
    profile = Run(run.folder, (*run.words, model, "trainer.devices=null", "trainer.expert_parallel=2"), "profile")
    assert profile.train(*words) == 2
    assert cause in " ".join(capsys.readouterr().err.split())


def test_one_rank_is_refused_before_the_weights_load(run, tmp_path, monkeypatch, capsys):
    model = saved(tmp_path / "model", "qwen3_moe")
    faults.no_weights(monkeypatch)
    assert run.train(model, "trainer.expert_parallel=2") == 2
    assert "does not divide the 1 rank" in capsys.readouterr().err
