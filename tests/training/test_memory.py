"""The trial before step 1 needs what the run needs, and the comparison with the stock model no more."""

import json

import pytest
import torch

from sft_app.autotune.live_memory import LiveMemory
from sft_app.config.model import LoraConfig
from sft_app.model.attention import eager
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.compare import judge, make_reference
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.losses import chunking
from sft_app.model.weights.lora import add_lora
from sft_app.packing.assemble import pack_samples
from sft_app.packing.step import Sample
from tests import large_scores
from tests.families import tiny_family_model
from tests.helpers import WORDS, save_tiny_model, tiny_tokenizer, write_jsonl
from tests.live_memory import RecordPeaks
from tests.reference import packed_lm, random_samples
from tests.training.support import Run


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its weights outweigh its activations, as a large model's do."""
    return save_tiny_model(tmp_path_factory.mktemp("wide"), hidden_size=128, intermediate_size=256, num_hidden_layers=4)


def peaks(run, ranks, *words, fault=RecordPeaks):
    record = fault(run.folder.with_name("peaks.json"))
    assert run.train_on_ranks(ranks, "data.val_fraction=0", *words, fault=record) == [0] * ranks
    return record.read()


@pytest.mark.long
def test_the_trial_peaks_as_the_run_does_under_ddp_and_a_resume_needs_no_more(overrides, wide_model, tmp_path):
    words = ("trainer.precision=bf16-mixed", "model.gradient_checkpointing=true", "data.max_length=96")
    run = Run(tmp_path / "run", (*overrides, f"model.name={wide_model}", *words))
    trial, steps = peaks(run, 2, "trainer.max_steps=2")
    assert 0.96 < steps / trial < 1.01  # the trial has a target everywhere, so its last layer skips nothing
    _, resumed = peaks(run, 2, "trainer.max_steps=3", "verify.at_start=false")
    assert resumed < 1.01 * trial


@pytest.mark.long
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_comparison_needs_no_more_than_steps_with_a_small_optimizer(overrides, tmp_path, precision):
    """SGD keeps no state, so what holds for it holds for 8-bit AdamW."""
    model = save_tiny_model(tmp_path / "wider", hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    words = (f"model.name={model}", f"trainer.precision={precision}", "optimizer._target_=torch.optim.SGD")
    run = Run(tmp_path / "run", (*overrides, *words, "batch.tokens_per_step=256", "model.gradient_checkpointing=true"))
    _, steps = peaks(run, 1, "trainer.max_steps=1", "optimizer.lr=1e-3")
    assert max(json.loads((tmp_path / "peaks.json").read_text())["comparison"]) <= steps


def test_the_kernel_alone_needs_less_than_training_on_a_long_sample():
    model = packed_lm(tiny_family_model("llama", num_hidden_layers=1), gradient_checkpointing=True)
    with LiveMemory("cpu") as memory:
        model(PackedBatch.from_arrays(pack_samples(random_samples([3000])))).total.backward()
        model.zero_grad()
        training, memory.peak_bytes = memory.peak_bytes, memory.live_bytes
        choice = choose_path(model, torch.arange(3, 300).numpy(), longest=3000, pack_length=3000, share=False)
    assert choice.dropped == {}
    assert memory.peak_bytes <= training


class WithFusedKernel(RecordPeaks):
    def __call__(self, patch):
        large_scores.offer(patch, large_scores.FUSED)
        super().__call__(patch)


def test_the_trial_covers_a_shared_prefix_that_is_supervised(overrides, tmp_path):
    rows = [{"prompt": "Sing.", "response": "the red cat runs over the hill " * 8 + str(n)} for n in range(40)]
    words = (f"data.path={write_jsonl(tmp_path / 'shared.jsonl', rows)}", "batch.tokens_per_step=1200")
    run = Run(tmp_path / "run", (*overrides, *words, "packing.share_prefixes=true"))
    trial, steps = peaks(run, 1, "trainer.max_steps=2", fault=WithFusedKernel)
    assert min(run.series("packing/token_utilization")) > 5
    assert 0.8 < steps / trial < 1.01


def test_the_trial_covers_the_states_that_a_hybrid_keeps_for_many_short_samples(overrides, tmp_path):
    model = tiny_family_model("qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "hybrid")
    rows = [{"text": f"{first} {second}"} for first in WORDS[:12] for second in WORDS[:12]]
    path = write_jsonl(tmp_path / "short.jsonl", [*rows, {"text": " ".join(WORDS * 9)[:400]}])
    words = (f"model.name={tmp_path / 'hybrid'}", f"data.path={path}", "packing.share_prefixes=false")
    run = Run(tmp_path / "run", (*overrides, *words, "batch.tokens_per_step=256", "data.max_length=256"))
    trial, steps = peaks(run, 1, "trainer.max_steps=2")
    assert 0.8 < steps / trial < 1.01


@pytest.mark.parametrize("checkpointing", [False, True])
def test_comparing_a_long_sample_needs_about_what_training_on_it_does(monkeypatch, checkpointing):
    """With the blocks and chunks as small, beside this model, as the real ones are beside a 7B model."""
    monkeypatch.setattr(eager, "BLOCK_SCORES", 2**16)
    monkeypatch.setattr(chunking, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunking, "MIN_CHUNK_ROWS", 32)
    base = tiny_family_model("llama", vocab_size=4096, intermediate_size=512, num_hidden_layers=2)
    add_lora(base, LoraConfig(rank=2))
    model = packed_lm(base, gradient_checkpointing=checkpointing)
    choose_path(model, torch.arange(3, 300).numpy(), longest=768, pack_length=768, share=False, compare=False)
    samples = [Sample(*sample) for sample in random_samples([768])]
    pack = pack_samples(samples)
    monkeypatch.setattr("sft_app.model.checks.replay._LOGIT_COLUMNS", 16)
    with LiveMemory("cpu") as memory:
        model(PackedBatch.from_arrays(pack)).total.backward()
        model.zero_grad()
        training, memory.peak_bytes = memory.peak_bytes, memory.live_bytes
        verdict = judge(model, [pack], make_reference(model, samples), "")
        comparing = memory.peak_bytes
    assert verdict.failure is None
    assert comparing < 1.3 * training
