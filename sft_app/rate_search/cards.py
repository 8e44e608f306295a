"""Runs trials side by side, each as a process with its own GPUs."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from sft_app.autotune.job import GIB
from sft_app.autotune.search import USABLE_SHARE, choose_settings, gib
from sft_app.config import Config
from sft_app.console import say
from sft_app.data.prepare import PreparedData
from sft_app.distributed.ranks import visible_gpus
from sft_app.errors import InputError
from sft_app.model.weights.configs import load_model_config
from sft_app.model.weights.trainable import trainable_model
from sft_app.packing.plan import Plan
from sft_app.profiling.forecast import estimated_job
from sft_app.run.spec import teacher_shape, vocabulary_of, workload_of
from sft_app.signals import stop_signals

_POLL_SECONDS = 0.2


def visible_cards(config: Config) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    count, named = visible_gpus(config.trainer), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def card_gib() -> float:
    return float(torch.cuda.get_device_properties(0).total_memory / GIB)


def cards_per_trial(config: Config, data: PreparedData, plan: Plan, cards: int) -> int:
    """`trainer.devices`, or else the fewest cards on which the run is estimated to fit."""
    if config.trainer.devices:
        return config.trainer.devices
    vocabulary = vocabulary_of(data, load_model_config(config.model), config.model.adapter)
    model, work = trainable_model(config, vocabulary, torch.float32, empty=True), workload_of(config, data, plan)
    teacher = teacher_shape(config, data, work.longest)
    for count in range(1, cards):
        trainer = replace(config.trainer, devices=count, memory_limit_gib=config.trainer.memory_limit_gib or card_gib())
        try:
            job = replace(estimated_job(replace(config, trainer=trainer), model, work), teacher=teacher)
        except InputError:  # the mesh does not divide so many ranks
            continue
        if gib(job, choose_settings(job)) <= USABLE_SHARE * (job.limit_gib or 0):
            return count
    return cards


def share_out(cards: Sequence[str], trials: int, unit: int, *, may_grow: bool) -> list[list[str]]:
    """Groups of `unit` cards. If they `may_grow`, a few trials get several units each, so that fewer cards idle."""
    size = unit * (max(1, len(cards) // unit // trials) if may_grow else 1)
    return [list(cards[start : start + size]) for start in range(0, max(len(cards) - size, 0) + 1, size)]


def run_side_by_side(
    jobs: Mapping[str, list[str]], groups: Sequence[list[str]], has_failed: Callable[[str], bool]
) -> tuple[dict[str, int], bool]:
    """The exit code of each job that ran, by its label, and whether a stop signal came. That is passed on to the jobs.

    No further job starts once `has_failed(label)` holds.
    """
    waiting, free, codes = list(jobs), list(groups), dict[str, int]()
    running: dict[str, tuple[subprocess.Popen[str], list[str], threading.Thread]] = {}
    with stop_signals() as stop:
        stop.defer()
        try:
            while running or (waiting and not stop.received):
                while waiting and free and not stop.received:
                    label, cards = waiting.pop(0), free.pop(0)
                    process = _start(jobs[label], cards, len(groups))
                    (relay := threading.Thread(target=_relay, args=(label, process), daemon=True)).start()
                    running[label] = process, cards, relay
                time.sleep(_POLL_SECONDS)
                for label, (process, cards, relay) in list(running.items()):
                    if process.poll() is None:
                        if stop.received:
                            process.send_signal(signal.SIGTERM)
                        continue
                    relay.join(timeout=5)
                    codes[label] = running.pop(label)[0].returncode
                    free.append(cards)
                    waiting = [] if has_failed(label) else waiting
        finally:
            for process, *_ in running.values():
                process.terminate()
    return codes, stop.received


def _start(argv: list[str], cards: list[str], at_once: int) -> subprocess.Popen[str]:
    threads = max(1, torch.get_num_threads() // (at_once * len(cards)))
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "CUDA_VISIBLE_DEVICES": ",".join(cards)}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "sft_app", *argv],
        env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _relay(label: str, process: subprocess.Popen[str]) -> None:
    assert process.stdout
    with process.stdout as lines:
        for line in lines:
            say(f"[{label}] {line.rstrip()}")
