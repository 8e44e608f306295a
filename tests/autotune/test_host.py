"""The forecast against published runs, and the disk's estimate against what runs really write."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.forecast import RUNS, forecast_speeds
from sft_app.autotune.hyperparameters import prepare_for
from sft_app.autotune.job import GIB, Settings
from sft_app.autotune.speed import network_gbps_of, step_seconds
from sft_app.checkpoint import checkpoints
from sft_app.profiling.profile import profile_run
from tests.autotune.test_estimates import job_of
from tests.helpers import save_tiny_model
from tests.training import faults
from tests.training.support import config_of


@pytest.mark.parametrize("published", RUNS, ids=lambda run: f"{run.shape}-{run.cards}")
def test_the_forecast_holds_each_published_speed(published):
    low, high = forecast_speeds(published)
    assert low < published.tokens_per_s < high


def test_a_slow_network_costs_most_where_the_shards_span_nodes():
    words = "profile.gpu=H100 trainer.devices=8 trainer.num_nodes=4 batch.tokens_per_step=4194304"
    job = job_of("qwen7b", words)
    assert (job.node_network_gbps, network_gbps_of(330e9), network_gbps_of(9e9)) == (3200, 3200, 100)
    typed, measured = job_of("qwen7b", f"{words} profile.network_gbps=100"), replace(job, network_gbps=100)
    fsdp, hsdp = (
        [step_seconds(one, Settings(strategy, 8192)) for one in (job, typed, measured)] for strategy in ("fsdp", "hsdp")
    )
    assert fsdp[1] == fsdp[2] > 3 * hsdp[1] > 3 * hsdp[0]
    assert fsdp[0] == pytest.approx(hsdp[0], rel=0.05)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Large enough that its weights outweigh the tokenizer and the indexes."""
    return save_tiny_model(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512, dtype="bfloat16")


@pytest.mark.parametrize("words", [(), ("lora=default", "lora.rank=128", "callbacks=ema", "checkpoint.keep=all")])
def test_the_estimated_sizes_are_those_that_are_written(run, wide_model, monkeypatch, words):
    words += f"model.name={wide_model}", "trainer.max_steps=4", "checkpoint.every_steps=1", "checkpoint.keep_best=false"
    run, sizes, publish = run.at("sized", *words, "checkpoint.every_minutes=null"), [], checkpoints.publish
    monkeypatch.setattr(checkpoints, "publish", lambda *parts: (sizes.append(size_of(run.folder)), publish(*parts)))
    host = profile_run(config := config_of(run), prepare_for(config)).host
    assert run.train("export.check=false") == 0
    written = size_of(run.folder / "checkpoints/step-00000004"), size_of(run.folder / "export")
    estimated = [GIB * size for size in (host.checkpoint_gib, host.export_gib, host.disk_gib)]
    assert estimated == pytest.approx([*written, max(*sizes, size_of(run.folder))], rel=0.03)


def test_a_run_that_cannot_fit_is_refused_and_a_resume_counts_its_checkpoints(run, monkeypatch, capsys):
    run, usage = run.at("run", "checkpoint.every_steps=1", "trainer.max_steps=4"), shutil.disk_usage
    one = GIB * profile_run(config := config_of(run), prepare_for(config)).host.checkpoint_gib

    def free_for(count):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=count * one))

    free_for(2.9)
    with monkeypatch.context() as patch:
        faults.no_weights(patch)
        assert run.train() == 2
    assert "The run needs" in capsys.readouterr().err
    free_for(3.1)
    assert run.train("trainer.stop_at_step=2") == 75
    assert "The run may need" in capsys.readouterr().err
    free_for(0.9)
    assert run.train() == 2
    free_for(1.1)
    assert run.train() == 0
