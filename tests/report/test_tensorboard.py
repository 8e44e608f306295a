import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sft_app import main
from tests.helpers import read_jsonl


def test_events_equal_metrics_jsonl_after_a_resume_that_repeats_steps(overrides, tmp_path):
    run_dir = tmp_path / "run"
    words = ["train", *overrides, "logger=tensorboard", "checkpoint.every_steps=2", "checkpoint.keep_best=false"]
    assert main([*words, "trainer.max_steps=3"]) == 0
    shutil.rmtree(max((run_dir / "checkpoints").iterdir()))  # as if killed before the last save
    assert main([*words, "trainer.max_steps=4", "logger.generations=1", "logger.send_text=true"]) == 0

    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    logged = [(event.step, name, event.value) for name in events.Tags()["scalars"] for event in events.Scalars(name)]
    lines = read_jsonl(run_dir / "metrics.jsonl")
    expected = [(line["step"], name, value) for line in lines for name, value in line.items() if name != "step"]
    assert sorted(logged) == [(step, name, pytest.approx(value, rel=1e-6)) for step, name, value in sorted(expected)]
    assert events.Tags()["histograms"] == ["packing/fill_rate_histogram"]
    (generations,) = events.Tensors("generations/text_summary")
    assert b"&lt;|im_start|&gt;user" in generations.tensor_proto.string_val[0]
