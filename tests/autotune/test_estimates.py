"""What `auto` picks for real shapes on named cards, and what `profile` says of it. No weights are made."""

import json
import tempfile
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.simulated_cuda.shapes import SHAPES
from sft_app import main
from sft_app.autotune.cards import CARDS, named_card
from sft_app.autotune.job import Settings, Workload
from sft_app.autotune.live_memory import LiveMemory
from sft_app.autotune.memory import estimate_memory
from sft_app.autotune.remedies import remedies
from sft_app.autotune.search import choose_settings, gib
from sft_app.config.compose import compose_config
from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.model.attention import portable
from sft_app.model.batch import PackedBatch
from sft_app.model.flops import card_peak
from sft_app.model.mixers import kernels
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.lora import add_lora
from sft_app.model.weights.trainable import Vocabulary, trainable_model
from sft_app.packing.assemble import pack_samples
from sft_app.profiling.forecast import estimated_job
from tests.families import tiny_family_model
from tests.helpers import tiny_tokenizer
from tests.reference import activation_bytes, packed_lm, random_samples


@cache
def empty_model(shape, lora, quantize=None):
    if quantize:
        with tempfile.TemporaryDirectory() as folder:
            AutoConfig.for_model(**SHAPES[shape]).save_pretrained(folder)
            config = compose_config(["lora=qlora", f"model.name={folder}"])
            return trainable_model(config, Vocabulary(), torch.bfloat16, empty=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]))
        if lora:
            add_lora(model, compose_config(["lora=default"]).lora)
    return model


def job_of(shape, words, steps=1000):
    sizes = ["data.max_length=2048", "batch.tokens_per_step=16384"]
    if "+experiment" in words:
        sizes = ["data.max_length=4096", f"batch.tokens_per_step={32768 if '_lora' in words else 262144}"]
    config = compose_config([*sizes, *words.split()])
    work = Workload(steps, config.batch.tokens_per_step, config.data.max_length, 0.65, 256)
    return estimated_job(config, empty_model(shape, config.lora.enabled, config.model.quantize), work)


def test_a_small_model_gets_large_micro_batches_and_stays_whole():
    settings = choose_settings(job_of("smollm2", "profile.gpu=H100 trainer.devices=2 batch.tokens_per_step=65536"))
    assert (settings.strategy, settings.recomputed_layers) == ("ddp", 0)
    assert settings.tokens_per_micro_batch >= 16384


def test_a_model_that_no_card_holds_is_sharded():
    job = job_of("qwen7b", "+experiment=code_7b_fsdp trainer=auto profile.gpu=H100 trainer.devices=8")
    settings = choose_settings(job)
    assert (settings.strategy, settings.recomputed_layers, settings.compile) == ("fsdp", 0, True)
    assert gib(job, settings) < 0.9 * 78 < gib(job, replace(settings, strategy="ddp"))


@pytest.mark.parametrize(("shape", "recipe"), [("moe30b", "code_moe"), ("moe235b", "code_moe_235b")])
def test_the_recipes_for_experts_spread_them_and_fit(shape, recipe):
    job = job_of(shape, f"+experiment={recipe} profile.gpu=H100")
    settings = choose_settings(job)
    assert settings.expert_ways == 8
    assert gib(job, settings) < 0.9 * 78


def test_experts_stay_whole_where_they_cannot_be_spread():
    words = "+experiment=code_moe profile.gpu=H100 trainer.num_nodes=2"
    for more in ("trainer.expert_parallel=1", "optimizer._target_=torchao.optim.AdamW8bit", "trainer=deepspeed"):
        assert choose_settings(job_of("moe30b", f"{words} {more}")).expert_ways == 1


