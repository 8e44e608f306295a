"""Adapters in frozen layers: the run resumes, and its export is the trained model."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from sft_app.model.parts import plain_name
from sft_app.model.weights import trainable
from tests.families import tiny_family_model
from tests.helpers import random_chats, tiny_tokenizer, write_jsonl

CHAT = random_chats(1, seed=3)
EXPERTS = {"gpt_oss": {}, "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention", "full_attention"]}}


@pytest.fixture
def short(run, tmp_path):
    held_out = write_jsonl(tmp_path / "held_out.jsonl", CHAT)
    words = ("data.train_on=all", "optimizer.lr=1e-2", "scheduler=constant", "scheduler.warmup_steps=0")
    return run.at(
        "run", f"data.val_path={held_out}", "data.val_fraction=0", "lora=default", "trainer.max_steps=2", *words
    )


def loss_of(folder, model=None):
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT[0]["messages"], return_tensors="pt")
    return (model or AutoModelForCausalLM.from_pretrained(folder))(**ids, labels=ids["input_ids"]).loss.item()


def with_frozen_experts(short, folder, family):
    tiny_family_model(family, num_hidden_layers=3, **EXPERTS[family]).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return short.at("moe_run", f"model.name={folder}", "model.freeze=[layers.0,layers.1]")


def changed_layers(run, base):
    old, new = load_file(base / "model.safetensors"), run.weights()
    changed = [name for name in old if not torch.equal(old[name], new[name])]
    assert any(".2.mlp.experts." in name for name in changed)
    return {int(name.partition("layers.")[2][0]) for name in changed}


@pytest.mark.parametrize("family", EXPERTS)
def test_experts_with_the_first_layers_frozen(short, tmp_path, family):
    resumed = with_frozen_experts(short, tmp_path / "moe", family)
    unbroken = resumed.at("unbroken")
    assert resumed.train("trainer.max_steps=1") == resumed.train() == unbroken.train() == 0
    assert resumed.series("train/loss") == pytest.approx(unbroken.series("train/loss"), rel=1e-5)
    assert loss_of(resumed.folder / "export") == pytest.approx(unbroken.series("val/loss")[-1], rel=1e-5)
    assert changed_layers(resumed, tmp_path / "moe") == {2}


def test_a_run_that_trained_an_adapter_in_a_frozen_layer_goes_on_so(short, tmp_path, monkeypatch):
    def freeze_one_of_each_name(model, *_):
        for name, weight in {plain_name(name): weight for name, weight in model.named_parameters()}.items():
            weight.requires_grad_(weight.requires_grad and ".2." in name)

    resumed = with_frozen_experts(short, tmp_path / "moe", "gpt_oss")
    unbroken = resumed.at("unbroken")
    with monkeypatch.context() as earlier:
        earlier.setattr(trainable, "_freeze", freeze_one_of_each_name)
        assert resumed.train("trainer.max_steps=1") == unbroken.train() == 0
    assert resumed.train() == 0
    assert loss_of(resumed.folder / "export") == pytest.approx(unbroken.series("val/loss")[-1], rel=1e-5)
    assert changed_layers(resumed, tmp_path / "moe") == {0, 1, 2}


@pytest.mark.long
@pytest.mark.parametrize(
    "words",
    [
        ["lora.options.use_dora=true", "model.freeze=[layers.0]"],
        ["lora.options={use_dora:true,init_lora_weights:false}", "model.freeze=['*magnitude*']"],
        ["lora.options.modules_to_save=[up_proj]", "model.freeze=[layers.0]"],
        ["lora=qlora", "lora.options.use_dora=true", "model.freeze=[layers.0]"],
    ],
    ids=" ".join,
)
def test_what_starts_from_the_base_weights_is_exported_when_frozen(short, tiny_model, words):
    assert short.train(*words, "trainer.max_steps=1") == short.train(*words) == 0
    export, trained = short.folder / "export", short.series("val/loss")[-1]
    assert loss_of(export) == pytest.approx(trained, rel=1e-5)
    if "lora=qlora" not in words:
        assert sft_app.main(["export", f"run_dir={short.folder}", "export.merge_lora=false"]) == 0
        adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), export)
        assert loss_of(export, adapted) == pytest.approx(trained, rel=1e-5)
