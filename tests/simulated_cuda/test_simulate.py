"""The command that estimates a micro-batch."""

import json
import sys

import pytest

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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["Qwen/Qwen2.5-7B"], "or a folder with a config.json"), (["qwen7b", "--tokens=0"], "at least 1")],
)
def test_bad_arguments_are_refused(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["simulate", *arguments])
    with pytest.raises(SystemExit, match="2"):
        simulate.main()
    assert message in capsys.readouterr().err
