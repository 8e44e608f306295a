"""`train` under a memory limit, and with compiled layers."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from sft_app.autotune import search
from sft_app.model import layer_runner
from sft_app.run import tuning
from tests.checkpoint.test_resume import stop_at
from tests.helpers import save_tiny_model
from tests.training.support import Run, assert_same_curve

SETTINGS = re.compile(r"Settings: (.*); ([\d.]+) GiB of ([\d.]+) in a trial")
LIMITS = (1, 0.012, 0.006)


def limit(gib):
    return f"trainer.memory_limit_gib={gib}"


def picked(output):
    ((settings, used, allowed),) = SETTINGS.findall(" ".join(output.split()))
    assert float(used) <= float(allowed)
    return settings


@pytest.fixture(scope="module")
def plain(base_words, tmp_path_factory):
    """A finished run with `auto` off. Its weights, gradients and Adam's moments take 0.004 GiB."""
    folder = tmp_path_factory.mktemp("plain")
    model = save_tiny_model(folder / "model", num_hidden_layers=4, hidden_size=64, intermediate_size=256)
    words = (*base_words, f"model.name={model}", "batch.tokens_per_step=1024", "trainer.max_steps=4")
    run = Run(folder / "run", words)
    assert run.train() == 0
    return run


@pytest.fixture
def run(plain, tmp_path):
    return Run(tmp_path / "run", plain.words)


def test_three_limits_give_three_settings_and_one_curve(run, plain, capsys):
    settings = []
    for gib in LIMITS:
        limited = run.at(str(gib), limit(gib), "verify.at_start=true")
        assert limited.train() == 0
        settings.append(picked(capsys.readouterr().out))
        assert_same_curve(limited, plain)
    assert len(set(settings)) == 3
    assert settings[0].startswith("micro-batches of 1,024 tokens, no recomputation")
    assert "layers recomputed" in settings[2]


def test_a_run_resumes_under_another_limit(run, plain, capsys):
    stop_at(run, 2, limit(LIMITS[0]))
    before = picked(capsys.readouterr().out)
    assert run.checkpoints() == [2]
    assert run.train(limit(LIMITS[2])) == 0
    assert picked(capsys.readouterr().out) != before
    assert_same_curve(run, plain)


@pytest.mark.long
@pytest.mark.parametrize(("gib", "strategy"), [pytest.param(1, "DDP", marks=pytest.mark.slow), (0.0045, "FSDP")])
def test_ranks_shard_only_if_they_have_to(run, plain, gib, strategy):
    assert run.train_on_ranks(2, limit(gib)) == [0, 0]
    assert picked(run.output()).split(", ")[-1].startswith(strategy)
    assert_same_curve(run, plain)


@pytest.mark.slow
def test_weights_that_stay_gathered_give_the_same_curve(run, plain):
    words = "trainer=fsdp", "batch.tokens_per_micro_batch=128", "verify.at_start=true", limit(1)
    assert run.train_on_ranks(2, *words) == [0, 0]
    assert picked(run.output()).endswith("FSDP with weights kept gathered")
    assert_same_curve(run, plain)


@pytest.mark.parametrize(("gib", "source"), [(0.002, "an estimated"), (0.0046, "as a trial showed")])
def test_a_run_that_cannot_fit_says_what_would(run, capsys, gib, source):
    assert run.train(limit(gib)) == 1
    message = " ".join(capsys.readouterr().err.split())
    assert source in message
    assert not run.checkpoints()
    assert run.train(re.search(r"change first: (\S+): the same steps", message)[1]) == 0


def test_the_trial_corrects_an_estimate_that_is_too_low(run, plain, monkeypatch, capsys):
    real = search.estimate_memory

    def blind_to_most_activations(job, settings):
        estimate = real(job, settings)
        return type(estimate)(**vars(estimate) | {"total_gib": 0.004 + (estimate.total_gib - 0.004) / 4})

    monkeypatch.setattr(search, "estimate_memory", blind_to_most_activations)
    assert run.train(limit(0.012)) == 0
    assert not picked(capsys.readouterr().out).startswith("micro-batches of 1,024 tokens, no recomputation")
    assert_same_curve(run, plain)


@dataclass
class OutOfMemoryAbove:
    tokens: int

    def __call__(self, patch):
        trial = tuning.run_memory_trial

        def limited(spec, *args, **kwargs):
            peak = trial(spec, *args, **kwargs)
            if spec.settings.tokens_per_micro_batch > self.tokens and spec.ranks.rank == 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return peak

        patch.setattr(tuning, "run_memory_trial", limited)


def test_all_ranks_follow_one_that_runs_out_of_memory_in_the_trial(run, plain):
    words = limit(0.02), "model.gradient_checkpointing=false"
    assert run.train_on_ranks(2, *words, fault=OutOfMemoryAbove(256)) == [0, 0]
    assert int(re.search(r"\d+", picked(run.output()))[0]) <= 256
    assert_same_curve(run, plain)


def crashing(function):
    raise RuntimeError("no C++ compiler")


def miscompiled(function):
    return lambda *args, **kwargs: 1.01 * function(*args, **kwargs)


@pytest.mark.parametrize("compiler", [crashing, miscompiled])
def test_a_compiler_that_fails_costs_one_line(run, plain, monkeypatch, capsys, compiler):
    monkeypatch.setattr(layer_runner, "compile_once", compiler)
    monkeypatch.setattr("sft_app.model.losses.chunking.compile_once", lambda function: function)
    monkeypatch.setattr(tuning, "keep_compiled_code_in", lambda folder: None)
    assert run.train("model.compile=true", "verify.at_start=true") == 0
    output = " ".join("".join(capsys.readouterr()).split())
    assert output.count("Compiling failed") == output.count("The layers run eagerly") == 1
    assert_same_curve(run, plain)


@pytest.mark.slow
def test_compiled_fsdp_ranks_never_recompile_and_a_restart_builds_nothing(run, tmp_path):
    words = "trainer.max_steps=50", f"data.cache_dir={tmp_path / 'cache'}", "packing.share_prefixes=true"
    words += "scheduler=constant", "scheduler.warmup_steps=0", "trainer.val_every_steps=25"
    eager = run.at("eager", *words)
    assert eager.train() == 0
    more = "model.compile=true", "verify.at_start=true", "trainer=fsdp", "trainer.devices=2", limit(0.008)
    compiled = run.at("compiled", *words, *more)

    def train(*last):
        command = [sys.executable, "-m", "sft_app", *compiled.argv(*last)]
        environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
        environment["TORCH_LOGS"] = "recompiles"
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout
        assert re.search(r"layers recomputed, compiled, FSDP", picked(done.stdout))
        assert "Recompiling" not in done.stdout.partition("Check passed")[2]
        assert "Warning" not in done.stdout
        return set(Path(tmp_path / "cache" / "compiled").rglob("*.so"))

    built = train("trainer.max_steps=25")
    assert built
    assert train() == built
    assert_same_curve(compiled, eager)
