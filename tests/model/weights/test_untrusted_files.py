"""Files that could run code are refused with the cause, and nothing in them runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sft_app import main
from sft_app.config.model import ModelConfig
from sft_app.data.chat.tokenizer import load_tokenizer
from sft_app.errors import InputError
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.loading import load_model
from tests.families import tiny_config


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_pickled_weights_are_read_only_if_they_are_plain_tensors(folder, run, capsys):
    weights, pickled = load_file(folder / "model.safetensors"), folder / "pytorch_model.bin"
    torch.save(weights, pickled)
    (folder / "model.safetensors").rename(folder / "elsewhere")
    loaded = load_model(ModelConfig(str(folder)), dtype=torch.float32)
    assert torch.equal(loaded.model.norm.weight, weights["model.norm.weight"])

    torch.save(weights | {"extra": Touches(folder / "ran")}, pickled)
    assert run.train(f"model.name={folder}") == 2
    assert "could run code" in capsys.readouterr().err
    (folder / "adapter_model.bin").write_bytes(pickled.read_bytes())
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "base"}')
    with pytest.raises(InputError, match=r"adapter_model\.bin is a pickle"):
        SavedAdapter(folder)
    assert not (folder / "ran").exists()

    (folder / "adapter_config.json").unlink()
    torch.save(list(weights.values()), pickled)
    with pytest.raises(InputError, match="no named tensors"):
        load_model(ModelConfig(str(folder)), dtype=torch.float32)
    for content in (b"", b"not a pickle"):
        pickled.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            load_model(ModelConfig(str(folder)), dtype=torch.float32)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_tokenizer_that_needs_its_code_names_the_key(folder, family, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked on the terminal"))
    tiny_config(family).save_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\n")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        load_tokenizer(ModelConfig(str(folder)))
    assert not (folder / "ran").exists()


def test_exporting_a_checkpoint_whose_tokenizer_needs_its_code_names_the_key(folder, run, capsys):
    code = "import transformers\n\nclass CustomTokenizer(transformers.PreTrainedTokenizerFast): ...\n"
    (folder / "custom.py").write_text(code)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "CustomTokenizer", "auto_map": {"AutoTokenizer": [None, "custom.CustomTokenizer"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert run.train(f"model.name={folder}", "model.trust_remote_code=true", "trainer.max_steps=1") == 0
    assert main(["export", f"run_dir={run.folder}", "model.trust_remote_code=false"]) == 2
    assert "model.trust_remote_code=true" in capsys.readouterr().err
