"""Every command on a run with images."""

import io
import json
import shutil

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from qualify.vision_models import image_chats, losses_alone
from sft_app import main
from sft_app.console import printable
from sft_app.export import settings_files
from tests.helpers import read_jsonl, write_jsonl
from tests.images.support import assert_reference_step, saving_gradient
from tests.training.support import assert_identical

SHORT = ("verify.at_start=false", "batch.tokens_per_step=256", "trainer.max_steps=4")
SMALLER = "model.processor_args.size={longest_edge:16}"


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def plain_answer(folder, messages, limit):
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    images = [Image.open(part["path"]) for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(written).removesuffix("<|im_end|>")


@pytest.mark.parametrize("family", ["idefics3", pytest.param("qwen2_5_vl", marks=pytest.mark.torchvision)])
def test_the_export_answers_as_evaluate_and_chat_do(image_run, image_file, capsys, monkeypatch, family):
    smaller = SMALLER if family == "idefics3" else "model.processor_args.max_pixels=512"
    run, chats = image_run(family, *SHORT, smaller), read_jsonl(image_file)
    assert run.train("logger.report=true", "logger.generations=12") == 0
    page = (run.folder / "report.html").read_text()
    assert page.count('src="data:image/jpeg') > 8
    assert "<mark>" in page

    export, where = run.folder / "export", f"run_dir={run.folder}"
    assert main(["evaluate", where, f"data.path={image_file}", "evaluate.max_new_tokens=5"]) == 0
    result = json.loads((run.folder / "evaluation.json").read_text())
    model, processor = AutoModelForImageTextToText.from_pretrained(export), AutoProcessor.from_pretrained(export)
    wanted = losses_alone(model, processor, chats).mean().item()
    assert result["models"]["tuned"]["overall"]["loss"] == pytest.approx(wanted, rel=1e-5)
    answers = [row["answers"]["tuned"]["text"] for row in result["generations"][:6]]
    assert answers == [plain_answer(export, chat["messages"][:-1], 5) for chat in chats[:6]]

    image, question = chats[1]["messages"][0]["content"]
    lines = f"/image {image['path']}\n{question['text']}\n/reset\n{question['text']}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    capsys.readouterr()
    assert main(["chat", where, "chat.max_new_tokens=5", "chat.temperature=0"]) == 0
    output = said(capsys)
    for parts in ([image, question], [question]):
        assert " ".join(printable(plain_answer(export, [{"role": "user", "content": parts}], 5)).split()) in output

    assert main(["trace", where, "sample=data:2"]) == 0
    assert image["path"] in said(capsys)


def test_an_export_with_another_resolution_fails_its_check(image_run, monkeypatch, capsys):
    monkeypatch.setattr(settings_files, "split_arguments", lambda *_: ({}, {}))
    assert image_run("idefics3", *SHORT, SMALLER).train() == 1
    assert "its processor gives an image other tokens" in said(capsys)


def test_preview_profile_and_verify(image_run, capsys):
    words = image_run("idefics3", "packing.share_prefixes=true").argv()[1:]
    assert main(["preview", *words]) == 0
    assert "pixels, as" in said(capsys)
    assert main(["verify", *words, "verify.packs=1"]) == 0
    assert main(["profile", *words]) == 0
    folder = image_run("idefics3").folder
    profile = json.loads((folder / "profile.json").read_text())
    assert profile["images"]["images"] == 14
    assert profile["memory"]["parts_gib"]["vision tower"] > 0
    lower = profile["images"]["lower_resolutions"][0]
    assert main(["profile", *words, lower["override"].replace("'", "")]) == 0
    tokens = json.loads((folder / "profile.json").read_text())["groups"]["overall"]["all"]["tokens"]
    assert tokens == pytest.approx(lower["tokens"], rel=0.1)
    assert lower["tokens_saved"] > 0.2


def test_a_resume_is_exact_and_notices_a_changed_image(image_run, tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    chats = image_chats(folder, 12)
    words = (*SHORT, f"data.path={write_jsonl(folder / 'chats.jsonl', chats)}", "checkpoint.every_steps=2")
    unbroken = image_run("llava", *words, "model.train_vision=true")
    assert unbroken.train() == 0
    run = unbroken.at("resumed")
    shutil.copytree(unbroken.folder, run.folder, ignore=shutil.ignore_patterns("export", "step-00000004"))

    first, second = sorted(folder.glob("*.png"))[:2]
    before = first.read_bytes()
    shutil.copyfile(second, first)
    assert run.train() == 2
    output = said(capsys)
    assert first.name in output
    assert "images: was" in output
    first.write_bytes(before)
    assert run.train() == 0
    assert_identical(run, unbroken)


def test_an_image_that_changes_during_a_run_stops_it(image_run, tmp_path, monkeypatch, capsys):
    from sft_app.run.run import Run

    path, start = write_jsonl(tmp_path / "chats.jsonl", image_chats(tmp_path, 12)), Run.build

    def build(run):
        start(run)
        for file in tmp_path.glob("*.png"):
            Image.new("RGB", Image.open(file).size).save(file)

    monkeypatch.setattr(Run, "build", build)
    assert image_run("llava", *SHORT, f"data.path={path}").train() != 0
    assert ".png has changed" in said(capsys)


@pytest.mark.parametrize("lora", ["default", pytest.param("qlora", marks=pytest.mark.long)])
@pytest.mark.parametrize("train_vision", [False, True])
def test_adapters(image_run, vision_model, image_file, lora, train_vision):
    run = image_run("llava", f"lora={lora}", f"model.train_vision={train_vision}", "export.merge_lora=false")
    assert run.train("model.gradient_checkpointing=true", "packing.require=true", "trainer.max_steps=2") == 0
    base = AutoModelForImageTextToText.from_pretrained(vision_model("llava"))
    processor, chats = AutoProcessor.from_pretrained(run.folder / "export"), read_jsonl(image_file)
    before = losses_alone(base, processor, chats).mean().item()
    assert run.series("train/loss")[0] == pytest.approx(before, rel=1e-5 if lora == "default" else 0.05)
    adapted = PeftModel.from_pretrained(base, run.folder / "export")
    changed = [name for name, weight in adapted.named_parameters() if "lora_B" in name and weight.any()]
    assert any("vision_tower" in name for name in changed) == train_vision
    assert losses_alone(adapted, processor, chats).mean() < before


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_rank_with_no_image(image_run, vision_model, image_file, tmp_path, strategy):
    path = write_jsonl(tmp_path / "two.jsonl", read_jsonl(image_file)[:2])
    run = image_run("llava", f"data.path={path}", f"trainer={strategy}", "model.train_vision=true")
    assert run.train_on_ranks(2, "trainer.max_steps=1", fault=saving_gradient(run)) == [0, 0]
    assert sorted(run.lines("samples.jsonl")[0]["samples"]["rank"]) == [0, 1]
    assert_reference_step(run, vision_model("llava"), path, train_vision=True)


@pytest.mark.long
def test_auto_settings_and_mixing_in_half_precision(image_run, image_file, chat_file, capsys):
    sources = [f"data.sources.{name}.path={path}" for name, path in (("seen", image_file), ("read", chat_file))]
    words = ["data.path=null", *sources, "data.sources.seen.weight=3", "data.sources.read.weight=1"]
    words += ["trainer.memory_limit_gib=0.05", "batch.tokens_per_micro_batch=auto", "trainer.precision=bf16-mixed"]
    run = image_run("gemma3", *words, "model.train_vision=true", "packing.require=true", "batch.tokens_per_step=1024")
    assert run.train("trainer.max_steps=6") == 0
    assert "in a trial" in said(capsys)
    assert run.series("domain_share/seen")[-1] == pytest.approx(0.75, abs=0.05)
    assert torch.isfinite(torch.tensor(run.series("train/grad_norm"))).all()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("packing=wrapped packing.allow_split=true", "would cut images"),
        ("verify.at_start=true model.processor_args.patch_size=2", "model.processor_args is set, it may not suit"),
        ("data.path={chats} model.train_vision=true", "needs rows with images"),
    ],
)
def test_refusals(image_run, chat_file, capsys, word, message):
    assert image_run("llava").train(*word.format(chats=chat_file).split()) == 2
    assert message in said(capsys)
