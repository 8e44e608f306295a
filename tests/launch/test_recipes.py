"""Each GPU recipe composes, and trains once a tiny model and local files stand in for those on the Hub."""

import math

import pytest

from sft_app import main
from sft_app.config.compose import compose_config
from tests.helpers import random_chats, read_jsonl, write_jsonl


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "strategy", "devices", "lora"),
    [
        *((name, "fsdp", 8, False) for name in ("code_7b_fsdp", "code_hybrid", "code_moe", "code_moe_235b")),
        ("code_7b_hsdp", "hsdp", 8, False),
        *((name, "auto", 1, True) for name in ("code_7b_lora", "code_7b_qlora")),
    ],
)
def test_recipe_trains(recipe, strategy, devices, lora, tiny_model, tmp_path):
    config = compose_config([f"+experiment={recipe}"])
    assert (config.name, config.trainer.strategy, config.trainer.devices) == (recipe, strategy, devices)
    assert (config.lora.enabled, bool(config.model.quantize)) == (lora, "qlora" in recipe)

    words = [f"+experiment={recipe}", f"model.name={tiny_model}", f"run_dir={tmp_path / 'run'}"]
    for seed, (name, source) in enumerate(config.data.sources.items()):
        texts = [chat["messages"][0]["content"] for chat in random_chats(8, seed=seed)]
        rows = [{source.columns.prompt: text, source.columns.response: text} for text in texts]
        words.append(f"data.sources.{name}.path={write_jsonl(tmp_path / f'{name}.jsonl', rows)}")
    words += [f"data.cache_dir={tmp_path / 'cache'}", "trainer.devices=1", "logger=none", "logger.report=false"]
    words += ["trainer.max_steps=1", "batch.samples_per_step=16", "trainer.num_nodes=1", "trainer.expert_parallel=1"]
    assert main(["train", *words]) == 0

    last = read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]
    assert all(math.isfinite(last[f"train/loss/{name}"]) for name in config.data.sources)
    assert (tmp_path / "run" / "export" / "model.safetensors").is_file()


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["image_digits", pytest.param("image_7b_lora", marks=pytest.mark.torchvision)])
def test_an_image_recipe_trains(recipe, tmp_path):
    from qualify.vision_models import image_chats, save_vision_model

    rows, words = image_chats(tmp_path, 12), [f"+experiment={recipe}", f"run_dir={tmp_path / 'run'}"]
    model = save_vision_model(tmp_path / "model", "idefics3" if recipe == "image_digits" else "qwen2_5_vl")
    if recipe == "image_digits":
        rows = [{"image": path.name, "label": number} for number, path in enumerate(tmp_path.glob("*.png"))]
        words += [f"model.processor_args.{key}.longest_edge=16" for key in ("size", "max_image_size")]
        words += ["model.processor_args.image_seq_len=4"]
    words += [f"model.name={model}", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "trainer.max_steps=2"]
    assert main(["train", *words, f"data.cache_dir={tmp_path / 'cache'}", "logger=none", "logger.report=false"]) == 0
    assert (tmp_path / "run" / "export" / "processor_config.json").is_file()


def test_the_long_context_recipe_trains(tiny_model, chat_file, tmp_path):
    words = [f"model.name={tiny_model}", f"data.path={chat_file}", f"run_dir={tmp_path}", f"data.cache_dir={tmp_path}"]
    alone = [
        "trainer.devices=1",
        "trainer.max_steps=2",
        "trainer.context_parallel=1",
        "logger=none",
        "logger.report=false",
    ]
    assert main(["train", "+experiment=long_context", *words, *alone]) == 0
