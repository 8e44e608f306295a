"""A simulation, not a measurement: one step of your data on an H100, with each way of sharing prefixes.

    python -m benchmarks.simulate_trees data.path=chats.jsonl batch.tokens_per_step=65536

The data is tokenized for `model.name`. What runs is a quarter of Qwen2.5-7B's layers, with LoRA.
"""
# ruff: noqa: E402

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks.simulated_cuda import guard

guard.load()

import numpy as np
from transformers import AutoConfig

from benchmarks.simulated_cuda import device, product
from benchmarks.simulated_cuda.roofline import Roofline
from benchmarks.simulated_cuda.shapes import SHAPES
from sft_app.autotune.hyperparameters import prepare_for, with_hyperparameters
from sft_app.config import Config
from sft_app.config.compose import compose_config
from sft_app.config.model import LoraConfig, ModelConfig
from sft_app.config.training import TrainerConfig
from sft_app.distributed.parallelism import Parallelism
from sft_app.model.attention import varlen
from sft_app.model.passes import run_passes
from sft_app.model.patches.less_work import PrefixesInPlace
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import lay_out
from sft_app.packing.planning import layout_options, plan_run

# Whether prefixes are shared, held across micro-batches, and read in place.
VARIANTS = {
    "no sharing": (False, False, False),
    "shared in each micro-batch, with copies": (True, False, False),
    "held, with copies": (True, True, False),
    "held, in place": (True, True, True),
}


@contextmanager
def pairs_of_each_call(roofline: Roofline) -> Iterator[None]:
    """Fake offsets have no values, so the counts are noted when they are made."""
    counts: dict[int, Any] = {}
    make, forward, backward = varlen.Offsets.of, varlen._torch_kernel, varlen.torch_backward

    def noted(segments: Any, queries: list[int], keys: list[int]) -> varlen.Offsets:
        offsets = make(segments, queries, keys)
        counts[id(offsets)] = np.array(queries), np.array(keys), offsets
        return offsets

    def timed(call: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            *_, offsets, _scale, window = args
            if id(offsets) in counts:
                queries, keys, _ = counts[id(offsets)]
                hidden = queries * (queries - 1) // 2 * (window == varlen.CAUSAL)
                roofline.attention_pairs = int((queries * keys - hidden).sum())
            return call(*args, **kwargs)

        return run

    with (
        mock.patch.object(varlen.Offsets, "of", noted),
        mock.patch.multiple(varlen, _torch_kernel=timed(forward), torch_backward=timed(backward)),
    ):
        yield


def simulated_seconds(folder: str, packs: list[PackArrays], pairs: list[int], *, in_place: bool) -> float:
    config = Config(
        model=ModelConfig(name=folder), lora=LoraConfig(True), trainer=TrainerConfig(precision="bf16-mixed")
    )
    roofline = Roofline(0)
    with device.fake_tensors():
        model = product.build_model(config, Parallelism(config, product.build_ranks(1)))
        patches = tuple(patch for patch in model.path.patches if in_place or patch is not PrefixesInPlace)
        model.switch.use(replace(model.path, patches=patches))
        batches = [model.encode(arrays).to(device.DEVICE) for arrays in packs]
        with roofline, pairs_of_each_call(roofline), model.cached_weight_casts():
            list(run_passes(model, batches, before=lambda n: setattr(roofline, "attention_pairs", pairs[n])))
    return sum(roofline.seconds.values())


def main(*overrides: str) -> None:
    data = prepare_for(config := compose_config(list(overrides)))
    planning, shape = with_hyperparameters(config, data).planning, AutoConfig.for_model(**SHAPES["qwen7b"])
    step, seconds = plan_run(planning, data).step(1), {}
    shape.num_hidden_layers //= 4
    shape.layer_types = shape.layer_types[: shape.num_hidden_layers]
    device.patch_torch()
    with tempfile.TemporaryDirectory() as folder:
        shape.save_pretrained(folder)
        for name, (share, hold, in_place) in VARIANTS.items():
            where = {"hidden_size": shape.hidden_size, "world_size": 1}
            layout = lay_out(step, data.train, layout_options(planning, **where, share_prefixes=share, can_hold=hold))
            packs = [assemble(batch, step, data.train) for batch in layout.micro_batches]
            pairs = [batch.attention_pairs for batch in layout.micro_batches]
            seconds[name] = simulated_seconds(folder, packs, pairs, in_place=in_place)
            gain = seconds["no sharing"] / seconds[name]
            print(f"Simulated, {name}: {layout.computed_tokens:,} tokens, {seconds[name] * 1e3:.0f} ms, {gain:.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
