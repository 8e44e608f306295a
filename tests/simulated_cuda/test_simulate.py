"""The command that estimates a micro-batch."""

import json
import sys

import pytest
from transformers import AutoConfig

from benchmarks import simulate

HIDDEN, INNER, VOCABULARY, TOKENS = 4096, 8192, 1024, 1024


@pytest.mark.slow
def test_the_estimate_agrees_with_a_count_from_the_shape(run_simulated, tmp_path):
    shape = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_attention_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 8} | shape))
    printed = run_simulated("benchmarks.simulate", tmp_path, "--layers=1", f"--tokens={TOKENS}", "--json")
    result = json.loads(printed)

    assert result["simulated"] is True
    assert "H100" in result["card"]
    assert simulate.describe(result).startswith("Simulated, not measured")
    layer = 4 * HIDDEN**2 + 3 * HIDDEN * INNER
    products = 6 * TOKENS * (layer + 0.65 * VOCABULARY * HIDDEN)
    assert result["by_kind"]["products"]["seconds"] == pytest.approx(products / 750e12, rel=0.02)
    assert result["by_kind"]["attention"]["kernels"] == 2
    assert result["mfu_ceiling"] == pytest.approx(products / result["seconds"] / 989e12, rel=0.02)
    assert result["tokens_per_s"] == pytest.approx(TOKENS / result["seconds"])
    # Weights, gradients and Adam's moments in fp32, and a bf16 copy of the layer. So few tokens add little.
    state = 16 * (layer + 2 * VOCABULARY * HIDDEN) + 2 * layer
    assert state < result["peak_gib"] * 2**30 < 1.25 * state


@pytest.mark.slow
def test_compiling_leaves_the_products_and_fuses_the_rest(run_simulated):
    words = ["qwen7b", "--layers=2", "--tokens=4096", "--lora", "--json"]
    eager, compiled = (json.loads(run_simulated("benchmarks.simulate", *words, *own)) for own in ([], ["--compile"]))
    before, after = eager["by_kind"], compiled["by_kind"]
    assert "fused" not in before
    assert after["products"]["seconds"] == pytest.approx(before["products"]["seconds"], rel=0.03)
    assert after["attention"] == before["attention"]
    # The gate alone reads two wide tensors and writes one, and its backward pass reads three and writes two.
    least = 2 * 8 * 4096 * 18944 * 2 / 2.7e12
    assert least < after["fused"]["seconds"] < before["other"]["seconds"] - after["other"]["seconds"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "qwen7b --ranks=8 --auto=262144",
        "qwen7b --lora --auto=32768",
        "llama70b --layers=8 --ranks=8 --tokens=8192 --checkpointing=6",
        "qwen7b --layers=3 --ranks=8 --context-parallel=8 --tokens=65536 --sample-tokens=524288 --checkpointing",
        "qwen7b --layers=3 --lora --tokens=65536 --checkpointing --compile",
        "hybrid4b --layers=8 --ranks=8",
        "moe30b --ranks=8 --auto=262144",
        "qwen7b --layers=12 --lora --tokens=65536 --checkpointing --offload-activations --compile",
    ],
)
def test_the_memory_estimate_is_near_the_simulated_peak(run_simulated, words):
    result = json.loads(run_simulated("benchmarks.simulate", *words.split(), "--json"))
    assert result["estimated_gib"] == pytest.approx(result["peak_gib"], rel=0.1)


@pytest.mark.slow
def test_short_samples_are_not_padded_to_mamba_s_whole_chunks(run_simulated, tmp_path):
    AutoConfig.for_model("bamba", num_hidden_layers=2, attn_layer_indices=[1]).save_pretrained(tmp_path)
    long, short = (
        json.loads(run_simulated("benchmarks.simulate", str(tmp_path), "--lora", f"--sample-tokens={size}", "--json"))
        for size in (512, 64)
    )
    assert short["peak_gib"] < 1.1 * long["peak_gib"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["Qwen/Qwen2.5-7B"], "or a folder with a config.json"), (["qwen7b", "--tokens=0"], "at least 1")],
)
def test_bad_arguments_are_refused(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["simulate", *arguments])
    with pytest.raises(SystemExit, match="2"):
        simulate.main()
    assert message in capsys.readouterr().err
