"""Estimates of what a run needs beside its cards: the host's memory, and the disk."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sft_app.autotune.job import GIB, Job, Settings
from sft_app.model.weights.configs import base_dtype, load_model_config
from sft_app.packing.plan import Plan

_FP32 = 4
_PROCESS_GIB = 2  # Python, torch and CUDA's libraries, for each rank
# Bytes of state for each weight. Another optimizer is taken to have none, so that no run is refused for it.
_STATE = {"AdamW": 2 * _FP32, "Adam": 2 * _FP32, "AdamW8bit": 2}
_GGUF = {None: 0, "f16": 2, "q8_0": 1}


class Disk(NamedTuple):
    """Further bytes, beside the checkpoints that are there already."""

    while_training: float
    at_the_end: float  # without the export. Negative if earlier checkpoints go


@dataclass(frozen=True)
class HostEstimate:
    memory_gib: float  # of each node
    checkpoint_gib: float  # of one
    export_gib: float
    disk_gib: float  # the most at one time


def checkpoint_bytes(job: Job) -> int:
    state = _STATE.get(job.config.optimizer._target_.rpartition(".")[2], 0)
    return job.shape.whole.trained * (_FP32 + state + _FP32 * job.keeps_average)


def export_bytes(job: Job) -> int:
    options, whole = job.config.export, job.shape.whole
    dtype = getattr(torch, options.dtype) if options.dtype else base_dtype(load_model_config(job.config.model))
    if not job.config.lora.enabled:
        return int(whole.total * (dtype.itemsize + _GGUF[options.gguf]))
    if options.merge_lora:
        return int((whole.total - whole.trained) * (dtype.itemsize + _GGUF[options.gguf]))
    return int(whole.trained * dtype.itemsize)


def disk_needs(job: Job, plan: Plan, *, validates: bool, after: int = 0, held: int = 0) -> tuple[Disk, Disk]:
    """What the steps `after` that one surely take, and what they may take. `held` checkpoints exist already."""
    options, trainer, last = job.config.checkpoint, job.config.trainer, plan.total_steps

    def steps(every: object, epochs: float | None) -> set[int]:
        regular = range(every, last, every) if isinstance(every, int) else ()
        return {step for step in (*regular, *plan.epoch_ends(epochs), last) if step > after}

    def needs(saves: int, kept: float) -> Disk:
        # A new checkpoint is written before an old one is removed.
        counts = min(held + saves, max(kept, held) + 1), min(held + saves, kept)
        return Disk(*((count - held) * checkpoint_bytes(job) for count in counts))

    keep, keeps_best = math.inf if options.keep == "all" else options.keep, options.keep_best and validates
    scheduled = steps(options.every_steps, options.every_epochs)
    validated = steps(trainer.val_every_steps, trainer.val_every_epochs) if keeps_best else set()
    sure = scheduled | ({min(validated)} if validated and not after else set())  # the first validation is the best
    timed = bool(options.every_minutes) * (options.keep if isinstance(options.keep, int) else 1)
    return needs(len(sure), keep), needs(len(scheduled | validated) + timed, keep + keeps_best)


def estimate_host(job: Job, settings: Settings, plan: Plan, *, validates: bool) -> HostEstimate:
    config, whole, shards = job.config, job.shape.whole, job.shards(settings.strategy)
    frozen_width = job.width if config.lora.enabled else _FP32
    weights = whole.size(frozen_width) + whole.trained * (_FP32 - frozen_width)
    if shards > 1 or config.trainer.cpu_offload:  # rank 0 passes on each layer's matrices, and holds the rest
        loading = (whole.total - job.shape.in_layers.total + job.shape.largest_layer.total) * _FP32
    else:
        loading = int(weights * job.ranks_per_node)
    saved, share = checkpoint_bytes(job), job.ranks_per_node / shards
    # Offloading holds the weights, their state, and gradients of the trained weights' size.
    offloaded = config.trainer.cpu_offload * (weights + saved) * share
    if settings.offload_activations:  # pinned memory comes in powers of two
        inputs = 1 << (settings.tokens_per_micro_batch * job.shape.hidden * job.width - 1).bit_length()
        offloaded += inputs * job.shape.layers * job.ranks_per_node
    # DeepSpeed's shards are rearranged on the host before they are saved.
    copies = config.checkpoint.background + bool(config.trainer.deepspeed_stage)
    memory = offloaded + max(loading, copies * saved * share)
    most, export = disk_needs(job, plan, validates=validates)[1], export_bytes(job)
    disk = max(most.while_training, most.at_the_end + export)
    return HostEstimate(memory / GIB + _PROCESS_GIB * job.ranks_per_node, saved / GIB, export / GIB, disk / GIB)
