"""The config changes that would make a job fit into memory, the smallest change first."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from sft_app.autotune.cards import CPU
from sft_app.autotune.job import Job, ModelShape, Parameters
from sft_app.autotune.search import USABLE_SHARE, choose_settings, gib, with_open_strategies
from sft_app.errors import InputError
from sft_app.model.mixers.finding import opaque_mixer

_SHOWN = 3
_FSDP = {"strategy": "fsdp", "shard_size": None, "zero_stage": None}
_FEWEST_SPLIT_TOKENS = 4096  # on each rank
_MOST_NODES, _CARDS_PER_NODE = 64, 8


def does_not_fit(job: Job, needed: str, *, estimate_factor: float = 1.0) -> str:
    """The error message. `estimate_factor` is the ratio of a trial's measured memory to the estimate."""
    changes = list(islice(remedies(job, estimate_factor), _SHOWN))
    problem = f"This run does not fit: each rank needs {needed}, and may use {job.limit_gib:.3g} GiB."
    if not changes:
        return f"{problem} Use a smaller model, or cards with more memory."
    return f"{problem} By the estimate, it fits with one of these, the smallest change first:" + "".join(
        f"\n  {change}" for change in changes
    )


def remedies(job: Job, estimate_factor: float = 1.0) -> Iterator[str]:
    def fits(changed: Job) -> bool:
        assert changed.limit_gib is not None
        try:
            needed = gib(changed, choose_settings(changed, 0))
        except InputError:  # the change does not go with trainer.expert_parallel
            return False
        return estimate_factor * needed <= USABLE_SHARE * changed.limit_gib

    relaxed, overrides = job, ""
    for word, change in _relaxed_settings(job):
        relaxed, overrides = _changed(relaxed, **change), f"{overrides}{word} "
        alone = _changed(job, **change)
        if fits(alone) or fits(relaxed):
            yield f"{word if fits(alone) else overrides.strip()}: the same steps"
            return
    if job.config.trainer.memory_limit_gib is not None:
        needed = estimate_factor * gib(job, choose_settings(job, 0)) / USABLE_SHARE
        if not job.card.memory_gib or needed <= job.card.memory_gib:
            yield f"trainer.memory_limit_gib={1.01 * needed:.3g}: the same steps"
    for options in (_split_samples, _more_ranks, _smaller_optimizer, _shorter_samples, _adapters, _offloading):
        yield from islice((overrides + text for text, changed in options(relaxed) if fits(changed)), 1)


def _changed(job: Job, **sections: dict[str, Any]) -> Job:
    changed = {name: replace(getattr(job.config, name), **keys) for name, keys in sections.items()}
    return with_open_strategies(replace(job, config=replace(job.config, **changed), expert_ways=None))


def _relaxed_settings(job: Job) -> Iterator[tuple[str, dict[str, dict[str, Any]]]]:
    config = job.config
    if config.batch.tokens_per_micro_batch != "auto":
        yield "batch.tokens_per_micro_batch=auto", {"batch": {"tokens_per_micro_batch": "auto"}}
    if config.model.gradient_checkpointing is False:
        yield "model.gradient_checkpointing=auto", {"model": {"gradient_checkpointing": "auto"}}
    if config.model.offload_activations is False and job.card is not CPU:
        yield "model.offload_activations=auto", {"model": {"offload_activations": "auto"}}
    if config.trainer.deepspeed_stage in (1, 2):
        yield "trainer.zero_stage=3", {"trainer": {"zero_stage": 3}}
    elif job.ranks > 1 and job.strategies[-1] != "fsdp" and job.precision != "16-mixed":
        yield "trainer=fsdp", {"trainer": _FSDP}


def _split_samples(job: Job) -> Iterator[tuple[str, Job]]:
    """Context parallelism, on this job's ranks or on up to a whole node."""
    if opaque_mixer(job.shape.model) or not job.is_packed(job.workload.longest // job.context):
        return
    for grown in (job, *(larger for _, larger in _more_ranks(job) if larger.nodes == 1)):
        devices = f"trainer=fsdp trainer.devices={grown.ranks} " * (grown is not job)
        for count in (n for n in range(job.context + 1, grown.ranks + 1) if grown.ranks % n == 0):
            if job.workload.longest >= count * _FEWEST_SPLIT_TOKENS:
                changed = replace(_changed(grown, trainer={"context_parallel": count}), strategies=grown.strategies)
                yield f"{devices}trainer.context_parallel={count}: the same steps", changed


def _offloading(job: Job) -> Iterator[tuple[str, Job]]:
    if job.card is not CPU and job.precision != "16-mixed" and not job.config.trainer.cpu_offload:
        changed = _changed(job, trainer={"cpu_offload": True})
        yield "trainer=fsdp trainer.cpu_offload=true: the same steps, more slowly", changed


def _more_ranks(job: Job) -> Iterator[tuple[str, Job]]:
    per_node, nodes = job.ranks_per_node, job.nodes
    while job.precision != "16-mixed" and nodes < _MOST_NODES:
        grows_in_node = per_node < _CARDS_PER_NODE
        per_node, nodes = (min(2 * per_node, _CARDS_PER_NODE), nodes) if grows_in_node else (per_node, nodes + 1)
        words = f"trainer=fsdp trainer.devices={per_node}" + f" trainer.num_nodes={nodes}" * (nodes > 1)
        larger = replace(_changed(job, trainer=_FSDP), ranks_per_node=per_node, nodes=nodes, strategies=("fsdp",))
        yield f"{words}: the same steps", larger


def _smaller_optimizer(job: Job) -> Iterator[tuple[str, Job]]:
    if job.config.optimizer._target_ == "torch.optim.AdamW":
        yield "optimizer=adamw_8bit: rounds Adam's state", _changed(job, optimizer={"_target_": "AdamW8bit"})


def _shorter_samples(job: Job) -> Iterator[tuple[str, Job]]:
    length = 1 << (job.workload.longest - 1).bit_length()
    while (length := length // 2) >= 256:
        shorter = replace(_changed(job, data={"max_length": length}), workload=replace(job.workload, longest=length))
        yield f"data.max_length={length}: loses the longer samples", shorter


def _adapters(job: Job) -> Iterator[tuple[str, Job]]:
    if not job.config.lora.enabled:
        job = _with_lora(job)
        yield "lora=default: trains adapters only", job
    if not job.config.model.quantize:
        shape = job.shape
        whole, layers, largest = shape.whole, shape.in_layers, shape.largest_layer
        shape = replace(
            shape,
            whole=replace(whole, quantized=layers.total - layers.trained),
            in_layers=replace(layers, quantized=layers.total - layers.trained),
            largest_layer=replace(largest, quantized=largest.total - largest.trained),
        )
        yield "lora=qlora: trains adapters on 4-bit weights", replace(job, shape=shape)


def _with_lora(job: Job) -> Job:
    shape: ModelShape = job.shape
    layer = job.config.lora.rank * (7 * shape.hidden + 2 * (shape.queries + shape.keys) + 3 * shape.inner)

    def adapted(weights: Parameters, layers: int) -> Parameters:
        return Parameters(weights.total + layers * layer, layers * layer)

    shape = replace(
        shape,
        whole=adapted(shape.whole, shape.layers),
        in_layers=adapted(shape.in_layers, shape.layers),
        largest_layer=adapted(shape.largest_layer, 1),
    )
    return replace(_changed(job, lora={"enabled": True}), shape=shape)
