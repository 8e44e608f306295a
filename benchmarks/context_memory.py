"""A rank's activation memory on the longest chats of a file, as each is split over more ranks.

    python -m benchmarks.context_memory FILE [--ranks 1 2 4] [OVERRIDES, such as model.name=...]

It counts the tensors that are alive at the peak of a real forward and backward pass, less weights and gradients.
"""

import argparse
import multiprocessing
import os
import socket

import numpy as np
import torch

import sft_app
from sft_app.autotune.live_memory import LiveMemory
from sft_app.data.prepare import prepare_data
from sft_app.distributed.parallelism import DDP
from sft_app.distributed.ranks import join_ranks
from sft_app.model.batch import PackedBatch
from sft_app.model.packed_lm import PackedLM
from sft_app.model.weights.configs import load_model_config
from sft_app.model.weights.trainable import trainable_model
from sft_app.packing.assemble import pack_samples
from sft_app.run.spec import vocabulary_of


def run_rank(rank: int, count: int, port: int, words: list[str], samples: int) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    config = sft_app.load_config([*words, f"trainer.context_parallel={count}", "trainer.accelerator=cpu"])
    with join_ranks(config.trainer, []) as ranks:
        data = prepare_data(config.data, config.model)
        base, corpus = (
            trainable_model(config, vocabulary_of(data, load_model_config(config.model)), torch.float32),
            data.kept,
        )
        model = PackedLM(base, config.model, precision="32-true", device_type="cpu")
        DDP(config, ranks).wrap(model)
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        for index in np.argsort(-corpus.lengths)[:samples]:
            batch = PackedBatch.from_arrays(pack_samples([("", corpus.tokens(index), corpus.loss_mask(index))]))
            memory = LiveMemory("cpu")
            for weight in model.parameters():
                for tensor in (weight, weight.grad):
                    if tensor is not None:
                        memory.follow(tensor)
            before = memory.peak_bytes
            with memory:
                loss = model(batch).total / len(batch.target_ids)
                loss.backward()
            peak = max(ranks.gather(memory.peak_bytes - before)) / 2**20
            if rank == 0:
                print(f"| {count} | {len(batch.input_ids):,} | {peak:,.0f} | {loss.item():.6f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--samples", type=int, default=1)
    args = parser.parse_intermixed_args()
    words = [f"data.path={args.file}", "data.max_length=262144", *args.overrides]
    print("| Ranks | Tokens | Activations of the fullest rank, MiB | Loss |\n|---|---|---|---|", flush=True)
    for count in args.ranks:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        spawn = multiprocessing.get_context("spawn")
        jobs = [spawn.Process(target=run_rank, args=(rank, count, port, words, args.samples)) for rank in range(count)]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        if any(job.exitcode for job in jobs):
            raise SystemExit("A rank failed.")


if __name__ == "__main__":
    main()
