"""Hybrid models: packed convolutions and recurrences, against the untouched model on one sample at a time."""

import copy
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.bamba import modeling_bamba
from transformers.models.qwen3_5 import modeling_qwen3_5

from sft_app.config.model import LoraConfig
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.checks.probe import CRASH
from sft_app.model.mixers import finding, kernels, states, switch
from sft_app.model.patches.mixers import MixerKernels, PackedMixers
from sft_app.model.weights.lora import add_lora
from tests.families import tiny_family_model
from tests.helpers import WORDS, random_chats, tiny_tokenizer, write_jsonl
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step
from tests.training.support import assert_same_curve

SHARING = ["qwen3_5_text", "lfm2", "bamba"]


def choose(model, **options):
    return choose_path(model, np.arange(3, 300), longest=64, pack_length=128, share=True, **options)


def tree_samples():
    """Three levels, with branches shorter than a convolution reaches and a sample that ends at a fork."""
    first, second, other = (tokens for _, tokens, _ in random_samples([70, 9, 30], seed=1))
    rows = [first, [*first, 5], [*first, 6, 7], [*first, 6, 7, *second], [*first[:2], *second], other, other[:2]]
    return [(f"s:{n}", np.array(row), np.arange(len(row)) > 0) for n, row in enumerate(rows)]


@pytest.mark.parametrize("family", [*SHARING, "nemotron_h", pytest.param("kimi_linear", marks=pytest.mark.slow)])
def test_each_branch_starts_from_its_prefix_s_state(family):
    model, samples = tiny_family_model(family), tree_samples()
    wanted = reference_step(copy.deepcopy(model), samples)
    trained = packed_lm(model, gradient_checkpointing=True)
    assert max(errors(training_step(trained, packs_for("packed", samples, share=True)), wanted)) < 2e-5


@pytest.mark.long
@pytest.mark.parametrize("family", SHARING)
def test_ten_short_rows_under_one_long_prompt(family, run, tmp_path):
    tiny_family_model(family).save_pretrained(tmp_path / family)
    tiny_tokenizer().save_pretrained(tmp_path / family)
    data = write_jsonl(tmp_path / "ten.jsonl", random_chats(10, system=" ".join(WORDS * 24)))
    words = ("data.max_length=8192", "batch.tokens_per_step=8192", "data.val_fraction=0", "trainer.max_steps=2")
    shared = run.at("shared", f"model.name={tmp_path / family}", f"data.path={data}", *words)
    alone = shared.at("alone", "packing=pad", "batch.tokens_per_micro_batch=1024")
    assert shared.train("verify.at_start=true", "packing.require=true") == alone.train() == 0
    assert min(shared.series("packing/token_utilization")) > 4
    assert_same_curve(shared, alone)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_the_modeling_file_of_transformers_is_left_as_it_was(family, recompute):
    model = tiny_family_model(family)
    namespace = vars(sys.modules[type(model).__module__])
    before = dict(namespace)

    def changed():
        names = (before.keys() | namespace.keys()) - {"__warningregistry__"}
        return sorted(name for name in names if namespace.get(name) is not before.get(name))

    during = []
    mixer = finding.find_mixers(model)[0].module
    mixer.register_forward_pre_hook(lambda *_: during.append(changed()))
    trained = packed_lm(model, gradient_checkpointing=recompute)
    assert changed() == []
    training_step(trained, packs_for("packed", random_samples([20, 9])))
    assert changed() == []
    assert [finding.CONVOLUTION in names for names in during] == [True] * (1 + recompute)


def leaking_convolution(original, segments, *args, **kwargs):
    return original(*args, **kwargs)


def leaking_state(original, segments, *heads, **kwargs):
    return original(*heads, **kwargs)


@pytest.mark.parametrize("compare", [True, False])
@pytest.mark.parametrize(
    ("name", "leak"), [(finding.CONVOLUTION, leaking_convolution), (finding.DELTA_RULE, leaking_state)]
)
def test_a_planted_leak_is_caught_and_the_general_way_takes_over(monkeypatch, name, leak, compare):
    monkeypatch.setitem(switch._PACKED, name, leak)
    model, samples = tiny_family_model("qwen3_5_text"), random_samples([4, 9, 5])
    wanted = reference_step(copy.deepcopy(model), samples)
    trained = packed_lm(model)
    choice = choose(trained, compare=compare)
    assert (choice.mode, choice.can_share) == ("packed", False)
    assert "isolation" in choice.dropped[PackedMixers.name]
    assert max(errors(training_step(trained, packs_for("packed", samples)), wanted)) < 1e-5


