"""Several CPU ranks over gloo."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sft_app
from tests.helpers import random_chats, save_tiny_model, tiny_tokenizer, write_jsonl
from tests.training import faults
from tests.training.support import Run, assert_identical, assert_same_curve

STRATEGIES = {
    "ddp": (2, "trainer=ddp"),
    "fsdp": (2, "trainer=fsdp"),
    "hsdp": (4, "trainer=hsdp", "trainer.shard_size=2"),
}


@pytest.fixture(scope="module")
def one_rank(request, base_words, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "tied":
        words = ("verify.at_start=true", "trainer.val_every_steps=4")
    elif request.param == "untied":
        model = save_tiny_model(folder / "model", tie_word_embeddings=False)
        words = (f"model.name={model}", "model.gradient_checkpointing=true", "packing.share_prefixes=true")
    else:
        words = ("lora=default", "model.gradient_checkpointing=true", "model.chat_template=chatml")
    run = Run(folder / "run", (*base_words, *words))
    assert run.train() == 0
    return run


QUICK = {("tied", "ddp"), ("tied", "fsdp"), ("lora", "fsdp"), ("untied", "hsdp")}


@pytest.mark.parametrize(
    ("one_rank", "strategy"),
    [
        pytest.param(model, strategy, marks=[] if (model, strategy) in QUICK else pytest.mark.slow)
        for model in ("tied", "untied", "lora")
        for strategy in STRATEGIES
    ],
    indirect=["one_rank"],
)
def test_ten_steps_equal_those_of_one_rank(one_rank, strategy):
    """A step has three packs, which neither two nor four ranks divide."""
    ranks, *words = STRATEGIES[strategy]
    run = one_rank.at(strategy)
    assert run.train_on_ranks(ranks, *words) == [0] * ranks
    assert_same_curve(run, one_rank)
    assert max(run.lines("samples.jsonl")[0]["samples"]["rank"]) == ranks - 1
    torch.testing.assert_close(run.weights(), one_rank.weights(), rtol=0, atol=2e-4)


@pytest.mark.slow
def test_one_sample_on_four_ranks(run, tmp_path):
    data = write_jsonl(tmp_path / "one.jsonl", random_chats(1))
    model = save_tiny_model(tmp_path / "untied", tie_word_embeddings=False)
    alone = run.at("alone", f"data.path={data}", f"model.name={model}", "data.val_fraction=0", "trainer.max_steps=2")
    assert alone.train() == 0
    spread = alone.at("spread")
    assert spread.train_on_ranks(4, "trainer=fsdp") == [0] * 4
    assert len(spread.lines("samples.jsonl")[0]["samples"]["id"]) == 1
    assert_same_curve(spread, alone)


@pytest.mark.long
@pytest.mark.parametrize(
    "words",
    [
        ("trainer=fsdp", "trainer.precision=bf16-mixed", "model.gradient_checkpointing=true"),
        pytest.param(("trainer=fsdp", "trainer.precision=bf16-mixed", "lora=default"), marks=pytest.mark.slow),
        ("trainer=ddp", "trainer.precision=16-mixed"),
    ],
    ids=["fsdp-bf16", "fsdp-bf16-lora", "ddp-fp16"],
)
def test_mixed_precision_on_two_ranks_follows_fp32(run, words):
    fp32 = run.at("fp32", "trainer.max_steps=3", *words[2:])
    mixed = fp32.at("mixed", *words)
    assert fp32.train() == 0
    assert mixed.train_on_ranks(2, "verify.at_start=true") == [0, 0]
    assert mixed.series("train/loss") != fp32.series("train/loss")
    for key, tolerance in (("train/loss", 5e-3), ("train/grad_norm", 3e-2)):
        assert mixed.series(key) == pytest.approx(fp32.series(key), rel=tolerance)


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_auxiliary_loss_of_experts_does_not_depend_on_the_ranks(run, tmp_path, strategy):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    tokenizer = tiny_tokenizer()
    config = AutoConfig.for_model(
        "mixtral",
        vocab_size=len(tokenizer),
        num_key_value_heads=2,
        num_local_experts=4,
        router_aux_loss_coef=0.1,
        **sizes,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "moe")
    tokenizer.save_pretrained(tmp_path / "moe")
    alone = run.at("alone", f"model.name={tmp_path / 'moe'}", "trainer.max_steps=3")
    spread = alone.at("spread")
    assert alone.train() == 0
    assert spread.train_on_ranks(2, f"trainer={strategy}") == [0, 0]
    assert_same_curve(spread, alone)
    assert len(alone.series("train/aux_loss")) == 3
    assert spread.series("train/aux_loss") == pytest.approx(alone.series("train/aux_loss"), rel=1e-5)


def test_a_run_moves_between_rank_counts_strategies_and_layouts(run, unbroken):
    assert run.train_on_ranks(2, "trainer=fsdp", fault=faults.Signal(3, signal.SIGTERM, rank=1)) == [75, 75]
    assert "To resume" in run.output(0)
    assert not run.output(1).strip()
    assert len(list(run.folder.glob("checkpoints/step-00000003/*.distcp"))) == 2
    assert run.train_on_ranks(1, "packing=pad", fault=faults.Signal(5, signal.SIGUSR1)) == [75]
    assert run.train_on_ranks(2, "trainer=fsdp", fault=faults.Signal(7, signal.SIGINT, rank=0)) == [75, 75]
    assert run.train_on_ranks(2, "trainer=ddp", "batch.tokens_per_micro_batch=256") == [0, 0]
    assert_same_curve(run, unbroken)


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_the_same_command_finishes_it(run):
    run = run.at("killed", "trainer=fsdp", "trainer.max_steps=5", "checkpoint.every_steps=2", "model.dropout=0.1")
    reference = run.at("reference")
    assert reference.train_on_ranks(2) == [0, 0]
    assert run.train_on_ranks(2, fault=faults.Signal(3, signal.SIGKILL, rank=1)) == [1, -signal.SIGKILL]
    assert "lost contact" in run.output(0)
    assert "Traceback" not in run.output(0)
    assert run.train_on_ranks(2, fault=faults.KillInSave(4)) == [-signal.SIGKILL, 1]
    assert run.train_on_ranks(2) == [0, 0]
    assert_identical(run, reference)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_infinite_gradient_on_one_rank_is_applied_by_none(run, monkeypatch, strategy):
    run = run.at("spread", "trainer.max_steps=4")
    assert run.train_on_ranks(2, f"trainer={strategy}", fault=faults.InfiniteGradient((2,), rank=1)) == [0, 0]
    assert [line["step"] for line in run.lines() if "train/skipped" in line] == [2]
    faults.InfiniteGradient((2,))(monkeypatch)
    alone = run.at("alone")
    assert alone.train() == 0
    assert_same_curve(run, alone)


def test_a_full_disk_on_one_rank_fails_all_and_keeps_the_last_checkpoint(run):
    words = ("trainer=fsdp", "checkpoint.every_steps=2", "checkpoint.keep=1")
    assert run.train_on_ranks(2, *words, fault=faults.SmallFilesOnly(3, rank=1)) == [1, 1]
    assert "Could not write" in run.output(0)
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-00000002"]


@pytest.mark.slow
def test_tokenizing_may_outlast_the_timeout(run):
    words = ("trainer.max_steps=1", "data.val_fraction=0", "trainer.timeout_minutes=0.1")
    assert run.train_on_ranks(2, *words, fault=faults.SlowTokenizing(8)) == [0, 0]


def test_bad_input_is_reported_once_and_every_rank_exits_2(run):
    assert run.train_on_ranks(2, "data.path=missing.jsonl") == [2, 2]
    assert "missing.jsonl" in run.output(0)
    assert not run.output(1).strip()


@pytest.mark.long
def test_the_plain_command_starts_its_own_ranks_in_one_default_run_dir(run, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    faults.Signal(9)(monkeypatch)
    assert sft_app.main(["train", *run.words, "trainer=fsdp", "trainer.devices=2"]) == 75
    assert not torch.distributed.is_initialized()
    assert not [key for key in os.environ.keys() - environment.keys() if "RANK" in key or "SOCKET" in key]

    (folder,) = tmp_path.glob("runs/sft/*")
    assert len(list(folder.glob("checkpoints/step-00000009/*.distcp"))) == 2
    resumed = Run(folder, run.words)
    assert resumed.train() == 0
    assert_same_curve(resumed, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_killing_a_rank_of_the_plain_command_leaves_no_process(run, victim):
    import psutil

    command = [sys.executable, "-m", "sft_app", *run.argv("trainer.devices=2", "trainer.max_steps=100000")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            assert any(line.startswith("step ") for line in job.stdout)
            first = psutil.Process(job.pid)
            ranks = [first, *(child for child in first.children() if "sft_app" in child.cmdline())]
            ranks[victim].kill()
            output = job.communicate(timeout=60)[0]  # ends once every process has closed the pipe
        finally:
            job.kill()
    assert job.returncode == (1 if victim else -signal.SIGKILL)
    assert not victim or "Rank 1 was killed by signal 9" in output


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_stop_resume_and_equal_one(run, unbroken, strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert run.train_on_ranks(2, f"trainer={strategy}", fault=faults.Signal(4, rank=1)) == [75, 75]
    assert run.train_on_ranks(2, f"trainer={strategy}") == [0, 0]
    assert_same_curve(run, unbroken)


def print_timeouts(patch):
    def show(module, step):
        groups = next(module.model.parameters()).device_mesh.get_all_groups()
        print("timeouts", *(group._get_backend(torch.device("cpu")).options._timeout for group in groups))

    faults.before_step(patch, show)


def test_the_groups_of_hsdp_wait_as_long_as_the_config_says(run):
    words = ("trainer=hsdp", "trainer.shard_size=1", "trainer.timeout_minutes=47", "trainer.max_steps=1")
    assert run.train_on_ranks(2, *words, fault=print_timeouts) == [0, 0]
    assert "timeouts 0:47:00 0:47:00" in run.output(0)
