"""The training path against the reference model on one sample at a time."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from sft_app.model.batch import PackedBatch
from sft_app.model.losses import chunking
from sft_app.packing.assemble import pack_samples
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step

SAMPLES = random_samples([37, 2, 150, 12, 101, 64], prefix=10)


@pytest.fixture(scope="module")
def llama():
    model = tiny_family_model("llama")
    return model, reference_step(copy.deepcopy(model), SAMPLES)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("layout", [{}, {"padded": True}, {"share_prefixes": True}], ids=["bfd", "pad", "shared"])
@pytest.mark.parametrize("per_micro_batch", [1, 4, 6])
def test_a_step_equals_the_reference_model(llama, per_micro_batch, layout, checkpointing):
    model, reference = llama
    packs = [pack_samples(SAMPLES[i : i + per_micro_batch], **layout) for i in range(0, len(SAMPLES), per_micro_batch)]
    trained = packed_lm(copy.deepcopy(model), gradient_checkpointing=checkpointing)
    assert max(errors(training_step(trained, packs), reference)) < 1e-5


def test_the_same_comparison_fails_without_boundaries(llama):
    model, reference = llama
    pack = pack_samples(SAMPLES)
    length = len(pack.input_ids)
    leaky = replace(pack, cu_seqlens=np.int32([0, length]), max_seqlen=length, parents=np.int32([-1]))
    loss_error, gradient_error = errors(training_step(packed_lm(copy.deepcopy(model)), [leaky]), reference)
    assert loss_error > 1e-4
    assert gradient_error > 0.1


def test_gradient_checkpointing_really_runs_the_layers_again(llama):
    model, runs = packed_lm(copy.deepcopy(llama[0]), gradient_checkpointing=True), []
    model.model.model.layers[0].self_attn.register_forward_hook(lambda *_: runs.append(1))
    training_step(model, [pack_samples(SAMPLES)])
    assert len(runs) == 2


def random_tree(rng):
    """Samples that go on from a random part of an earlier one, and so include copies and prefixes of each other."""
    rows = [rng.integers(3, 300, rng.integers(2, 130))]
    for _ in range(rng.integers(2, 12)):
        base = rows[rng.integers(len(rows))]
        kept = base[: rng.choice([0, len(base), rng.integers(len(base) + 1)])]
        rows.append(np.concatenate([kept, rng.integers(3, 300, rng.integers(0 if len(kept) > 1 else 2, 40))]))
    masks = [(rng.random(len(row)) < 0.5) | (np.arange(len(row)) == len(row) - 1) for row in rows]
    return [(f"s:{number}", row, mask) for number, (row, mask) in enumerate(zip(rows, masks, strict=True))]


@pytest.mark.parametrize("seed", range(24))
def test_random_prefix_trees_equal_the_reference_model(seed):
    samples = random_tree(np.random.default_rng(seed))
    family = ["llama", "mistral", "gpt2", "mixtral"][seed % 4]
    model = tiny_family_model(family, **({"sliding_window": 4 + seed * 3} if family == "mistral" else {}))
    reference = reference_step(copy.deepcopy(model), samples)
    trained = packed_lm(model, gradient_checkpointing=seed % 3 == 0)
    assert max(errors(training_step(trained, packs_for("packed", samples, share=True)), reference)) < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        ("qwen2_moe", {"sliding_window": 4}),  # only the mask has its window
        ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}),
        ("gpt_oss", {}),  # sinks
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
        ("phi", {}),  # a bias in the head
        ("llama", {"tie_word_embeddings": True}),
        ("mixtral", {"router_aux_loss_coef": 1.0}),
        ("gemma3", {}),  # inside a multimodal model
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_features_of_attention_and_heads(family, settings, padded, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunking, "MIN_CHUNK_ROWS", 7)
    samples = random_samples([12, 30, 5])
    model = tiny_family_model(family, **settings)
    reference = reference_step(copy.deepcopy(model), samples)
    assert max(errors(training_step(packed_lm(model), [pack_samples(samples, padded=padded)]), reference)) < 1e-5


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 0.03)])
def test_the_loss_is_right_in_blocks_and_where_a_targets_probability_underflows(monkeypatch, precision, tolerance):
    monkeypatch.setattr(chunking, "CPU_BLOCK", 2000)
    monkeypatch.setattr(chunking, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunking, "MIN_CHUNK_ROWS", 50)
    model = tiny_family_model("phi")
    model.lm_head.bias.data[:150] = -200
    reference = reference_step(copy.deepcopy(model), SAMPLES)
    assert reference[0] > 50
    assert max(errors(training_step(packed_lm(model, precision), [pack_samples(SAMPLES)]), reference)) < tolerance


def test_a_head_that_is_not_a_plain_linear_layer_runs_its_own_code(llama):
    class Doubled(nn.Linear):
        def forward(self, hidden):
            return 2 * super().forward(hidden)

    model = copy.deepcopy(llama[0])
    model.lm_head.__class__ = Doubled
    reference = reference_step(copy.deepcopy(model), SAMPLES)
    assert max(errors(training_step(packed_lm(model), [pack_samples(SAMPLES)]), reference)) < 1e-5


@pytest.mark.parametrize("mode", ["packed", "rows", "single"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_filler_gives_every_weight_a_gradient_of_zero(family, mode):
    model = packed_lm(tiny_family_model(family))
    model.switch.use(model.switch.paths(mode)[0])
    model(PackedBatch.from_arrays(pack_samples([]))).total.backward()
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


def test_sample_losses_and_accuracy_match_the_reference_logits(llama):
    reference = llama[0]
    with torch.no_grad():
        samples = [(name, tokens.copy(), mask) for name, tokens, mask in SAMPLES]
        for _, tokens, _ in samples:  # one right answer each, at least
            tokens[-1] = reference(torch.tensor(tokens[:-1])[None]).logits[0, -1].argmax()
        result = packed_lm(copy.deepcopy(reference))(PackedBatch.from_arrays(pack_samples(samples)), accuracy=True)
        pairs = [
            (reference(torch.tensor(ids)[None]).logits[0, :-1][mask[1:]], torch.tensor(ids[mask]))
            for _, ids, mask in samples
        ]
    wanted = [nn.functional.cross_entropy(logits, targets, reduction="sum") for logits, targets in pairs]
    torch.testing.assert_close(result.sample_losses, torch.stack(wanted))
    assert result.correct == sum((logits.argmax(-1) == targets).sum() for logits, targets in pairs) >= len(samples)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_mixed_precision_over_several_micro_batches_stays_near_fp32(llama, precision, checkpointing):
    model = packed_lm(copy.deepcopy(llama[0]), precision, gradient_checkpointing=checkpointing)
    loss_error, gradient_error = errors(training_step(model, packs_for("single", SAMPLES)), llama[1])
    assert loss_error < 1e-3
    assert 1e-4 < gradient_error < 0.03
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