def offer_kernels(monkeypatch, *, obey):
    """With the signatures of the real ones, and the model's own code on each sequence."""
    convolve, delta_rule = modeling_qwen3_5.causal_conv1d_fn, modeling_qwen3_5.torch_chunk_gated_delta_rule
    mamba2 = modeling_bamba.mamba2_chunk_scan

    def spans(seq_idx):
        counts = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        return list(pairwise(np.cumsum([0, *counts]) if obey else [0, seq_idx.shape[1]]))

    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
        assert x.stride(1) == 1
        return torch.cat([convolve(x[..., a:b], weight, bias, activation=activation) for a, b in spans(seq_idx)], -1)

    def chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None
    ):
        results = [
            delta_rule(
                *(t[:, a:b] for t in (q, k, v)),
                g=g[:, a:b],
                beta=beta[:, a:b],
                initial_state=None if initial_state is None else initial_state[n : n + 1],
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            for n, (a, b) in enumerate(pairwise(cu_seqlens.tolist()))
        ]
        outputs, last = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(last) if output_final_state else None

    def mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D=None, dt_bias=None, seq_idx=None, dt_softplus=False, dt_limit=(0.0, torch.inf)
    ):
        rest = {"chunk_size": chunk_size, "D": D, "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
        return torch.cat([mamba2(x[:, a:b], dt[:, a:b], A, B[:, a:b], C[:, a:b], **rest) for a, b in spans(seq_idx)], 1)

    monkeypatch.setattr(kernels, "runs_kernels", lambda _: True)
    for name, kernel in (
        (finding.CONVOLUTION, causal_conv1d_fn),
        (finding.DELTA_RULE, chunk_gated_delta_rule),
        (finding.MAMBA2, mamba_chunk_scan_combined),
    ):
        monkeypatch.setitem(sys.modules, kernels._KERNELS[name][0], SimpleNamespace(**{kernel.__name__: kernel}))


@pytest.mark.parametrize("obey", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_kernels_get_the_boundaries_and_are_dropped_if_they_ignore_them(monkeypatch, family, obey):
    model, samples = tiny_family_model(family), tree_samples()
    wanted = reference_step(copy.deepcopy(model), samples)
    offer_kernels(monkeypatch, obey=obey)
    trained = packed_lm(model)
    choice = choose(trained)
    assert (MixerKernels in trained.path.patches, choice.can_share) == (obey, True)
    assert list(choice.dropped) == ([] if obey else [MixerKernels.name])
    assert not any(reason.startswith(CRASH) for reason in choice.dropped.values())
    for share in (False, True):
        assert max(errors(training_step(trained, packs_for("packed", samples, share)), wanted)) < 2e-5


def test_a_branch_s_convolution_reads_its_ancestors():
    segments = SimpleNamespace(offsets=[0, 2, 3, 5], parents=[-1, 0, 1], on_device=torch.from_numpy)
    assert states._spread(segments, 2)[0].tolist() == [5, 5, 0, 1, 0, 1, 2, 1, 2, 3, 4]


@pytest.mark.parametrize("family", [*SHARING, "nemotron_h", "jamba", "mamba", "gpt_oss", "qwen3_5_moe_text"])
def test_every_default_adapter_gets_a_gradient(family):
    model = tiny_family_model(family)
    add_lora(model, LoraConfig(True, rank=2))
    adapters = {name: weight for name, weight in model.named_parameters() if "lora_B" in name}
    trained = packed_lm(model)
    for weight in adapters.values():
        weight.register_post_accumulate_grad_hook(lambda adapter: setattr(adapter, "moved", bool(adapter.grad.any())))
    training_step(trained, packs_for("packed", random_samples([20, 9])))
    assert [name for name, weight in adapters.items() if not getattr(weight, "moved", False)] == []
    assert any(".experts." in name for name in adapters) == any("experts" in name for name, _ in model.named_modules())


@pytest.mark.slow
def test_a_hybrid_trains_with_lora_and_recomputation_under_fsdp(run, tmp_path):
    tiny_family_model("qwen3_5_text").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    alone = run.at("alone", f"model.name={tmp_path / 'model'}", "lora=default", "trainer.max_steps=2")
    spread = alone.at("spread", "trainer=fsdp", "model.gradient_checkpointing=true", "packing.share_prefixes=true")
    assert alone.train() == 0
    assert spread.train_on_ranks(2, "verify.at_start=true") == [0, 0]
    assert_same_curve(spread, alone)
