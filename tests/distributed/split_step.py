"""One rank of a context-parallel step, against the reference model. It runs in place of the `train` command."""

import copy
from dataclasses import dataclass

import numpy as np
import torch

import sft_app
from sft_app.config import Config
from sft_app.config.model import LoraConfig
from sft_app.config.training import TrainerConfig
from sft_app.distributed.parallelism import FSDP
from sft_app.distributed.ranks import join_ranks
from sft_app.model.batch import PackedBatch
from sft_app.model.weights.lora import add_lora
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step

MODELS = {
    "nine query and three key heads": (
        "llama",
        {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "windows, sinks and the balance loss": ("gpt_oss", {}),
    "soft cap, with LoRA": ("gemma2", {}),
    "latent attention": ("deepseek_v3", {}),
    "gated delta net": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
    "Mamba-2, with two groups": ("bamba", {"attn_layer_indices": [1], "mamba_n_groups": 2}),
    "short convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


def random_batches(seed):
    rng = np.random.default_rng(seed)
    yield random_samples(rng.integers(2, 40, 4), seed=seed), False
    yield random_samples(rng.integers(14, 60, 4), prefix=13, seed=seed), True
    ((name, tokens, _),) = random_samples([90], seed=seed)
    yield [(name, tokens, np.arange(90) > 86)], False  # only the last rank has a target
    yield random_samples([3], seed=seed), False  # some ranks have no token


def worst_error(name, ranks, seed):
    family, settings = MODELS[name]
    model = tiny_family_model(family, num_hidden_layers=2, **settings)
    if "LoRA" in name:
        add_lora(model, LoraConfig(True, rank=2))
        for weight in (weight for key, weight in model.named_parameters() if "lora_B" in key):
            torch.nn.init.normal_(weight, std=0.002)
    reference, trained = copy.deepcopy(model), packed_lm(model, gradient_checkpointing=bool(seed % 2))
    config = Config(trainer=TrainerConfig(context_parallel=ranks.world_size))
    config.optimizer._target_ = "another.Optimizer"  # so that no expert is padded
    FSDP(config, ranks).wrap(trained)
    worst = 0.0
    for samples, share in random_batches(seed):
        (pack,) = packs_for("packed", samples, share)
        loss = trained(PackedBatch.from_arrays(pack)).total / len(pack.target_ids)
        loss.backward()
        parts = [torch.zeros(w.shape) if w.grad is None else w.grad.full_tensor() for w in trained.parameters()]
        trained.zero_grad()
        found = loss.item(), torch.cat([part.flatten() for part in parts]).double()
        worst = max(worst, *errors(found, reference_step(reference, samples)))
    return worst


@dataclass
class Compare:
    seeds: int = 1

    def __call__(self, patch):
        patch.setattr(sft_app, "main", self.main)

    def main(self, argv):
        with join_ranks(TrainerConfig(), argv) as ranks:
            for number, name in enumerate(list(MODELS) * self.seeds):
                print(f"{name}: {worst_error(name, ranks, number + ranks.world_size)}", flush=True)
        return 0
