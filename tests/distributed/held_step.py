"""One rank of a sharded step on random trees, against the reference model. It runs in place of the `train` command."""

import copy
from dataclasses import dataclass

import torch

import sft_app
from sft_app.config import Config
from sft_app.config.training import TrainerConfig
from sft_app.distributed.parallelism import FSDP
from sft_app.distributed.ranks import join_ranks
from sft_app.model.batch import PackedBatch
from sft_app.model.passes import run_passes
from tests.reference import errors, packed_lm, reference_step
from tests.trees import MODELS, model_named, random_step


def worst_error(name, ranks, seed):
    model, config = model_named(name), Config()
    reference, trained = copy.deepcopy(model), packed_lm(model, gradient_checkpointing=bool(seed % 2))
    config.optimizer._target_ = "another.Optimizer"  # so that no expert is padded
    parallelism, keep_gathered = FSDP(config, ranks), seed % 3 == 0
    parallelism.wrap(trained)
    parallelism.keep_gathered(trained, keep_gathered)
    samples, packs = random_step(seed, ranks.world_size)
    targets = sum(int(mask[1:].sum()) for _, _, mask in samples)

    def backward(total, is_last):
        with parallelism.backward_pass(trained, is_last=is_last, keep_gathered=keep_gathered):
            (total * ranks.world_size / targets).backward()

    losses = run_passes(trained, map(PackedBatch.from_arrays, packs[ranks.rank]), backward)
    loss = sum(ranks.gather(sum(one.total.item() for one in losses))) / targets
    parts = [torch.zeros(w.shape) if w.grad is None else w.grad.full_tensor() for w in trained.parameters()]
    return max(
        errors((loss, torch.cat([part.flatten() for part in parts]).double()), reference_step(reference, samples))
    )


@dataclass
class Compare:
    def __call__(self, patch):
        patch.setattr(sft_app, "main", self.main)

    def main(self, argv):
        with join_ranks(TrainerConfig(), argv) as ranks:
            for seed, name in enumerate(MODELS):
                print(f"{name}: {worst_error(name, ranks, seed)}", flush=True)
        return 0
