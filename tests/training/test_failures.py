"""Bad input, spikes, values that are not finite, and lack of memory."""

import random
import re
import string

import numpy as np
import pytest
import torch
from transformers import GPT2Config

from sft_app.checkpoint.schedule import Schedule
from sft_app.checkpoint.state import TrainingState
from sft_app.config.training import SchedulerConfig
from sft_app.run.spikes import find_spike
from tests.helpers import random_chats, save_tiny_model, tiny_tokenizer, write_jsonl
from tests.training import faults
from tests.training.support import assert_identical


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.path=missing.jsonl"], "missing.jsonl"),
        (["model.name=/no/such/model"], "model.name"),
        (["optimizer.lrr=1"], "optimizer.lr"),
        (["batch.tokens_per_micro_batch=8"], "tokens_per_micro_batch"),
        (["data.exclude=[data:9999]"], "data:9999"),
        (["model.attention=flash"], "model.attention"),
        (["trainer=fsdp", "trainer.precision=16-mixed"], "fp16"),
        (["trainer.num_nodes=2"], "launcher"),
        (["lora=default", "lora.target_modules=[nothing]"], "q_proj"),
        (["lora=default", "lora.target_modules=[q_proj,v_prj]"], "v_prj"),
    ],
)
def test_bad_input_exits_2_before_any_weights_load(run, monkeypatch, capsys, words, message):
    faults.no_weights(monkeypatch)
    assert run.train(*words) == 2
    assert message in capsys.readouterr().err
    assert not run.folder.exists()


def test_samples_beyond_a_rope_models_context_get_a_warning(run, tmp_path, capsys):
    model = save_tiny_model(tmp_path / "short", max_position_embeddings=16)
    assert run.train(f"model.name={model}", "trainer.max_steps=1") == 0
    assert "context of 16" in capsys.readouterr().err


def test_samples_beyond_learned_positions_are_refused(run, tmp_path, capsys):
    GPT2Config(n_positions=16).save_pretrained(tmp_path / "short")
    tiny_tokenizer().save_pretrained(tmp_path / "short")
    assert run.train(f"model.name={tmp_path / 'short'}") == 2
    assert "data.max_length=16" in capsys.readouterr().err


@pytest.mark.slow
def test_one_garbled_row_among_a_thousand_is_named_in_the_log_line(run, tmp_path, capsys):
    first = run.at("first", "trainer.max_steps=40", "optimizer.lr=1e-2", "data.val_fraction=0")
    assert first.train() == 0  # stands in for a pretrained model
    chats, rng = random_chats(1000, seed=1), random.Random(0)
    chats[616]["messages"][1]["content"] = "".join(rng.choices(string.ascii_letters + string.punctuation, k=30))
    data = write_jsonl(tmp_path / "thousand.jsonl", chats)
    words = (f"model.name={first.folder / 'export'}", f"data.path={data}", "data.val_fraction=0")
    capsys.readouterr()

    assert run.train(*words, "trainer.max_steps=null", "batch.tokens_per_step=4096", "data.max_length=512") == 0
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "spike" in line]
    assert re.findall(r"\((\S+) line (\d+)", line) == [(str(data), "617")]
    (spike,) = run.lines("spikes.jsonl")
    assert (spike["kind"], [sample["id"] for sample in spike["samples"]]) == ("spike", ["data:617"])
    assert "data:617" in run.lines("samples.jsonl")[spike["step"] - 1]["samples"]["id"]


def noisy_step(rng, levels):
    """Forty samples whose tokens' losses are heavy-tailed around their domain's level."""
    domains = rng.choice(list(levels), 40).tolist()
    targets = rng.integers(1, 200, 40)
    losses = [
        rng.gamma(0.5 * n, 2 * levels[name] * rng.uniform(0.7, 1.3)) for name, n in zip(domains, targets, strict=True)
    ]
    return np.array(losses), targets, domains


def test_noise_and_hard_domains_are_no_spike_but_a_jump_of_the_whole_step_is():
    rng, progress = np.random.default_rng(0), TrainingState(Schedule.of(SchedulerConfig(), 100))
    spikes = [find_spike(progress, *noisy_step(rng, {"easy": 0.3, "hard": 1.5})) for _ in range(100)]
    assert sum(map(bool, spikes)) <= 2
    losses, targets, domains = noisy_step(rng, {"easy": 0.3, "hard": 1.5})
    assert len(find_spike(progress, losses + 1.0 * targets, targets, domains)) == 40


def test_a_fast_falling_loss_does_not_hide_a_bad_sample():
    rng, progress = np.random.default_rng(0), TrainingState(Schedule.of(SchedulerConfig(), 100))
    targets, domains = np.full(8, 30), ["data"] * 8
    for level in np.geomspace(6, 0.6, 16):
        assert not find_spike(progress, rng.normal(level, 0.1, 8) * targets, targets, domains)
    means = np.array([0.6, 0.5, 0.6, 4.5, 0.7, 0.6, 0.5, 0.6])
    assert find_spike(progress, means * targets, targets, domains) == [3]


def test_a_sample_with_a_loss_that_is_not_finite_is_named_and_never_applied(run, unbroken, monkeypatch, capsys):
    culprit = unbroken.lines("samples.jsonl")[2]["samples"]["id"][1]
    weights = {}

    def spoil(model, inputs, loss):
        spoilt = torch.tensor([sample == culprit for sample in inputs[0].sample_ids])
        return loss._replace(sample_losses=loss.sample_losses.masked_fill(spoilt, torch.nan))

    def watch(module, step):
        weights[step] = next(module.parameters()).detach().clone()
        if step == 1:
            module.model.register_forward_hook(spoil)

    faults.before_step(monkeypatch, watch)
    assert run.train() == 0
    assert torch.equal(weights[3], weights[4])
    assert not torch.equal(weights[4], weights[5])
    assert f"Skipped step 3: its loss is not finite, in {culprit} (" in capsys.readouterr().err
    (record,) = run.lines("spikes.jsonl")
    assert (record["kind"], record["loss"], record["samples"][0]["id"]) == ("non_finite", None, culprit)
    assert "NaN" not in (run.folder / "metrics.jsonl").read_text()


def test_three_skipped_steps_in_a_row_end_the_run_with_the_last_good_checkpoint(run, unbroken, capsys):
    with pytest.MonkeyPatch.context() as patch:
        faults.InfiniteGradient((4, 5, 6))(patch)
        assert run.train("checkpoint.every_steps=1", "checkpoint.keep=1") == 1
    assert "data.exclude" in capsys.readouterr().err
    assert run.checkpoints() == [3]
    assert run.train() == 0
    assert_identical(run, unbroken)


def test_a_step_whose_samples_are_all_excluded_changes_no_weight(run, unbroken, monkeypatch):
    excluded, weights = unbroken.lines("samples.jsonl")[1]["samples"]["id"], {}
    faults.before_step(
        monkeypatch, lambda module, step: weights.update({step: next(module.parameters()).detach().clone()})
    )
    assert run.train(f"data.exclude=[{','.join(excluded)}]", "trainer.max_steps=3") == 0
    assert torch.equal(weights[2], weights[3])
    assert run.lines()[2]["tokens/per_step"] == 0
    assert "train/loss" not in run.lines()[2]


def test_out_of_memory_names_the_keys_to_change(run, monkeypatch, capsys):
    faults.before_step(monkeypatch, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert run.train("batch.tokens_per_micro_batch=384") == 1
    message = capsys.readouterr().err
    assert "Out of memory" in message
    assert "batch.tokens_per_micro_batch=192" in message
    assert "model.gradient_checkpointing=true" in message
