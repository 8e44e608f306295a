"""Kernels, memory and a ceiling on speed for one micro-batch, forward and backward, on one simulated card."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule
from transformers import AutoConfig

from benchmarks.simulated_cuda import card, device, product
from benchmarks.simulated_cuda.inductor import simulated_inductor
from benchmarks.simulated_cuda.roofline import Roofline
from benchmarks.simulated_cuda.shapes import SHAPES
from benchmarks.simulated_cuda.watch import Watch
from sft_app.autotune.job import Settings, Workload
from sft_app.autotune.search import choose_settings, describe, gib
from sft_app.autotune.speed import step_seconds
from sft_app.config import Config
from sft_app.config.data import DataConfig
from sft_app.config.model import LoraConfig, ModelConfig
from sft_app.config.packing import ProfileConfig
from sft_app.config.training import OptimizerConfig, TrainerConfig
from sft_app.distributed.parallelism import make_parallelism
from sft_app.errors import InputError
from sft_app.model.batch import PackedBatch
from sft_app.model.flops import training_flops
from sft_app.model.packed_lm import PackedLM
from sft_app.model.weights.configs import load_model_config
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import pack_samples
from sft_app.profiling.forecast import estimated_job
from sft_app.run.tuning import apply_settings, path_for

SUPERVISED_SHARE = 0.65
_NODE = 8  # cards
_PACK_TOKENS, _STEPS = 4096, 1000  # of the run for which `auto` picks


def estimate(
    model: str,
    *,
    layers: int | None,
    sample_tokens: int,
    ranks: int,
    lora: bool,
    qlora: bool,
    auto: int | None,
    context_parallel: int,
    expert_parallel: int | None,
    float8: bool,
    adam_8bit: bool,
    attention: str,
    **chosen: Any,
) -> dict[str, Any]:
    """Speed and memory are those of one rank. `chosen` has the fields of `Settings`, unless `auto` picks them."""
    shape, lora = _shape(model, layers), lora or qlora
    device.patch_torch()
    if attention == "flash":
        device.install_flash()
    with tempfile.TemporaryDirectory() as folder, device.process_group(ranks):
        shape.save_pretrained(folder)
        config = Config(
            model=ModelConfig(name=folder, attention=attention, quantize="nf4" if qlora else None, float8=float8),
            lora=LoraConfig(enabled=lora),
            data=DataConfig(max_length=max(sample_tokens, _PACK_TOKENS)),
            trainer=TrainerConfig(
                strategy="auto" if auto else "fsdp",
                devices=min(ranks, _NODE),
                num_nodes=-(-ranks // _NODE),
                expert_parallel=expert_parallel or "auto",
                precision="bf16-mixed",
                context_parallel=context_parallel,
            ),
            optimizer=OptimizerConfig("torchao.optim.AdamW8bit") if adam_8bit else OptimizerConfig(),
            profile=ProfileConfig(gpu="H100"),
        )
        step_tokens = auto or 2 * ranks * chosen["tokens_per_micro_batch"]
        work = Workload(_STEPS, step_tokens, sample_tokens, SUPERVISED_SHARE, sample_tokens / 2)
        job = estimated_job(config, product.empty_model(config), work)
        chosen["recomputed_layers"] = min(chosen["recomputed_layers"], job.shape.layers)
        settings = (
            choose_settings(job) if auto else Settings(job.strategies[0], expert_ways=expert_parallel or 1, **chosen)
        )

        tokens = settings.tokens_per_micro_batch * context_parallel
        lengths = [min(sample_tokens, tokens - start) for start in range(0, tokens, sample_tokens)]
        pairs = sum(length * (length + 1) // 2 for length in lengths)
        arrays = pack_samples(
            [(str(i), np.ones(n, int), np.arange(n) >= n * (1 - SUPERVISED_SHARE)) for i, n in enumerate(lengths)]
        )
        roofline = Roofline(pairs)
        with device.fake_tensors(), simulated_inductor(roofline.launch):
            parallelism = make_parallelism(config, product.build_ranks(ranks), settings.strategy, settings.expert_ways)
            with Watch():  # it keeps the host's tensors real, and FSDP reads those of its meshes
                packed = product.build_model(config, parallelism)
            apply_settings(packed, parallelism, job, settings)
            packed.switch.use(path_for(packed.path, settings))
            _run(packed, arrays, roofline, settings, torch.uint8 if adam_8bit else torch.float32)

    seconds = sum(roofline.seconds.values())
    flops = training_flops(
        shape, computed_tokens=tokens, targets=len(arrays.target_ids), attention_pairs=pairs, lora=lora
    )
    return {
        "simulated": True,
        "card": card.NAME,
        "torch": torch.__version__,
        "attention": packed.attention,
        "settings": asdict(settings),
        "settings_text": describe(settings, job.shape.layers),
        "seconds": seconds,
        "tokens_per_s": tokens / context_parallel / seconds,
        "mfu_ceiling": flops / context_parallel / seconds / card.PEAK_FLOPS,
        "peak_gib": roofline.peak_bytes / 2**30,
        "estimated_gib": gib(job, settings),
        "estimated_step_tokens_per_s": step_tokens / ranks / step_seconds(job, settings),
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
        if "per_layer_config" in text.to_dict():
            raise InputError(f"The layers of {model} have sizes of their own. Leave out --layers.")
        text.num_hidden_layers = layers
    return config


def _run(model: PackedLM, arrays: PackArrays, roofline: Roofline, settings: Settings, state: torch.dtype) -> None:
    """A step of two micro-batches. Their mean counts, since the first gathers and the second adds to its gradients."""
    shards = [(getattr(weight, "_local_tensor", weight), weight.requires_grad) for weight in model.parameters()]
    for shard, _ in shards:
        roofline.follow(shard)
    with roofline, roofline.following_resizes(), model.cached_weight_casts():
        adam_moments = [torch.empty_like(shard, dtype=state) for shard, trained in shards * 2 if trained]
        batch = PackedBatch.from_arrays(arrays).to(device.DEVICE)
        for is_last in (False, True):
            if isinstance(model, FSDPModule):
                model.set_reshard_after_backward(is_last or not settings.keep_gathered)
            model(batch).total.backward()
        del adam_moments
    for kind in roofline.seconds:
        roofline.seconds[kind] /= 2
        roofline.kernels[kind] //= 2
