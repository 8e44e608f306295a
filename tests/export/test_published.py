"""Checkpoints as they are published go in, and come back whole."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sft_app
from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.model.weights import configs, loading
from sft_app.model.weights.loading import load_model
from tests import published
from tests.export.whole import assert_whole, held_out_loss, load, published_run
from tests.published import FAMILIES, edit_json, save_published
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step
from tests.training import faults
from tests.training.support import assert_same_curve

QUICK = {("Qwen3.5", "none", 1), ("Llama 4", "default", 1), ("Gemma 4 E2B", "none", 2), ("DeepSeek-V3", "default", 2)}
CASES = [(family, lora, ranks) for family in FAMILIES for lora in ("none", "default") for ranks in (1, 2)]


@pytest.mark.parametrize(
    ("family", "lora", "ranks"), [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES]
)
def test_a_family_trains_and_is_exported_whole(tmp_path, family, lora, ranks):
    run = published_run(tmp_path, family, f"lora={lora}", f"packing.require={family != 'DeepSeek-V4'}")
    assert run.train() == 0 if ranks == 1 else run.train_on_ranks(ranks, "trainer=fsdp") == [0, 0]
    assert_whole(run, tmp_path / "base")


def assert_first_step_equals(folder, reference):
    samples = random_samples([20, 9])
    ours = packed_lm(load_model(ModelConfig(str(folder)), dtype=torch.float32))
    found, wanted = training_step(ours, packs_for("packed", samples)), reference_step(reference, samples)
    assert max(errors(found, wanted)) < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen3-MoE FP8", transformers.FineGrainedFP8Config),
        ("gpt-oss", transformers.Mxfp4Config),
    ],
)
def test_the_first_step_is_that_of_the_model_which_transformers_dequantizes(tmp_path, family, settings):
    save_published(tmp_path, family)
    assert_first_step_equals(tmp_path, load(tmp_path, quantization_config=settings(dequantize=True)))


def test_compressed_experts_are_what_transformers_decompresses(tmp_path):
    save_published(tmp_path, "Mixtral", quantize=published.in_int4)
    stored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    settings = transformers.CompressedTensorsConfig.from_dict(stored | {"dequantize": True})
    assert_first_step_equals(tmp_path, load(tmp_path, quantization_config=settings).float())


def plain_twin(folder, family, dequantize, **settings):
    """The checkpoint in `folder`, dequantized by hand."""
    twin = save_published(folder / "plain", family, quantize=None, **settings)
    stored, plain = load_file(folder / "model.safetensors"), load_file(twin / "model.safetensors")
    weights = {name: dequantize(stored, name) if "_proj.weight" in name else stored[name] for name in plain}
    save_file(
        {name: weight.contiguous() for name, weight in weights.items()}, twin / "model.safetensors", {"format": "pt"}
    )
    return load(twin)


@pytest.mark.parametrize("inner", [80, 72], ids=["scales that do not divide the rows", "scales that do"])
def test_ragged_fp8_blocks_keep_their_own_scales(tmp_path, inner):
    def dequantize(stored, name):
        return stored[name].float() * published.spread(stored[f"{name}_scale_inv"], stored[name].shape, 32)

    save_published(tmp_path, "Qwen3", quantize=published.in_fp8, intermediate_size=inner)
    assert_first_step_equals(tmp_path, plain_twin(tmp_path, "Qwen3", dequantize, intermediate_size=inner))


def test_awq_is_unpacked_in_its_order_with_its_zero_points(tmp_path):
    def dequantize(stored, name):
        codes, zeros, scales = (stored[name.replace("weight", leaf)] for leaf in ("qweight", "qzeros", "scales"))
        shifts = 4 * torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]).argsort()
        codes, zeros = ((packed[..., None] >> shifts & 15).flatten(1) for packed in (codes, zeros))
        return ((codes - zeros.repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)).T

    save_published(tmp_path, "Qwen2.5 AWQ")
    assert_first_step_equals(tmp_path, plain_twin(tmp_path, "Qwen2.5 AWQ", dequantize))


@pytest.mark.parametrize(
    ("settings", "dropped", "message"),
    [
        (published.BLOCKS | {"weight_block_size": [16, 16]}, None, "scales do not fit"),
        (published.BLOCKS, "model.layers.1.mlp.up_proj.weight_scale_inv", r"up_proj\.weight .* scales or its weights"),
        (None, None, "does not say how"),
        ({"quant_method": "gptq"}, None, "quantized with gptq, which cannot be trained"),
    ],
)
def test_weights_that_would_come_out_wrong_are_refused(tmp_path, settings, dropped, message):
    save_published(tmp_path, "Qwen3", quantize=published.in_fp8)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    tensors = {
        name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items() if name != dropped
    }
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=message):
        load_model(ModelConfig(str(tmp_path)), dtype=torch.float32)


def card(run):
    return (run.folder / "export" / "README.md").read_text()


def test_qlora_on_a_quantized_base_quantizes_once_and_its_cards_are_true(tmp_path, monkeypatch):
    from sft_app.model.weights import nf4

    run, calls, quantize = published_run(tmp_path, "gpt-oss", "lora=qlora"), [], nf4.quantize
    monkeypatch.setattr(nf4, "quantize", lambda weight: calls.append(1) or quantize(weight))
    assert run.train("logger.report=true", "logger.generations=1") == 0
    assert len(calls) == 2 * (4 + 2)  # in each layer, the attention's matrices and the experts'
    assert_whole(run, tmp_path / "base")
    assert "stored in MXFP4. The export is not quantized: its weights are bfloat16" in card(run)
    assert sft_app.main(["export", f"run_dir={run.folder}", "export.merge_lora=false"]) == 0
    assert "on its base (in NF4)" in card(run) and "plain transformers" not in card(run)


def test_an_adapter_has_the_names_of_the_published_class_and_can_be_gone_on_from(tmp_path):
    run = published_run(tmp_path, "Qwen3.5-MoE", "lora=default", "export.merge_lora=false", "verify.at_start=false")
    assert run.train() == 0
    adapted = peft.AutoPeftModel.from_pretrained(run.folder / "export", dtype=torch.float32)
    assert type(adapted.get_base_model()) is transformers.Qwen3_5MoeForConditionalGeneration
    assert held_out_loss(adapted, run) == pytest.approx(run.series("val/loss")[-1], rel=1e-5)
    assert (run.folder / "export" / "preprocessor_config.json").is_file()
    second = run.at("second", f"model.name={run.folder / 'export'}")
    assert second.train() == 0
    assert second.series("val/loss")[0] == pytest.approx(run.series("val/loss")[-1], rel=1e-5)


ADAPTERS = {
    "pissa": ("Qwen3", {"init_lora_weights": "pissa", "rank_pattern": {"q_proj": 2}}),
    "olora": ("Qwen3", {"init_lora_weights": "olora", "use_rslora": True}),
    "experts and routers": ("Qwen3-MoE", {}),
    "tower": ("Gemma 3", {}),
    "text-only class": (
        "Qwen3.5",
        {"target_modules": ["q_proj", "up_proj"], "alpha_pattern": {"model.layers.0.mlp.up_proj": 32}},
    ),
    "grown embeddings": ("Qwen3", {"target_modules": ["q_proj"]}),
    "saved embeddings": ("Qwen3", {"target_modules": ["q_proj", "embed_tokens"]}),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", ADAPTERS)
def test_training_goes_on_from_the_model_that_peft_s_adapter_is(tmp_path, kind):
    family, options = ADAPTERS[kind]
    run, base = published_run(tmp_path, family, "verify.at_start=false"), tmp_path / "base"
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if kind == "grown embeddings":
        tokenizer = published.tiny_tokenizer()
        tokenizer.add_tokens([f"<spare {number}>" for number in range(386 - len(tokenizer))])
        tokenizer.save_pretrained(tmp_path / "adapter")
        model.resize_token_embeddings(386, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    for name, weight in adapted.named_parameters():
        if weight.requires_grad or (kind == "saved embeddings" and "embed_tokens" in name):
            weight.data += 0.05 * torch.randn(weight.shape)
    adapted.save_pretrained(tmp_path / "adapter")
    assert run.train(f"model.name={tmp_path / 'adapter'}", "export.dtype=float32") == 0
    first, *_, last = run.series("val/loss")
    assert first == pytest.approx(held_out_loss(adapted.eval(), run), rel=1e-5)
    assert last == pytest.approx(held_out_loss(load(run.folder / "export"), run), rel=1e-5)
    assert sft_app.main(["export", f"run_dir={run.folder}", "export.merge_lora=false"]) == 0
    again = load(base)
    again.resize_token_embeddings(model.config.get_text_config().vocab_size, mean_resizing=False)
    again = peft.PeftModel.from_pretrained(again, run.folder / "export")
    assert last == pytest.approx(held_out_loss(again, run), rel=1e-5)
    if kind == "tower":
        name = run.folder / "export" / "adapter_model.safetensors"
        before = {key: value for key, value in load_file(tmp_path / "adapter" / name.name).items() if "vision" in key}
        assert before and all(torch.equal(load_file(name)[key], value) for key, value in before.items())


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa_niter_4"}, {"alora_invocation_tokens": [5]}])
def test_an_adapter_that_cannot_be_gone_on_from_says_why(run, tiny_model, tmp_path, settings, capsys):
    known = {"peft_type": "LORA", "base_model_name_or_path": str(tiny_model), "r": 4, "lora_alpha": 8}
    (tmp_path / "adapter_config.json").write_text(json.dumps(known | settings))
    assert run.train(f"model.name={tmp_path}") == 2
    assert next(iter(settings)) in capsys.readouterr().err


@pytest.mark.parametrize("lora", ["none", "default"])
def test_a_run_that_began_on_the_text_only_class_resumes_and_is_exported_whole(tmp_path, monkeypatch, lora):
    """As version 0.1 loaded this family."""
    run = published_run(
        tmp_path, "Qwen3.5-MoE", f"lora={lora}", "verify.at_start=false", "model.freeze=[model.layers.0]"
    )
    with monkeypatch.context() as patch:
        for module in (configs, loading):
            patch.setattr(module, "auto_class", lambda _: transformers.AutoModelForCausalLM)
        patch.setattr("sft_app.run.folder.export_checkpoint", lambda *_: tmp_path)
        unbroken = run.at("unbroken")
        assert unbroken.train() == 0
        faults.Signal(1)(patch)
        assert run.train() == 75
    assert run.train() == 0
    assert_same_curve(run, unbroken)
    assert_whole(run, tmp_path / "base")


@pytest.mark.parametrize("lora", ["none", "default"])
def test_a_new_token_gets_a_trained_row_in_each_layer_s_embeddings(tmp_path, lora):
    words = (f"lora={lora}", "model.add_tokens=['e ']", "verify.at_start=false")
    rows = len(published.tiny_tokenizer())
    text = FAMILIES["Gemma 4 E2B"][1]["text_config"] | {"vocab_size": rows, "vocab_size_per_layer_input": rows}
    run = published_run(tmp_path, "Gemma 4 E2B", *words, text_config=text)
    assert run.train("export.dtype=float32") == 0
    name = "model.language_model.embed_tokens_per_layer.weight"
    before, after = load_file(tmp_path / "base" / "model.safetensors")[name].float(), run.weights()[name]
    pieces = published.tiny_tokenizer().encode("e ")
    assert len(after) == rows + 1 and 1e-3 < (after[-1] - before[pieces].mean(0)).abs().max() < 0.03
    assert held_out_loss(load(run.folder / "export"), run) == pytest.approx(run.series("val/loss")[-1], rel=1e-5)


def test_a_spare_token_past_the_embeddings_changes_nothing(tmp_path):
    tokenizer = published.tiny_tokenizer()
    run = published_run(tmp_path, "Qwen3", "lora=default", "packing=pad", vocab_size=len(tokenizer))
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path / "base")
    assert run.train() == 0
    assert run.weights()["lm_head.weight"].shape == (len(tokenizer) - 1, 64)
    assert sft_app.main(["export", f"run_dir={run.folder}", "export.merge_lora=false"]) == 0
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "base"), run.folder / "export")
    assert held_out_loss(adapted, run) == pytest.approx(run.series("val/loss")[-1], rel=1e-5)


def test_a_base_without_its_class_s_prefix_or_in_a_pickle_keeps_its_names(run, tmp_path):
    from tests.families import tiny_family_model

    base = tmp_path / "base"
    (model := tiny_family_model("gpt2")).config.save_pretrained(base)
    published.tiny_tokenizer().save_pretrained(base)
    torch.save(stored := model.transformer.state_dict(), base / "pytorch_model.bin")
    assert run.train(f"model.name={base}", "lora=default", "trainer.max_steps=1") == 0
    assert run.weights().keys() == stored.keys()


def test_layers_that_the_config_takes_away_are_not_exported(run):
    assert run.train("model.config.num_hidden_layers=1", "trainer.max_steps=1") == 0
    assert {name.split(".")[2] for name in run.weights() if ".layers." in name} == {"0"}


def test_weights_in_half_precision_keep_that_type_where_the_config_names_none(tmp_path):
    run = published_run(tmp_path, "Qwen3", "verify.at_start=false")
    edit_json(tmp_path / "base" / "config.json", dtype=None)
    assert run.train() == 0
    assert transformers.AutoModelForCausalLM.from_pretrained(run.folder / "export").dtype == torch.bfloat16


def test_a_run_that_began_on_a_pissa_adapter_at_its_own_rank_resumes(run, tiny_model, tmp_path, monkeypatch):
    """As version 0.1 read such an adapter."""
    settings = peft.LoraConfig(r=4, init_lora_weights="pissa", target_modules=["q_proj"])
    peft.get_peft_model(load(tiny_model), settings).save_pretrained(tmp_path / "adapter")
    run = run.at("run", f"model.name={tmp_path / 'adapter'}", "trainer.max_steps=2")
    assert run.at("frozen").train("model.freeze=[layers.0]") == 2
    with monkeypatch.context() as patch:
        patch.setattr("sft_app.config.compose.adapter._doubled", lambda lora: lora)
        faults.Signal(1)(patch)
        assert run.train() == 75
    assert run.train() == 0
