"""The reference step on chats with images, and what ranks do to themselves to be compared with it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from qualify import vision_models
from sft_app.model.vision import ImageEncoder
from sft_app.run import step
from tests.helpers import read_jsonl

FAMILIES = [
    pytest.param(family, marks=[pytest.mark.torchvision] * (family in vision_models.NEED_TORCHVISION))
    for family in vision_models.FAMILIES
]


def reference_step(folder, chats):
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    loss = vision_models.losses_alone(model, AutoProcessor.from_pretrained(folder), chats).mean()
    loss.backward()
    weights = model.named_parameters()
    return loss.item(), {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights}


def saving_gradient(run):
    return partial(_save_gradient, run.folder.with_name("gradient.pt"))


def _save_gradient(path, monkeypatch):
    fill = step.fill_missing_gradients

    def save(model):
        trained = fill(model)
        found = {name: weight.grad for name, weight in model.model.named_parameters() if weight.requires_grad}
        whole = {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in found.items()}
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            torch.save(whole, path)
        return trained

    monkeypatch.setattr(step, "fill_missing_gradients", save)


def assert_reference_step(run, folder, image_file, *, train_vision):
    """Compares the text model's gradient and the tower's separately, since one is far larger."""
    chats = read_jsonl(image_file)
    ids = run.lines("samples.jsonl")[0]["samples"]["id"]
    loss, wanted = reference_step(folder, [chats[int(name.partition(":")[2]) - 1] for name in ids])
    found = torch.load(run.folder.with_name("gradient.pt"))
    assert run.series("train/loss")[0] == pytest.approx(loss, rel=1e-5)
    text = [name for name in wanted if any(part in name for part in ("language_model", "text_model", "lm_head"))]
    groups = [text, *[[name for name in wanted if name not in text]] * train_vision]
    assert set(found) == {name for names in groups for name in names}
    for names in groups:
        ours, theirs = (torch.cat([side[name].flatten() for name in names]).double() for side in (found, wanted))
        assert (ours - theirs).norm() / theirs.norm() < 1e-5


def one_axis_positions(monkeypatch):
    monkeypatch.setattr(ImageEncoder, "_positions", lambda _, arrays, inputs: torch.tensor(arrays.position_ids))


def swapped_images(monkeypatch):
    """Reverses a pack's images, so that each count of tokens still adds up."""
    encode = ImageEncoder.encode

    def swap(encoder, arrays, *, is_packed):
        files = [image.file for image in arrays.images]
        files = files[1:] + files[:1] if is_packed else files
        images = tuple(image._replace(file=file) for image, file in zip(arrays.images, files, strict=True))
        return encode(encoder, replace(arrays, images=images), is_packed=is_packed)

    monkeypatch.setattr(ImageEncoder, "encode", swap)
