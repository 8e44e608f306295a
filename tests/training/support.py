"""Runs `train` in this process or on forked ranks, and reads what it wrote."""

import faulthandler
import multiprocessing
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sft_app
from tests.families import tiny_family_model
from tests.helpers import read_jsonl, tiny_tokenizer

# Importing the libraries takes far longer than a tiny run, so ranks are forked from a process that has done it.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.training.preload"])
_PATIENCE = 180
# At the usual rate, a tiny random delta net magnifies fp32's rounding a hundredfold in four steps, on one rank too.
GENTLE = "optimizer.lr=1e-4"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@dataclass(frozen=True)
class Run:
    folder: Path
    words: tuple[str, ...]
    command: str = "train"

    def at(self, name, *more):
        """The same command with another run_dir beside this one."""
        return Run(self.folder.with_name(name), (*self.words, *more))

    def argv(self, *more):
        return [self.command, *self.words, f"run_dir={self.folder}", *more]

    def train(self, *more):
        return sft_app.main(self.argv(*more))

    def train_on_ranks(self, count, *more, fault=None):
        """Each rank's exit code, with the environment that srun gives. `fault` is called on each rank first."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        argv = self.argv(f"trainer.devices={count}", *more)
        ranks = [
            _FORKS.Process(target=_rank, args=(rank, count, port, argv, fault, self._log(rank)))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + _PATIENCE
        try:
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            return [process.exitcode for process in ranks]
        finally:
            for rank, process in enumerate(ranks):
                process.kill()
                print(f"--- rank {rank}\n{self.output(rank)}")

    def output(self, rank=0):
        return self._log(rank).read_text()

    def _log(self, rank):
        return self.folder.with_name(f"{self.folder.name}.rank{rank}.log")

    def lines(self, name="metrics.jsonl"):
        return read_jsonl(self.folder / name)

    def series(self, key):
        return [line[key] for line in self.lines() if key in line]

    def checkpoints(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self.folder.glob("checkpoints/step-*"))

    def weights(self):
        return load_file(self.folder / "export" / "model.safetensors")


def _rank(rank, count, port, argv, fault, log):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(
        SLURM_JOB_ID="1",
        SLURM_STEP_NUM_TASKS=str(count),
        SLURM_STEP_NUM_NODES="1",
        SLURM_PROCID=str(rank),
        SLURM_LOCALID=str(rank),
        MASTER_PORT=str(port),
    )
    faulthandler.dump_traceback_later(_PATIENCE - 5)  # shows where a rank hangs
    if fault:
        fault(pytest.MonkeyPatch())
    sys.exit(sft_app.main(argv))


def saved(folder, family, **settings):
    """The override that names a new tiny model of this family."""
    tiny_family_model(family, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return f"model.name={folder}"


def config_of(run, *more):
    return sft_app.load_config(run.argv(*more)[1:])


def untimed(lines):
    return [{key: value for key, value in line.items() if not key.startswith("throughput/")} for line in lines]


def assert_identical(run, reference):
    assert untimed(run.lines()) == untimed(reference.lines())
    assert run.lines("samples.jsonl") == reference.lines("samples.jsonl")
    torch.testing.assert_close(run.weights(), reference.weights(), rtol=0, atol=0)


def assert_same_curve(run, reference):
    assert run.series("step") == reference.series("step")
    for key in ("train/loss", "train/grad_norm", "train/lr", "val/loss", "tokens/total"):
        assert run.series(key) == pytest.approx(reference.series(key), rel=1e-5), key


def encode(tokenizer, chat):
    """Ids and labels under the test template, made without the product's code."""
    ids, labels = [], []
    for message in chat["messages"]:
        parts = (f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>", "\n")
        for index, part in enumerate(tokenizer.encode(text) for text in parts):
            ids += part
            labels += part if index == 1 and message["role"] == "assistant" else [-100] * len(part)
    return torch.tensor([ids]), torch.tensor([labels])


def step_samples(run, tokenizer, files):
    """For each step, (source, ids, labels) of its samples."""
    chats = {name: read_jsonl(path) for name, path in files.items()}
    for line in run.lines("samples.jsonl"):
        ids = (sample.split(":") for sample in line["samples"]["id"])
        yield [(source, *encode(tokenizer, chats[source][int(row) - 1])) for source, row in ids]
