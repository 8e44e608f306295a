"""Runs scenarios on the simulated device, which changes torch and so needs a process of its own.

python -m tests.simulated_cuda.child RESULT.json [NAME ...]
"""
# ruff: noqa: E402

from benchmarks.simulated_cuda import guard

guard.load()

import gc
import json
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
from lightning.pytorch import Callback

from benchmarks.simulated_cuda import device, product
from benchmarks.simulated_cuda.watch import Watch
from sft_app.config import Config
from sft_app.config.data import DataConfig
from sft_app.config.model import LoraConfig, ModelConfig
from sft_app.config.training import DistillConfig, OptimizerConfig, TrainerConfig
from sft_app.packing.layout import LayoutOptions
from tests.families import tiny_config
from tests.simulated_cuda import plants
from tests.simulated_cuda.scenarios import ALL, FLOAT8

# One long prompt with short answers: when it is shared, the varlen back end reads it in place.
SAMPLES = product.Samples([np.concatenate([np.arange(100, 164), np.full(3 + n, n)]) for n in range(4)])


class Phases(Callback):
    """Keeps what the watch saw in each step, and in a validation after the first of several."""

    def __init__(self, watch):
        self.watch, self.seen = watch, {}

    def begin(self, name):
        self.watch.findings, self.watch.operators = self.seen[name] = [], Counter()

    def on_train_batch_start(self, trainer, module, batch, index):
        self.begin(f"step {index + 1}")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index + 1 < module.run.state.schedule.total_steps:
            self.begin("validation")
            product.validate(module, batch)
        self.watch.findings, self.watch.operators = [], Counter()


def train(scenario, folder, phases):
    tiny_config(scenario.family, num_hidden_layers=scenario.layers).save_pretrained(folder)
    config = Config(
        model=ModelConfig(
            name=folder,
            attention=scenario.attention,
            gradient_checkpointing=scenario.recompute,
            quantize=scenario.quantize,
            offload_activations=scenario.offload,
            float8=scenario.float8,
        ),
        lora=LoraConfig(enabled=scenario.lora),
        distill=DistillConfig(folder if scenario.distill else None),
        data=DataConfig(max_length=512),
        optimizer=OptimizerConfig(lr=1e-4),
        trainer=TrainerConfig(
            strategy="auto" if scenario.strategy == "single" else scenario.strategy,
            shard_size=2 if scenario.strategy == "hsdp" else None,
            precision=scenario.precision,
            context_parallel=scenario.context_parallel,
            expert_parallel=scenario.expert_parallel,
        ),
    )
    world_size = 1 if scenario.strategy == "single" else 4
    options = LayoutOptions(
        "bfd", 1, 76 if scenario.hold_prefixes else 512, 512, scenario.share_prefixes, hold_prefixes=True
    )
    with device.process_group(world_size), device.fake_tensors(), phases.watch:
        ranks = product.build_ranks(world_size)
        module = product.build_module(config, ranks, steps=scenario.steps, keep_gathered=scenario.keep_gathered)
        if scenario.replay:
            product.replay_last_sample(module.model, SAMPLES)
        if scenario.plant:
            getattr(plants, scenario.plant)(module)
        batches = [product.build_batch(number + 1, SAMPLES, options) for number in range(scenario.steps)]
        product.fit(module, batches, [phases])
    return [
        {"samples": len(batch.sample_ids), "shares_prefixes": bool((batch.host.parents >= 0).any())}
        for batch in batches[0].micro_batches
    ]


def outcome(scenario):
    phases, result = Phases(Watch()), {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            result["micro_batches"] = train(scenario, folder, phases)
        except Exception:
            result["error"] = traceback.format_exc()
    return result | {
        "findings": {name: [asdict(finding) for finding in found] for name, (found, _) in phases.seen.items()},
        "operators": {name: counts for name, (_, counts) in phases.seen.items()},
    }


def main(result, *names):
    device.patch_torch()
    gc.freeze()  # collections would otherwise go through all that was imported, again and again
    Path(result).write_text(json.dumps({name: outcome((ALL | FLOAT8)[name]) for name in names or ALL}))


if __name__ == "__main__":
    main(*sys.argv[1:])
