"""lora.options, model.freeze, model.add_tokens and model.config, and experts under FSDP."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from sft_app.config.model import ModelConfig
from sft_app.export import weight_files
from sft_app.model.weights.bnb import import_bitsandbytes
from sft_app.model.weights.configs import load_model_config
from sft_app.model.weights.trainable import Vocabulary, trainable_model
from tests.families import tiny_config, tiny_family_model
from tests.helpers import random_chats, tiny_tokenizer, write_jsonl
from tests.training import faults
from tests.training.support import assert_same_curve

CHAT = random_chats(1, seed=3)
YARN = "model.config={rope_scaling:{type:yarn,factor:4.0,original_max_position_embeddings:1024}}"


@pytest.fixture
def short(run, tmp_path):
    held_out = write_jsonl(tmp_path / "held_out.jsonl", CHAT)
    return run.at(
        "run",
        f"data.val_path={held_out}",
        "data.val_fraction=0",
        "data.train_on=all",
        "optimizer.lr=1e-2",
        "trainer.max_steps=2",
    )


def stock_loss(folder):
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT[0]["messages"], return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(folder)(**ids, labels=ids["input_ids"]).loss.item()


@pytest.mark.parametrize(
    "words",
    [
        [
            "lora=default",
            "lora.options={use_dora:true,use_rslora:true,rank_pattern:{q_proj:2},exclude_modules:[o_proj]}",
        ],
        ["lora=default", "lora.options.modules_to_save=[embed_tokens,norm,up_proj]"],
        ["lora=default", "lora.target_modules=[lm_head,q_proj]"],
        ["lora=default", "lora.target_modules=[embed_tokens]"],
        ["lora=default", "model.add_tokens=['red cat',' the']", "model.freeze=[layers.0]"],
        ["lora=qlora"],
        ["model.add_tokens=['red cat']"],
        ["model.freeze=[embed_tokens,'*.0.mlp.*']"],
        [YARN],
    ],
    ids=" ".join,
)
def test_the_export_has_the_last_validation_loss_in_one_file_or_several(short, words, monkeypatch):
    assert short.train(*words) == 0
    before, after = short.series("val/loss")
    assert abs(after - before) > 1e-3
    assert stock_loss(short.folder / "export") == pytest.approx(after, rel=1e-5)
    monkeypatch.setattr(weight_files, "ONE_FILE_BYTES", 0)
    assert sft_app.main(["export", f"run_dir={short.folder}"]) == 0
    assert len(list(short.folder.glob("export/*.safetensors"))) > 2
    assert stock_loss(short.folder / "export") == pytest.approx(after, rel=1e-5)


@pytest.mark.long
def test_dora_starts_from_the_base_weights_under_fsdp(short):
    alone = short.at("alone", "lora=default", "lora.options.use_dora=true")
    spread = alone.at("spread", "trainer=fsdp")
    assert (alone.train(), spread.train_on_ranks(2)) == (0, [0, 0])
    assert_same_curve(spread, alone)


@pytest.mark.parametrize(
    ("family", "words", "code", "said"),
    [
        ("gpt_oss", ["lora.dropout=0.1"], 2, "cannot apply lora.dropout"),
        ("gpt_oss", ["lora.options.use_dora=true"], 2, "cannot apply lora.options.use_dora"),
        ("gpt_oss", ["lora.options.use_dora=false"], 0, None),
        ("gpt_oss", ["lora.dropout=0.1", "lora.target_modules=[q_proj,up_proj]"], 2, "cannot apply lora.dropout"),
        ("qwen3_moe", ["lora.dropout=0.1"], 2, "cannot apply lora.dropout"),
        ("qwen3_moe", ["lora.dropout=0.1", "lora.target_modules=[q_proj]"], 0, None),
    ],
)
def test_a_setting_that_experts_cannot_take_is_named(short, tmp_path, capsys, family, words, code, said):
    tiny_family_model(family, num_hidden_layers=1).save_pretrained(tmp_path / "moe")
    tiny_tokenizer().save_pretrained(tmp_path / "moe")
    assert short.train(f"model.name={tmp_path / 'moe'}", "lora=default", "trainer.max_steps=1", *words) == code
    printed = " ".join("".join(capsys.readouterr()).split())
    assert said in printed if said else "cannot apply" not in printed
    if code == 0:
        old, new = load_file(tmp_path / "moe" / "model.safetensors"), short.weights()
        changed = [name for name in old if not torch.equal(old[name], new[name])]
        assert any("experts" in name for name in changed) == ("lora.dropout=0.1" not in words)


def test_bitsandbytes_cannot_fetch_a_kernel_as_it_loads(tmp_path, monkeypatch):
    probe = "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None\n"
    (tmp_path / "bitsandbytes.py").write_text(probe)
    monkeypatch.syspath_prepend(tmp_path)
    fetcher = SimpleNamespace(get_kernel=print)
    with mock.patch.dict(sys.modules, kernels=fetcher):
        sys.modules.pop("bitsandbytes", None)
        assert import_bitsandbytes()
        assert sys.modules["bitsandbytes"].get_kernel is None
        assert sys.modules["kernels"] is fetcher


def test_frozen_weights_stay_and_cannot_change_on_a_resume(short, tiny_model, capsys):
    assert short.train("model.freeze=[embed_tokens,'layers.[0]']") == 0
    old, new = load_file(tiny_model / "model.safetensors"), short.weights()
    assert {name for name in old if torch.equal(old[name], new[name])} == {
        name for name in old if "embed" in name or ".0." in name
    }
    assert short.train("trainer.max_steps=3") == 2
    assert "model.freeze" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.freeze=[layers.7]"], "layers.7, which matches no weight"),
        (["model.freeze=['*']"], "nothing to train"),
        (["model.freeze=[lm_head]", "model.add_tokens=[zebra]"], "could not be learned"),
        (["model.config.rope_tehta=5"], "model.config.rope_tehta is not in"),
        (["model.config.rope_scaling.factr=2"], "such as: factor"),
        (["model.config.rope_scaling.factor=2"], "rope_type"),
        (["model.config.num_attention_heads=5"], "does not suit"),
        (["model.quantize=nf4"], "lora=qlora"),
        (["lora=default", "lora.options.use_dorra=true"], "use_dora?"),
        (["lora=default", "lora.options.r=4"], "lora.rank"),
        (["lora=default", "lora.options.init_lora_weights=pissa"], "unchanged base model"),
        (["lora=default", "lora.options.modules_to_save=[embed]"], "names embed"),
        (["lora=default", "lora.options.rank_pattern={q_prj:4}"], "q_prj, which matches nothing"),
        (["lora=default", "lora.options.exclude_modules=[o_prj]"], "o_prj, which matches nothing"),
        (["lora=default", "lora.options.use_qalora=true"], "use_qalora would have no effect"),
        (["lora=default", "lora.target_modules=[q_proj]", "lora.options.layers_to_transform=[1,7]"], "has 7, which"),
        (["lora=default", "lora.target_modules=[embed_tokens]", "lora.dropout=0.1"], "no lora.dropout to embeddings"),
        (["lora=qlora", "lora.options.modules_to_save=[up_proj]"], "quantized"),
    ],
)
def test_a_change_that_cannot_hold_is_refused(short, words, message, capsys):
    assert short.train(*words) == 2
    assert message in capsys.readouterr().err


def test_overrides_reach_the_export_and_the_text_model_of_a_multimodal_one(short, tmp_path):
    assert short.train(YARN) == 0
    assert json.loads((short.folder / "export" / "config.json").read_text())["rope_parameters"]["factor"] == 4
    tiny_config("gemma3").save_pretrained(tmp_path / "gemma")
    changes = {"sliding_window": 5, "rope_parameters": {"full_attention": {"rope_theta": 7.0}}}
    text = load_model_config(ModelConfig(str(tmp_path / "gemma"), config=changes)).text_config
    assert (text.sliding_window, text.rope_parameters["full_attention"]["rope_theta"]) == (5, 7.0)


def test_a_new_token_starts_as_the_mean_of_its_pieces(overrides, tiny_model):
    config = sft_app.load_config([*overrides, "model.add_tokens=['red cat']"])
    data = sft_app.SftDataModule(config)
    data.setup()
    (new,) = data.data.new_token_ids
    assert any(new in data.data.train.tokens(index) for index in range(100))
    rows = trainable_model(config, Vocabulary(new + 1, [new], data.data.token_pieces), torch.float32).lm_head.weight
    torch.testing.assert_close(rows[new], rows[tiny_tokenizer().encode("red cat")].mean(0))


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "words"),
    [pytest.param(2, (), marks=pytest.mark.slow), (3, ()), pytest.param(3, ("lora=default",), marks=pytest.mark.slow)],
)
def test_experts_are_divided_over_ranks_that_do_not_divide_them(short, tmp_path, ranks, words):
    settings = {"num_hidden_layers": 1, "num_local_experts": 5, "intermediate_size": 32}
    tiny_family_model("mixtral", **settings).save_pretrained(tmp_path / "moe")
    tiny_tokenizer().save_pretrained(tmp_path / "moe")
    alone = short.at("alone", f"model.name={tmp_path / 'moe'}", "trainer.max_steps=3", "optimizer.lr=1e-3", *words)
    spread = alone.at("spread")
    assert alone.train() == 0
    assert spread.train_on_ranks(ranks, "trainer=fsdp", fault=faults.Signal(1)) == [75] * ranks
    assert spread.train_on_ranks(ranks, "trainer=fsdp", fault=faults.Signal(2)) == [75] * ranks
    assert spread.train() == 0
    assert_same_curve(spread, alone)
    assert spread.series("experts/max_load") == pytest.approx(alone.series("experts/max_load"))
    assert min(alone.series("experts/max_load")) > 1
    assert stock_loss(spread.folder / "export") == pytest.approx(alone.series("val/loss")[-1], rel=1e-5)