def test_activations_are_offloaded_only_where_nothing_else_fits():
    def picked(length, more=""):
        job = job_of("qwen7b", f"lora=default profile.gpu=L40S data.max_length={length} {more}")
        return choose_settings(job).offload_activations, gib(job, choose_settings(job)) <= 0.9 * 44

    assert picked(32768) == (False, True)
    assert picked(65536) == (True, True)
    assert picked(65536, "model.offload_activations=false") == (False, False)


def test_each_stage_of_zero_needs_less_memory():
    jobs = [job_of("qwen7b", f"trainer=deepspeed trainer.zero_stage={n} trainer.devices=8") for n in (1, 2, 3)]
    first, second, third = (gib(job, Settings("deepspeed", 2048, 28)) for job in jobs)
    weights = 7.6e9 / 2**30
    assert first - second == pytest.approx((6 - 4 / 8) * weights, rel=0.02)  # whole gradients, in bf16 and in fp32
    assert 0.3 * weights < second - third < 2 * weights


def test_no_more_layers_are_recomputed_than_memory_calls_for():
    job = job_of("qwen7b", "+experiment=code_7b_lora profile.gpu=RTX4090")
    settings = choose_settings(job)
    assert 0 < settings.recomputed_layers < 28
    fewer = replace(settings, recomputed_layers=settings.recomputed_layers - 1)
    assert gib(job, settings) <= 0.9 * 23 < gib(job, fewer)


def test_a_short_run_is_not_compiled():
    words = "+experiment=code_7b_lora profile.gpu=H100"
    assert [choose_settings(job_of("qwen7b", words, steps)).compile for steps in (10, 1000)] == [False, True]


def test_what_the_user_set_is_kept():
    words = "batch.tokens_per_micro_batch=3000 model.gradient_checkpointing=true model.compile=false trainer=hsdp"
    settings = choose_settings(job_of("smollm2", f"{words} profile.gpu=H100 trainer.devices=2 trainer.num_nodes=2"))
    assert replace(settings, keep_gathered=False) == Settings("hsdp", 3000, 30, False, False)


@pytest.mark.parametrize(
    ("words", "first"),
    [
        ("trainer.devices=1", "trainer=fsdp trainer.devices=2"),
        ("trainer=ddp trainer.devices=8", "trainer=fsdp:"),
        ("trainer.devices=8 batch.tokens_per_step=9999999 batch.tokens_per_micro_batch=999999", "batch.tokens_per_mi"),
        ("lora=default trainer.memory_limit_gib=12", "trainer.memory_limit_gib="),
    ],
)
def test_the_smallest_change_comes_first_and_every_change_fits(words, first):
    words = f"profile.gpu=H100 {words}"
    job = job_of("qwen7b", words)
    assert gib(job, choose_settings(job)) > job.limit_gib
    changes = list(remedies(job))
    assert changes[0].startswith(first)
    for change in changes:
        changed = job_of("qwen7b", f"{words} {change.partition(':')[0]}")
        assert gib(changed, choose_settings(changed)) <= 0.9 * changed.limit_gib, change


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_memory_estimate_is_near_what_autograd_keeps(tiny_model, monkeypatch, precision, lean):
    monkeypatch.setattr(portable, "KEPT_WEIGHTS", 0)  # like the GPU kernels, which the estimate is for
    model = load_model(ModelConfig(str(tiny_model)), dtype=torch.float32)
    weights = sum(weight.nbytes for weight in model.parameters())
    activations = activation_bytes(packed_lm(model, precision, lean_layers=lean), [128])
    words = [f"trainer.precision={precision}", f"model.lean_layers={lean}", "trainer.devices=2", "trainer.num_nodes=4"]
    job = estimated_job(compose_config(words), model, Workload(1, 128, 128))

    def parts(strategy, recomputed=0):
        estimate = estimate_memory(job, Settings(strategy, 128, recomputed))
        return {name: size * 2**30 for name, size in estimate.parts_gib.items()}

    whole = parts("ddp")
    assert (whole["weights"], whole["gradients"], whole["optimizer state"]) == (weights, weights, 2 * weights)
    assert whole["activations"] == pytest.approx(activations, rel=0.2)
    assert parts("fsdp")["optimizer state"] == 2 * weights / 8
    assert parts("hsdp")["optimizer state"] == 2 * weights / 2
    assert parts("ddp", 2)["activations"] < 0.7 * whole["activations"]


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "jamba"])
def test_the_memory_estimate_of_a_hybrid_is_near_its_real_peak(monkeypatch, family):
    monkeypatch.setattr(portable, "KEPT_WEIGHTS", 0)
    model = tiny_family_model(family)
    job = estimated_job(compose_config(["trainer.precision=32-true"]), model, Workload(1, 512, 128))
    parts = estimate_memory(job, Settings("ddp", 512)).parts_gib
    estimated = (sum(parts.values()) - parts["weights"] - parts["optimizer state"]) * 2**30
    packed = packed_lm(model, "32-true")
    with LiveMemory("cpu") as memory:
        packed(PackedBatch.from_arrays(pack_samples(random_samples([128] * 4)))).total.backward()
    assert 0.85 < estimated / memory.peak_bytes < 1.5


