"""Faults that short samples do not show are caught before step 1."""

import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sft_app import main
from sft_app.model.attention import portable
from sft_app.model.checks.gradients import take_gradient
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.mixers import states
from sft_app.model.patches import layers
from sft_app.model.patches.layers import LeanNorms
from sft_app.model.patches.mixers import PackedMixers
from tests.families import tiny_family_model
from tests.helpers import WORDS, read_jsonl, write_jsonl
from tests.large_scores import backend, offer
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step


def kernel_with(fault=lambda seen, **_: seen, finish=lambda out: out):
    """A fused kernel's interface. `fault` changes a segment's mask, by its rows and its columns."""

    def call(query, key, value, offsets, terms):
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        query, key, value = (t.transpose(0, 1)[None] for t in (query, key, value))
        parts = []
        for (a, b), (c, d) in zip(pairwise(offsets.queries.tolist()), pairwise(offsets.keys.tolist()), strict=True):
            row, column = torch.arange(d - c - (b - a), d - c)[:, None], torch.arange(d - c)
            window = terms.window or d
            seen = fault((column <= row) & (column > row - window), row=row, column=column, window=window)
            inputs = query[:, :, a:b], key[:, :, c:d], value[:, :, c:d]
            parts.append(finish(scaled_dot_product_attention(*inputs, seen, scale=terms.scale)))
        return torch.cat(parts, 2)[0].transpose(0, 1)

    return backend("planted", call)


def wrong_backward_above_128(out):
    return out + 0.2 * (out - out.detach()) * (out.shape[2] > 128)


def one_more_key(seen, row, column, window):
    return seen | (column == row - window) & (window > 128)


def one_key_less(seen, row, column, window):
    return seen & ~((column == row - window + 1) & (window > 128))


# The kernel, the model's window, and the shortest run in which the fault shows.
FAULTS = {
    "a scale above 128": (kernel_with(finish=lambda out: out * (1.05 if out.shape[2] > 128 else 1)), None, 129),
    "backward above 128": (kernel_with(finish=wrong_backward_above_128), None, 129),
    "the first key is lost": (
        kernel_with(lambda seen, row, column, **_: seen & ((row < 128) | (column > 0))),
        None,
        140,
    ),
    "a tile's edge": (kernel_with(lambda seen, row, column, **_: seen & ((row != 512) | (column != 511))), None, 513),
    "a later key": (kernel_with(lambda seen, row, column, **_: seen | (row == 255) & (column == 256)), None, 257),
    "a wider window": (kernel_with(one_more_key), 512, 520),
    "a narrower window": (kernel_with(one_key_less), 512, 520),
    "a wider window of 4096": (kernel_with(one_more_key), 4096, 4104),
}


def small_model(window=None, precision="bf16-mixed"):
    return packed_lm(tiny_family_model("mistral", sliding_window=window, head_dim=64, num_hidden_layers=1), precision)


