"""Kernels, memory and a ceiling on speed for one micro-batch, forward and backward, on one simulated card."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.simulated_cuda import card, device, product
from benchmarks.simulated_cuda.roofline import Roofline
from benchmarks.simulated_cuda.shapes import SHAPES
from sft_app.config import Config
from sft_app.config.model import LoraConfig, ModelConfig
from sft_app.config.training import TrainerConfig
from sft_app.errors import InputError
from sft_app.model.batch import PackedBatch
from sft_app.model.flops import training_flops
from sft_app.model.loading import load_model_config
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import pack_samples

SUPERVISED_SHARE = 0.65


def estimate(
    model: str, *, layers: int | None, tokens: int, sample_tokens: int, ranks: int, checkpointing: bool, lora: bool
) -> dict[str, Any]:
    """Speed and memory are those of one rank. Several ranks share the model by FSDP."""
    shape = _shape(model, layers)
    lengths = [min(sample_tokens, tokens - start) for start in range(0, tokens, sample_tokens)]
    pairs = sum(length * (length + 1) // 2 for length in lengths)
    arrays = pack_samples(
        [(str(i), np.ones(n, int), np.arange(n) >= n * (1 - SUPERVISED_SHARE)) for i, n in enumerate(lengths)]
    )
    device.patch_torch()
    with tempfile.TemporaryDirectory() as folder, device.process_group(ranks), device.fake_tensors():
        shape.save_pretrained(folder)
        config = Config(
            model=ModelConfig(name=folder, gradient_checkpointing=checkpointing),
            lora=LoraConfig(enabled=lora),
            trainer=TrainerConfig(strategy="fsdp", precision="bf16-mixed"),
        )
        packed = product.build_model(config, product.build_ranks(ranks))
        roofline = _run(packed, arrays, Roofline(pairs))

    seconds = sum(roofline.seconds.values())
    flops = training_flops(
        shape, computed_tokens=tokens, targets=len(arrays.target_ids), attention_pairs=pairs, lora=lora
    )
    return {
        "simulated": True,
        "card": card.NAME,
        "torch": torch.__version__,
        "attention": packed.attention,
        "seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "mfu_ceiling": flops / seconds / card.PEAK_FLOPS,
        "peak_gib": roofline.peak_bytes / 2**30,
        "kernels": roofline.kernels.total(),
        "by_kind": {
            kind: {"seconds": roofline.seconds[kind], "kernels": count}
            for kind, count in sorted(roofline.kernels.items())
        },
    }


def _shape(model: str, layers: int | None) -> Any:
    if model in SHAPES:
        config = AutoConfig.for_model(**SHAPES[model])
    else:
        config = load_model_config(ModelConfig(name=str(Path(model).resolve())))
    text = config.get_text_config()
    if layers:
        if layers > text.num_hidden_layers:
            raise InputError(f"{model} has {text.num_hidden_layers} layers. Give --layers no more than that.")
        for name, value in text.to_dict().items():
            if isinstance(value, list) and "layer" in name and len(value) == text.num_hidden_layers:
                setattr(text, name, value[:layers])
        text.num_hidden_layers = layers
    return config


def _run(model: PackedLM, arrays: PackArrays, roofline: Roofline) -> Roofline:
    shards = [(getattr(weight, "_local_tensor", weight), weight.requires_grad) for weight in model.parameters()]
    for shard, _ in shards:
        roofline.follow(shard.untyped_storage())
    with roofline, roofline.following_resizes(), model.same_weights():
        adam_moments = [torch.empty_like(shard) for shard, trained in shards * 2 if trained]
        batch = PackedBatch.from_arrays(arrays).to(device.DEVICE)
        for _ in range(2):  # the second is the one that counts: it adds to gradients that are already there
            roofline.seconds.clear()
            roofline.kernels.clear()
            model(batch).total.backward()
        del adam_moments
    return roofline
