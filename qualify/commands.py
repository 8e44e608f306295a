"""Runs the `sft-app` commands, each in new processes, and reads the files that they write."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import sft_app
from qualify import processes
from qualify.context import Context, require
from qualify.data import Row, read_jsonl
from sft_app.config.compose import READ_SAVED_CONFIG

Main = Callable[[Sequence[str]], int]
_QUIET = ("logger=none", "logger.report=false", "logger.generations=0")


@dataclass
class Run:
    """A run folder and its overrides, of which the later ones win."""

    context: Context
    name: str
    overrides: Sequence[str]
    ranks: int = 1  # started as a launcher starts them
    output: str = ""  # of the last command

    @property
    def folder(self) -> Path:
        return self.context.scratch / "runs" / self.name

    @property
    def shares_a_card(self) -> bool:
        return 0 < self.context.machine.cards < self.ranks

    def command(self, name: str, *, kill_in_step: int | None = None, main: Main = sft_app.main) -> "Run":
        """Fails the check unless the command succeeds or, with `kill_in_step`, lives until its SIGKILL."""
        cache = f"data.cache_dir={self.context.scratch / 'cache'}"
        per_node = 1 if self.shares_a_card else self.ranks
        words = [*_QUIET, cache, f"trainer.devices={per_node}", *self.overrides]
        argv = [name, *([] if name in READ_SAVED_CONFIG else words), f"run_dir={self.folder}"]
        print("$ sft-app", *argv, flush=True)
        offset = self.context.log.stat().st_size
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        method = self.context.machine.start_method
        ranks = [
            processes.start(method, _rank, main, argv, self._environment(rank, port), kill_in_step)
            for rank in range(self.ranks)
        ]
        while not any(rank.exitcode for rank in ranks) and any(rank.is_alive() for rank in ranks):
            time.sleep(0.02)
        code = next((rank.exitcode for rank in ranks if rank.exitcode), 0)
        for rank in ranks:
            rank.join(0 if kill_in_step else 2)  # another rank may be about to print the cause
            rank.kill()
            rank.join()
        self.output = self.context.log.read_bytes()[offset:].decode(errors="replace")
        if kill_in_step:
            steps = len(self.series("train/loss")) if (self.folder / "metrics.jsonl").exists() else 0
            as_planned = ranks[0].exitcode == -signal.SIGKILL and steps == kill_in_step - 1
            require(as_planned, f"`{name}` {processes.ending(code)} after {steps} steps: {self._cause()}")
        else:
            require(code == 0, f"`{name}` {processes.ending(code)}: {self._cause()}")
        return self

    def lines(self, name: str = "metrics.jsonl") -> list[Row]:
        return read_jsonl(self.folder / name)

    def series(self, metric: str) -> list[float]:
        return [line[metric] for line in self.lines() if metric in line]

    def _environment(self, rank: int, port: int) -> dict[str, object]:
        if self.ranks == 1:
            return {}
        place = {"RANK": rank, "WORLD_SIZE": self.ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if not self.shares_a_card:
            return place | {"LOCAL_RANK": rank}
        # NCCL refuses two ranks of one host on one card. So each poses as a node, and they talk over loopback.
        return place | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": 1}

    def _cause(self) -> str:
        lines = self.output.strip().splitlines() or ["no output"]
        return next((line for line in reversed(lines) if "error: " in line.lower()), lines[-1])[:400]


def _rank(main: Main, argv: list[str], environment: dict[str, object], kill_in_step: int | None) -> None:
    os.environ.update({name: str(value) for name, value in environment.items()})
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    if kill_in_step and rank == 0:
        # From inside, since a small model's run would be over before a watching process had noticed the step.
        log = Path(argv[-1].removeprefix("run_dir=")) / "samples.jsonl"

        def kill_when_due(*_: object) -> None:
            if log.exists() and len(read_jsonl(log)) == kill_in_step - 1:
                os.kill(os.getpid(), signal.SIGKILL)

        register_optimizer_step_pre_hook(kill_when_due)
    sys.exit(main(argv))
