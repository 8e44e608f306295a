"""Whole commands on a simulated card with values, from loading to the export's check."""

import pytest

from tests.helpers import read_jsonl


@pytest.mark.long
def test_train_and_evaluate_keep_host_and_device_apart(run_simulated, run):
    words = ["trainer.max_steps=2", "trainer.precision=auto", "verify.at_start=true", "model.attention=portable"]
    evaluate = ["evaluate", f"run_dir={run.folder}", "evaluate.max_new_tokens=2"]
    printed = run_simulated(
        "tests.simulated_cuda.with_values", *run.argv(*words, "logger.generations=1"), "--", *evaluate
    )
    assert "cuda, bf16-mixed" in printed
    assert "Export checked" in printed
    assert read_jsonl(run.folder / "metrics.jsonl")[-1]["step"] == 2