def test_a_hybrid_without_its_kernels_gets_leaner_settings(monkeypatch):
    words = "+experiment=code_hybrid profile.gpu=H100 trainer.devices=8 batch.tokens_per_micro_batch=8192"
    monkeypatch.setattr(kernels, "installed_kernel", lambda name: None)
    assert choose_settings(job_of("hybrid4b", words)).recomputed_layers > 0
    monkeypatch.setattr(kernels, "installed_kernel", lambda name: print)
    assert choose_settings(job_of("hybrid4b", words)).recomputed_layers == 0


def test_a_card_has_one_peak_rate_for_estimates_and_for_mfu():
    known = {card.name: card.teraflops * 1e12 for card in CARDS if card_peak(card.name)}
    assert len(known) > 10
    assert known == {name: card_peak(name) for name in known}


@pytest.mark.parametrize(
    ("name", "card"),
    [("h100", "H100"), ("NVIDIA H100 80GB HBM3", "H100"), ("A100-SXM4-40GB", "A100 40GB"), ("rtx4090", "RTX 4090")],
)
def test_a_card_is_known_by_its_usual_names(name, card):
    assert named_card(name).name == card


@pytest.mark.parametrize("name", ["H100-NLV", "H1000", "A100-20GB"])
def test_a_card_that_only_resembles_a_known_one_is_refused(name):
    with pytest.raises(InputError, match="Use one of: B200"):
        named_card(name)


def test_profile_tells_fit_time_and_cost_from_a_config_alone(overrides, tmp_path, capsys):
    AutoConfig.for_model(**SHAPES["qwen7b"]).save_pretrained(tmp_path / "7b")
    tiny_tokenizer().save_pretrained(tmp_path / "7b")
    words = [*overrides, f"model.name={tmp_path / '7b'}", "trainer.precision=auto", "profile.gpu=H100"]

    def forecast(*more):
        assert main(["profile", *words, *more]) == 0
        printed = " ".join(capsys.readouterr().out.split())
        return json.loads((tmp_path / "run" / "profile.json").read_text())["forecast"], printed

    found, printed = forecast("trainer.devices=8", "profile.price_per_hour=2.5")
    assert (found["fits"], found["settings"]["strategy"]) == ("yes", "fsdp")
    assert 0 < found["hours"][0] < found["hours"][1]
    assert found["cost"] == pytest.approx([8 * 2.5 * hours for hours in found["hours"]])
    assert "Estimates for 8 × H100, not measurements: it fits" in printed
    assert "Estimates for 8 × H100" in (tmp_path / "run" / "profile.html").read_text()

    found, printed = forecast("trainer.devices=1")
    assert (found["fits"], found["hours"], found["cost"]) == ("no", None, None)
    assert "It fits with trainer=fsdp trainer.devices=2" in printed
