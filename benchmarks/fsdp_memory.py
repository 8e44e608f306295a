"""What each rank holds in weights, gradients and optimizer state: one process against FSDP.

    python -m benchmarks.fsdp_memory [--ranks 2] [OVERRIDES, such as model.name=...]

It runs the real `train` and measures the tensors' storage inside its first optimizer step, which is where it stops.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

import sft_app
from sft_app.run.metrics import peak_memory_bytes
from tests.helpers import random_chats, write_jsonl

PARTS = ("weights", "gradients", "optimizer")


class Measured(BaseException):
    """Ends the run before it saves and exports."""


def stored_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """By storage, so that a small view of a large buffer counts as the buffer, and a shared buffer counts once."""
    storages = [(tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def run_rank(rank: int, ranks: int, port: int, words: list[str], result: Path) -> None:
    def measure(optimizer: torch.optim.Optimizer, *_: object) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if len(weights) <= 2:  # a trial of the optimizer, before the run
            return
        figures = {
            "weights": stored_bytes(weights),
            "gradients": stored_bytes(weight.grad for weight in weights),
            "optimizer": stored_bytes(value for state in optimizer.state.values() for value in state.values()),
            "peak": peak_memory_bytes(weights[0].device),
        }
        result.write_text(json.dumps(figures))
        if ranks > 1:
            torch.distributed.barrier()
        raise Measured

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    register_optimizer_step_post_hook(measure)
    with contextlib.suppress(Measured), contextlib.redirect_stdout(None):
        sys.exit(sft_app.main(words))


def measure_job(folder: Path, ranks: int, overrides: list[str]) -> list[dict[str, int]]:
    words = [
        *("train", "trainer=fsdp", "data.max_length=128", "batch.tokens_per_step=256", "data.val_fraction=0"),
        *("trainer.max_steps=2", "verify.at_start=false", "logger=none", "logger.report=false", "logger.generations=0"),
        f"data.path={folder / 'chats.jsonl'}",
        f"data.cache_dir={folder / 'cache'}",
        f"run_dir={folder / f'run-{ranks}'}",
        *overrides,
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    results = [folder / f"rank-{rank}-of-{ranks}.json" for rank in range(ranks)]
    spawn = multiprocessing.get_context("spawn")
    jobs = [spawn.Process(target=run_rank, args=(rank, ranks, port, words, results[rank])) for rank in range(ranks)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    if any(job.exitcode for job in jobs):
        sys.exit("A rank failed.")
    return [json.loads(result.read_text()) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        write_jsonl(Path(name) / "chats.jsonl", random_chats(50))
        (alone,) = measure_job(Path(name), 1, args.overrides)
        sharded = measure_job(Path(name), args.ranks, args.overrides)

    print("| MiB | Weights | Gradients | Optimizer | Their share of one process's | Peak of the process |")
    print("|---|---|---|---|---|---|")
    for label, figures in {"One process": alone, **{f"FSDP rank {n}": f for n, f in enumerate(sharded)}}.items():
        share = sum(figures[part] for part in PARTS) / sum(alone[part] for part in PARTS)
        cells = [f"{figures[part] / 2**20:,.1f}" for part in PARTS]
        print(f"| {label} | {' | '.join(cells)} | {share:.1%} | {figures['peak'] / 2**20:,.0f} |")


if __name__ == "__main__":
    main()
