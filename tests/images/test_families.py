"""A packed step on images equals the unmodified model and processor on one sample at a time."""

from types import SimpleNamespace

import pytest
import torch

from sft_app.model.attention import interface
from sft_app.model.patches import tower
from tests.helpers import read_jsonl
from tests.images import support
from tests.images.support import FAMILIES, assert_reference_step, saving_gradient

EXACT = ("packing.require=true", "packing.share_prefixes=true")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("train_vision", [pytest.param(False, marks=pytest.mark.long), True])
def test_one_rank(image_run, vision_model, image_file, monkeypatch, capsys, family, train_vision):
    run = image_run(family, *EXACT, f"model.train_vision={train_vision}")
    saving_gradient(run)(monkeypatch)
    assert run.train() == 0
    output = " ".join("".join(capsys.readouterr()).split())
    assert "failed the check" not in output
    assert "on a sample with an image" in output
    assert run.series("tokens/computed_per_step")[0] < run.series("tokens/per_step")[0]
    assert_reference_step(run, vision_model(family), image_file, train_vision=train_vision)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("train_vision", [False, True])
def test_fsdp(image_run, vision_model, image_file, family, train_vision):
    run = image_run(family, *EXACT, "trainer=fsdp", "export.check=false", f"model.train_vision={train_vision}")
    words = [f"model.gradient_checkpointing={train_vision}"]
    assert run.train_on_ranks(2, *words, fault=saving_gradient(run)) == [0, 0]
    assert_reference_step(run, vision_model(family), image_file, train_vision=train_vision)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_every_fast_path_passes_in_bf16(image_run, vision_model, image_file, capsys, family):
    run = image_run(family, *EXACT, "trainer.precision=bf16-mixed")
    assert run.train() == 0
    assert "failed the check" not in " ".join(capsys.readouterr().err.split())
    wanted = support.reference_step(vision_model(family), read_jsonl(image_file))[0]
    assert run.series("train/loss") == pytest.approx([wanted], rel=5e-3)


@pytest.mark.parametrize("family", ["llava", pytest.param("qwen2_5_vl", marks=pytest.mark.torchvision)])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_towers_faster_attention_is_used_only_if_it_is_right(image_run, monkeypatch, capsys, family, is_wrong):
    calls, products = [], torch.baddbmm

    def scores(*args, alpha, **options):
        calls.append(alpha)
        return products(*args, alpha=-9 * alpha if is_wrong else alpha, **options)

    monkeypatch.setattr(tower, "torch", SimpleNamespace(**vars(torch) | {"baddbmm": scores}))
    assert image_run(family, *EXACT, "trainer.precision=bf16-mixed").train() == 0
    assert any(calls)
    assert ("tower's attention failed the check" in " ".join(capsys.readouterr().err.split())) == is_wrong


@pytest.mark.parametrize(
    ("family", "plant"),
    [
        pytest.param("qwen2_5_vl", support.one_axis_positions, marks=pytest.mark.torchvision),
        pytest.param("qwen3_vl", support.one_axis_positions, marks=pytest.mark.torchvision),
        pytest.param("qwen3_5", support.one_axis_positions, marks=pytest.mark.torchvision),
        ("llava", support.swapped_images),
        ("gemma3", lambda patch: patch.setattr(interface, "find_spans", lambda *_: [])),
    ],
)
def test_a_planted_fault_is_caught_and_rows_are_exact(
    image_run, vision_model, image_file, monkeypatch, capsys, family, plant
):
    run = image_run(family, "export.check=false")
    plant(monkeypatch)
    saving_gradient(run)(monkeypatch)
    assert run.train() == 0
    output = " ".join(capsys.readouterr().err.split())
    assert "logits with images" in output
    assert "Falling back to one sample per row" in output
    assert_reference_step(run, vision_model(family), image_file, train_vision=False)
