import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError, RunError
from sft_app.internals import transformers as transformers_internals
from sft_app.model import precision
from sft_app.model.dropout import has_dropout, without_dropout
from sft_app.model.flops import training_flops
from sft_app.model.parts import decoder_layers
from sft_app.model.weights.configs import check_before_loading, load_model_config
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.streaming import intercepted
from sft_app.packing.assemble import pack_samples
from tests.families import tiny_config, tiny_family_model
from tests.reference import packed_lm, random_samples, training_step


def check(config, longest):
    notices = check_before_loading(ModelConfig(), config, longest=longest, device_type="cpu", precision="32-true")
    return [notice.text for notice in notices]


def test_a_missing_private_name_is_reported_with_the_version():
    with pytest.raises(RunError, match=r"transformers \S+ has no object\._attn_implementation"):
        transformers_internals.attention_implementation(object())


def test_a_streamed_load_leaves_other_threads_alone(tmp_path):
    model, offered = tiny_family_model("llama"), []
    model.save_pretrained(tmp_path)
    with intercepted(lambda _, name, weight: offered.append(name)), ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(type(model).from_pretrained, tmp_path).result()
        assert not offered
        type(model).from_pretrained(tmp_path)
    assert offered


def test_samples_beyond_the_context():
    assert check(tiny_config("gpt2", n_positions=32), 32) == []
    with pytest.raises(InputError, match=r"data\.max_length=32"):
        check(tiny_config("gpt2", n_positions=32), 33)
    assert "not trained there" in check(tiny_config("llama", max_position_embeddings=32), 33)[0]
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(InputError, match="dynamic RoPE"):
        check(tiny_config("llama", max_position_embeddings=32, rope_parameters=dynamic), 33)


@pytest.mark.parametrize(("rate", "noisy"), [(0.0, False), (0.2, True), (None, True)])
def test_the_dropout_setting_reaches_the_model(tmp_path, rate, noisy):
    tiny_family_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1).save_pretrained(tmp_path)
    model = packed_lm(load_model(ModelConfig(str(tmp_path), dropout=rate), dtype=torch.float32))
    packs = [pack_samples(random_samples([20, 9]))]
    with without_dropout(model):
        calm = training_step(model, packs)[0]
    assert has_dropout(model) == noisy
    assert (training_step(model, packs)[0] != calm) == noisy


def test_an_empty_model_allocates_no_weight(tmp_path):
    """The embeddings alone are larger than any address space."""
    tiny_config("llama", vocab_size=2**52).save_pretrained(tmp_path)
    model = load_model(ModelConfig(str(tmp_path)), dtype=torch.float32, vocab_size=2**52 + 8, empty=True)
    assert len(model.get_input_embeddings().weight) == 2**52 + 8


def test_missing_weights_are_refused_and_not_made_up(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"no weights for model\.norm\.weight"):
        load_model(ModelConfig(str(folder)), dtype=torch.float32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 1000}, r"embed_tokens\.weight has shape .* asks for \(1000, 32\).* vocab_size \(1000\)"),
        ({"intermediate_size": 48}, r"down_proj\.weight has shape \(32, 64\).*\(32, 48\) \(6 in all\)"),
        ({"vocab_size": 20, "pad_token_id": 30}, "cannot be built.*vocab_size"),
    ],
)
def test_a_config_unlike_the_weights_is_named(tiny_model, tmp_path, settings, message):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(InputError, match=message):
        load_model(ModelConfig(str(path.parent)), dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_base_weight_that_is_not_finite_is_named(tiny_model, tmp_path, value, dtype):
    folder, name = shutil.copytree(tiny_model, tmp_path / "model"), "model.layers.1.mlp.up_proj.weight"
    weights = {key: weight.clone() for key, weight in load_file(folder / "model.safetensors").items()}
    weights[name][17, 5] = value
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=f"{name} .* holds a NaN or an infinity"):
        load_model(ModelConfig(str(folder)), dtype=dtype)


def test_no_kernels_are_fetched_from_the_hub_and_lean_layers_outlast_a_validation(tiny_model):
    model = packed_lm(load_model(ModelConfig(str(tiny_model)), dtype=torch.float32))
    model.eval().train()
    assert not model.model.use_kernels
    assert "forward" in vars(decoder_layers(model.model)[0].input_layernorm)


def test_remote_code_does_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        load_model_config(ModelConfig(str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def test_only_the_text_model_of_a_multimodal_checkpoint_is_trained(tmp_path):
    tiny_family_model("gemma3").save_pretrained(tmp_path)
    model = load_model(ModelConfig(str(tmp_path)), dtype=torch.float32)
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert frozen == {name for name, _ in model.named_parameters() if "vision" in name or "projector" in name} != set()
    assert decoder_layers(model) == list(model.model.language_model.layers)


def test_new_embedding_rows_start_at_the_mean_and_stay_tied(tiny_model):
    known = load_model(ModelConfig(str(tiny_model)), dtype=torch.float32).get_input_embeddings().weight
    model = load_model(ModelConfig(str(tiny_model)), dtype=torch.float32, vocab_size=len(known) + 2)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    torch.testing.assert_close(model.lm_head.weight, torch.cat([known, known.mean(0).expand(2, -1)]))


@pytest.mark.parametrize(("features", "chosen"), [({"avx2": True}, "32-true"), ({"amx_bf16": True}, "bf16-mixed")])
def test_auto_precision_takes_bf16_only_in_hardware(monkeypatch, features, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert precision.resolve_precision("auto", "cpu") == chosen


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_flop_estimate_matches_a_count(family):
    model, pack = packed_lm(tiny_family_model(family)), pack_samples(random_samples([32] * 2))
    with FlopCounterMode(display=False) as counter:
        model(model.encode(pack), every_position=True).total.backward()
    counts = {"computed_tokens": 64, "targets": len(pack.target_ids), "attention_pairs": 2 * 32**2}  # whole tiles
    estimate = training_flops(model.model.config, **counts, lora=False)
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.02)
