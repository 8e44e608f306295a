"""Runs the scripts of examples/, on a tiny model."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

import sft_app
from benchmarks.simulated_cuda.shapes import SHAPES

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_script(name, run, monkeypatch, *more):
    monkeypatch.setattr(sys, "argv", [name, *run.argv(*more)[1:]])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert run.weights()


def test_the_subclass(run, monkeypatch):
    run_script("subclass.py", run, monkeypatch)
    assert max(run.series("train/lr")) == pytest.approx(3e-4)
    assert len(run.series("train/perplexity")) == 10


def test_rows_from_python(run, monkeypatch):
    run_script("rows_from_python.py", run, monkeypatch, "data.path=null")
    assert run.series("val/loss")[-1] < run.series("val/loss")[0]


def test_the_yaml_file_fits_a_7b_model_on_24_gb_and_trains_a_tiny_one(run, tiny_model, chat_file, tmp_path):
    file, large = str(EXAMPLES / "7b_lora.yaml"), tmp_path / "7b"
    AutoConfig.for_model(**SHAPES["qwen7b"]).save_pretrained(large)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(large)
    words = [
        f"model.name={large}",
        f"data.path={chat_file}",
        f"data.cache_dir={tmp_path}/cache",
        f"run_dir={tmp_path}/p",
    ]
    assert sft_app.main(["profile", file, *words, "profile.gpu=h100", "trainer.memory_limit_gib=22"]) == 0
    assert json.loads((tmp_path / "p" / "profile.json").read_text())["forecast"]["fits"]
    assert sft_app.main(["train", file, *run.argv("trainer.max_steps=2")[1:]]) == 0
    assert sft_app.load_config([str(run.folder / "config.yaml")]).lora.rank == 32
