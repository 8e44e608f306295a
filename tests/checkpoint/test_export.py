"""Exports and LoRA."""

import json
import pickle
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from sft_app.checkpoint.tensor_files import load_tensors, save_tensors
from sft_app.errors import InputError
from tests.helpers import random_chats, save_tiny_model, write_jsonl
from tests.training import faults


def export(run, *words):
    return sft_app.main(["export", f"run_dir={run.folder}", *words])


def test_a_sharded_tied_bf16_model_comes_back_tied_in_its_dtype_and_generates(run, tmp_path):
    base = save_tiny_model(tmp_path / "base", dtype="bfloat16", attention_dropout=0.25)
    assert run.train_on_ranks(2, f"model.name={base}", "trainer=fsdp", "trainer.max_steps=2") == [0, 0]
    for words, dtype in (((), "bfloat16"), (("export.dtype=float32",), "float32")):
        assert export(run, *words) == 0
        model = AutoModelForCausalLM.from_pretrained(run.folder / "export")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert "lm_head.weight" not in run.weights()
        assert {weight.dtype for weight in run.weights().values()} == {getattr(torch, dtype)}
        config = json.loads((run.folder / "export" / "config.json").read_text())
        assert (config["dtype"], config["tie_word_embeddings"], config["attention_dropout"]) == (dtype, True, 0.25)

    tokenizer = AutoTokenizer.from_pretrained(run.folder / "export")
    chat = [{"role": "user", "content": "red cat"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    assert model.generate(**prompt, max_new_tokens=2).shape[1] > prompt["input_ids"].shape[1]


def test_any_checkpoint_can_be_exported_with_a_card_that_holds_no_local_path(run, unbroken, tmp_path, capsys):
    shutil.copytree(unbroken.folder, run.folder)
    assert export(run, "export.checkpoint=step-00000004") == 0
    stopped = run.at("stopped")
    with pytest.MonkeyPatch.context() as patch:
        faults.Signal(4)(patch)
        assert stopped.train() == 75
    assert export(stopped) == 0
    torch.testing.assert_close(run.weights(), stopped.weights(), rtol=0, atol=0)

    card = (unbroken.folder / "export" / "README.md").read_text()
    assert "| data | chats.jsonl |" in card
    assert "| optimizer.lr | 0.001 |" in card
    assert f"| val/loss | {unbroken.series('val/loss')[-1]:.4f} |" in card
    assert str(tmp_path.parent) not in card

    assert export(run, "export.checkpoint=step-00000005") == 2
    assert "step-00000006" in capsys.readouterr().err
    assert export(run.at("nothing")) == 2
    assert export(run, f"model.name={stopped.folder / 'export'}") == 2
    assert export(run, f"model.name={tmp_path / 'gone'}") == 2
    assert f"folder {tmp_path / 'gone'} is missing" in capsys.readouterr().err
    torch.testing.assert_close(run.weights(), stopped.weights(), rtol=0, atol=0)


def save_base_model(folder, **settings):
    """A model with no template, whose tokenizer lacks the chat markers."""
    save_tiny_model(folder, template=None, eos_token_id=0, **settings)
    for path in folder.glob("*token*.json"):
        text = path.read_text().replace("<|im_start|>", "<|unused_1|>").replace('"<|im_end|>"', '"<|unused_2|>"')
        path.write_text(text.replace('"eos_token": "<|unused_2|>"', '"eos_token": "<|endoftext|>"'))
    return folder


@pytest.mark.parametrize("tied", [pytest.param(True, marks=pytest.mark.slow), False], ids=["tied", "untied"])
def test_lora_on_a_base_model_trains_the_new_tokens_and_exports_both_ways(run, tmp_path, tied):
    base = save_base_model(tmp_path / "base", tie_word_embeddings=tied)
    chat = random_chats(1, seed=3)
    held_out = write_jsonl(tmp_path / "held_out.jsonl", chat)
    words = (f"model.name={base}", "model.chat_template=chatml", "lora=default", "data.train_on=all")
    run = run.at(
        "alone", *words, f"data.val_path={held_out}", "data.val_fraction=0", "optimizer.lr=1e-2", "trainer.max_steps=3"
    )
    assert run.train() == 0
    sharded = run.at("sharded")
    assert sharded.train_on_ranks(2, "trainer=fsdp") == [0, 0]
    assert sharded.series("val/loss") == pytest.approx(run.series("val/loss"), rel=1e-5)

    folder, original = run.folder / "export", load_file(base / "model.safetensors")
    tokenizer, merged = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert {end, 0} <= set(merged.generation_config.eos_token_id)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == tied
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & original.keys():
        old, new = original[name], run.weights()[name]
        assert end >= len(old)
        assert torch.equal(new[3 : len(old)], old[3:])
        assert (new[end] - old.mean(0)).abs().max() > 1e-3

    ids = tokenizer.apply_chat_template(chat[0]["messages"], return_tensors="pt", return_dict=True)["input_ids"]
    assert merged(input_ids=ids, labels=ids).loss.item() == pytest.approx(run.series("val/loss")[-1], rel=1e-5)
    assert export(run, "export.merge_lora=false") == 0
    assert not (folder / "model.safetensors").exists()
    adapter = AutoPeftModelForCausalLM.from_pretrained(folder)
    known = len(original["model.embed_tokens.weight"])
    columns = [*range(known), end]
    torch.testing.assert_close(
        adapter(input_ids=ids).logits[..., columns], merged(ids).logits[..., columns], atol=1e-4, rtol=0
    )


def test_under_lora_only_the_trained_weights_are_fp32_and_saved(run, monkeypatch):
    kinds = set()

    def look(module, step):
        kinds.update((weight.requires_grad, weight.dtype) for weight in module.parameters())

    faults.before_step(monkeypatch, look)
    assert run.train("lora=default", "trainer.precision=bf16-mixed", "trainer.max_steps=1", "data.val_fraction=0") == 0
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    reader = torch.distributed.checkpoint.FileSystemReader(run.folder / "checkpoints" / "step-00000001")
    assert all("lora_" in key for key in reader.read_metadata().state_dict_metadata)


class NotARecord:
    def __reduce__(self):
        return print, ("ran",)


def test_loading_a_checkpoint_builds_nothing_but_tensors(tmp_path, capsys):
    tensors = {"model.weight": torch.zeros(2)}
    save_tensors({"model.weight": NotARecord()}, tmp_path / "entry", None)
    with pytest.raises(InputError, match="other than tensors"):
        load_tensors(tensors, tmp_path / "entry", None)
    save_tensors(tensors, tmp_path / "index", None)
    (tmp_path / "index" / ".metadata").write_bytes(pickle.dumps(NotARecord()))
    with pytest.raises(InputError, match=r"builtins\.print"):
        load_tensors(tensors, tmp_path / "index", None)
    assert "ran" not in capsys.readouterr().out
