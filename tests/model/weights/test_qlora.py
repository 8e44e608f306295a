"""QLoRA, against the model that bitsandbytes dequantizes."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import sft_app
from sft_app.config import Config
from sft_app.config.model import LoraConfig, ModelConfig
from sft_app.model.weights import nf4
from sft_app.model.weights.bnb import import_bitsandbytes
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.trainable import Vocabulary, choose_trained, trainable_model
from tests.families import tiny_family_model
from tests.helpers import tiny_tokenizer
from tests.reference import packed_lm, packs_for, random_samples, reference_step, training_step
from tests.training import faults
from tests.training.support import assert_identical, assert_same_curve

import_bitsandbytes()  # a plain import would call the Hub
from bitsandbytes.functional import dequantize_4bit, quantize_4bit  # noqa: E402


def saved(folder, family, **settings):
    tiny_family_model(family, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def with_moved_adapters(model):
    torch.manual_seed(1)
    for _, weight in sorted(model.named_parameters()):
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape)
    return model


def trained_part(model, gradient):
    parts = gradient.split([weight.numel() for weight in model.parameters()])
    named = zip(model.named_parameters(), parts, strict=True)
    return {name: part for (name, weight), part in named if weight.requires_grad}


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", {"use_dora": True}), ("mixtral", {}), ("qwen3_5_text", {})]
)
def test_the_gradient_is_that_of_the_dequantized_model_also_after_validation(tmp_path, family, options):
    model = ModelConfig(str(saved(tmp_path, family)), quantize="nf4")
    config, samples = Config(model=model, lora=LoraConfig(True, options=options)), random_samples([20, 9])
    quantized = with_moved_adapters(trainable_model(config, Vocabulary(), torch.float32))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, weight in reference.named_parameters():
        if ".layers." in name and (name.endswith("_proj") or ("proj" in name and weight.ndim == 2)):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    choose_trained(reference, config, (), None)
    wanted = reference_step(with_moved_adapters(reference), samples)

    trained, packs = packed_lm(quantized), packs_for("packed", samples)
    with torch.no_grad():
        quantized.eval()
        with trained.using(trained.switch.paths("single")[0]):
            quantized(input_ids=torch.tensor([[1, 2, 3]]))
    found = training_step(trained.train(), packs)
    assert found[0] == pytest.approx(wanted[0], rel=1e-5)
    torch.testing.assert_close(
        trained_part(trained.model, found[1]), trained_part(reference, wanted[1]), atol=1e-5, rtol=0
    )
    layers = [weight for name, weight in quantized.named_parameters() if ".layers." in name and "lora_" not in name]
    assert sum(weight.nbytes for weight in layers) < 0.2 * sum(w.nbytes for w in reference.model.layers.parameters())


def test_no_more_than_one_matrix_is_ever_unquantized(tmp_path, monkeypatch):
    seen, quantize, is_quantized = [], nf4.quantize, nf4.is_quantized
    models = []
    monkeypatch.setattr(nf4, "is_quantized", lambda model, *rest: models.append(model) or is_quantized(model, *rest))

    def watched(weight):
        held = (part for part in models[-1].model.layers.parameters() if part.ndim > 1 and not part.is_meta)
        seen.append(sum(part.untyped_storage().nbytes() for part in held))
        return quantize(weight)

    monkeypatch.setattr(nf4, "quantize", watched)
    load_model(ModelConfig(str(saved(tmp_path, "llama")), quantize="nf4"), dtype=torch.bfloat16)
    assert len(seen) == 4 * 7
    assert max(seen) < 200


@pytest.mark.long
def test_one_curve_with_and_without_validation_on_one_rank_or_two_and_over_a_resume(run, tmp_path, monkeypatch):
    model = saved(tmp_path / "model", "mixtral", num_hidden_layers=2)
    alone = run.at("alone", f"model.name={model}", "lora=qlora", "trainer.max_steps=4", "optimizer.lr=1e-2")
    often = alone.at("often", "trainer.val_every_steps=1")
    assert alone.train("verify.at_start=true") == often.train() == 0
    assert often.series("train/loss") == alone.series("train/loss")
    for strategy in ("fsdp", "ddp"):
        spread = alone.at(strategy, f"trainer={strategy}")
        assert spread.train_on_ranks(2) == [0, 0]
        assert_same_curve(spread, alone)
    stopped = alone.at("stopped")
    with monkeypatch.context() as patch:
        faults.Signal(2)(patch)
        assert stopped.train() == 75
    assert stopped.train("lora=default") == 2
    assert stopped.train() == 0
    assert_identical(stopped, alone)
    assert sft_app.main(["evaluate", f"run_dir={alone.folder}", "evaluate.max_new_tokens=0"]) == 0
    assert evaluated(alone) == pytest.approx(alone.series("val/loss"), rel=1e-5)


def evaluated(run):
    return [
        row["overall"]["loss"] for row in json.loads((run.folder / "evaluation.json").read_text())["models"].values()
    ]


@pytest.mark.parametrize("nested", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_checkpoint_that_is_quantized_already(run, tmp_path, nested, capsys):
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        llm_int8_skip_modules=["lm_head", "model.layers.0.mlp"],
    )
    stock = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "plain", "llama"), quantization_config=settings)
    stock.save_pretrained(tmp_path / "4bit")
    tiny_tokenizer().save_pretrained(tmp_path / "4bit")
    ids = torch.arange(3, 40)[None]
    ours = load_model(ModelConfig(str(tmp_path / "4bit"), quantize="nf4"), dtype=torch.float32)
    torch.testing.assert_close(ours(ids).logits, copy.deepcopy(stock).train()(ids).logits, atol=1e-4, rtol=0)

    run = run.at("run", f"model.name={tmp_path / '4bit'}", "trainer.max_steps=2")
    assert run.train("lora=default") == 2
    assert "lora=qlora" in capsys.readouterr().err
    assert run.train("lora=qlora") == 0
    for words in ([], ["export.merge_lora=false"]):
        assert sft_app.main(["export", f"run_dir={run.folder}", *words]) == 0
        assert sft_app.main(["evaluate", f"run_dir={run.folder}", "evaluate.max_new_tokens=0"]) == 0
        assert evaluated(run) == pytest.approx(run.series("val/loss"), rel=1e-5)