def choose(model, longest, share=False, **options):
    return choose_path(model, np.arange(3, 300), longest=longest, pack_length=longest, share=share, **options)


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_is_dropped_in_a_run_that_reaches_its_fault(monkeypatch, fault):
    kernel, window, longest = FAULTS[fault]
    offer(monkeypatch, kernel)
    model = small_model(window)
    assert choose(model, 128, compare=False).dropped == {}
    choice = choose(model, longest, compare=False)
    assert (model.attention, list(choice.dropped)) == ("portable", ["planted"])
    assert f"at {longest:,} tokens" in choice.dropped["planted"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_sound_kernel_passes_at_full_length(monkeypatch, precision):
    offer(monkeypatch, kernel_with())
    model = small_model(512, precision)
    choice = choose(model, 700, share=True)
    assert (model.attention, choice.can_share, choice.dropped) == ("planted", True, {})


def test_a_fault_in_long_shared_prefixes_costs_only_the_sharing(monkeypatch):
    offer(monkeypatch, kernel_with(lambda seen, row, column, **_: seen & ((row[0] < 200) | (column > 0))))
    model = small_model()
    assert list(choose(model, 400, share=True).dropped) == ["sharing"]
    assert model.attention == "planted"


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_are_checked_at_full_length(monkeypatch, family):
    model, probabilities = packed_lm(tiny_family_model(family, num_hidden_layers=2)), portable._probabilities
    assert choose(model, 300, compare=False).dropped == {}

    def without_them(queries, keys, stack, terms, sinks):
        if stack.width > 256:
            terms, sinks = replace(terms, softcap=None), None
        return probabilities(queries, keys, stack, terms, sinks)

    monkeypatch.setattr(portable, "_probabilities", without_them)
    assert "kernel alone at 300 tokens" in choose(model, 300, compare=False).dropped["packed"]


def test_a_lean_layer_that_is_wrong_on_long_inputs_is_dropped(monkeypatch):
    norm = layers._norm
    monkeypatch.setattr(layers, "_norm", lambda *call: norm(*call) * (1.1 if call[-1].shape[1] > 128 else 1))
    assert list(choose(small_model(precision="32-true"), 200).dropped) == [LeanNorms.name]


def test_a_recurrence_that_loses_its_state_after_128_tokens_is_dropped(monkeypatch):
    scan_tree = states.scan_tree

    def forgetful(scan, *args, **kwargs):
        def in_chunks(call, parts, first):
            chunks = zip(*(part.split(128, dim=1) for part in parts), strict=True)
            return torch.cat([scan(call, list(chunk), first)[0] for chunk in chunks], dim=1), None

        return scan_tree(in_chunks, *args, **kwargs)

    monkeypatch.setattr(states, "scan_tree", forgetful)
    model = tiny_family_model("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    samples = random_samples([20, 200])
    wanted, trained = reference_step(copy.deepcopy(model), samples), packed_lm(model)
    assert list(choose(trained, 200).dropped) == [PackedMixers.name]
    assert max(errors(training_step(trained, packs_for("packed", samples)), wanted)) < 1e-4


def test_train_leaves_a_kernel_that_is_wrong_above_128_tokens(overrides, tmp_path, monkeypatch, capsys):
    rows = [{"text": " ".join(np.roll(WORDS, shift).tolist() * 12)} for shift in range(4)]
    words = [*overrides, f"data.path={write_jsonl(tmp_path / 'long.jsonl', rows)}", "data.max_length=256"]
    words += ["data.val_fraction=0", "trainer.max_steps=1"]
    assert main(["train", *words, f"run_dir={tmp_path / 'sound'}", "verify.at_start=false"]) == 0
    offer(monkeypatch, FAULTS["the first key is lost"][0])
    assert main(["train", *words]) == 0
    assert "planted failed the check" in capsys.readouterr().err
    found, wanted = (read_jsonl(tmp_path / name / "metrics.jsonl")[-1] for name in ("run", "sound"))
    assert found["train/grad_norm"] == pytest.approx(wanted["train/grad_norm"], rel=1e-6)


@pytest.mark.parametrize("error", ["everywhere", "of rank one", "in one row", "in one number"])
def test_sketches_are_as_far_apart_as_their_gradients(error):
    layer, generator = torch.nn.Linear(512, 300, bias=False), torch.Generator().manual_seed(1)
    right, noise = torch.randn(2, 300, 512, generator=generator)
    first_row = (torch.arange(300) == 0)[:, None]
    difference = {
        "everywhere": noise,
        "of rank one": noise[:, :1] * noise[:1],
        "in one row": noise * first_row.flip(0),
        "in one number": 1.0 * first_row * (torch.arange(512) == 3),
    }[error]
    sketches = []
    for gradient in (right, right + difference):
        layer.weight.grad = gradient
        sketches.append(take_gradient(layer))
    assert sketches[0].norm == pytest.approx(float(right.norm()))
    assert sketches[0].distance(sketches[1]) == pytest.approx(float(difference.norm()), rel=0.1)
