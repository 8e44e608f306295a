"""Runs the same samples through the training path and, one at a time, through the reference model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from sft_app.model.attention.eager import EAGER, EAGER_IN_BLOCKS
from sft_app.model.checks.routing import PinnedRouting
from sft_app.model.forward_path import ForwardPath
from sft_app.model.packed_lm import PackedLM
from sft_app.model.passes import run_passes
from sft_app.model.vision import ImageInputs, image_inputs
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import in_two_passes, pack_samples
from sft_app.packing.step import Sample

# Logits are compared at every position for this many tokens of the vocabulary. The losses cover the rest.
_LOGIT_COLUMNS = 1024
# Up to this length, the reference model runs with all of a sample's scores and logits in memory.
SHORT_SAMPLE = 64


@dataclass(frozen=True)
class Outputs:
    logits: list[Tensor]  # for each sample: (tokens, compared columns)
    token_losses: list[Tensor]  # for each sample: (targets,)
    total: float
    aux_loss: float
    kernel_calls: int


def device_of(model: PackedLM) -> torch.device:
    """The device on which the model computes. Offloaded weights are elsewhere."""
    return torch.device("cuda", torch.cuda.current_device()) if model.device_type == "cuda" else torch.device("cpu")


def is_sharded(model: PackedLM) -> bool:
    """Whether its passes need all ranks, and average their gradients."""
    return isinstance(model, FSDPModule) or model.engine is not None


def logit_columns(model: PackedLM) -> Tensor:
    vocabulary = model.text_config.vocab_size
    return torch.arange(0, vocabulary, -(-vocabulary // _LOGIT_COLUMNS), device=device_of(model))


def run_packs(
    model: PackedLM, packs: Sequence[PackArrays], routing: PinnedRouting, images: Iterable[ImageInputs | None] = ()
) -> Outputs:
    """Runs `packs` on the model's current path. If gradients are enabled, they add up in the weights."""
    logits, token_losses, total, aux_loss, calls = [], [], 0.0, 0.0, 0
    for arrays, given in zip_longest(packs, images):
        batch = model.encode(arrays, given)
        with routing.pinned(arrays):
            result = model(batch.to(device_of(model)), logit_columns=logit_columns(model), every_position=True)
            if torch.is_grad_enabled():
                result.total.backward()
        all_logits, all_losses = result.logits.cpu(), result.token_losses.cpu()
        for sample in range(len(arrays.sample_ids)):
            logits.append(all_logits[arrays.sample_positions(sample)])
            token_losses.append(all_losses[batch.target_samples == sample])
        total += float(result.total.detach())
        aux_loss += 0.0 if result.aux_loss is None else float(result.aux_loss)
        calls += result.kernel_calls
    _average_over_shards(model)
    return Outputs(logits, token_losses, total, aux_loss, calls)


def run_as_in_training(model: PackedLM, arrays: PackArrays, routing: PinnedRouting) -> Outputs:
    """With a shared prefix held, and without the work that no target depends on. So only targets have logits."""
    packs = in_two_passes(arrays) if model.can_hold_prefixes and 0 in arrays.parents else [arrays]
    batches = [model.encode(pack).to(device_of(model)) for pack in packs]
    with routing.pinned(arrays):
        *_, result = run_passes(model, batches, logit_columns=logit_columns(model))
    _average_over_shards(model)
    assert result.logits is not None
    counts = np.bincount(arrays.target_samples, minlength=len(arrays.sample_ids)).tolist()
    logits, token_losses = (list(rows.cpu().split(counts)) for rows in (result.logits, result.token_losses))
    aux_loss = 0.0 if result.aux_loss is None else float(result.aux_loss)
    return Outputs(logits, token_losses, float(result.total), aux_loss, result.kernel_calls)


def _average_over_shards(model: PackedLM) -> None:
    """Averages the gradients of a context-parallel group, as DDP will."""
    if torch.is_grad_enabled() and not is_sharded(model) and (shard := model.context_shard(0)):
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.grad = shard.summed(torch.zeros_like(weight) if weight.grad is None else weight.grad) / shard.ranks


def run_reference(
    model: PackedLM, samples: Sequence[Sample], routing: PinnedRouting, weights: NDArray[np.float32] | None = None
) -> Outputs:
    """Runs the unmodified model on each sample. For long ones, it must be in a mode in which it passed the probe."""
    is_short = max(len(sample.tokens) for sample in samples) <= SHORT_SAMPLE
    unmodified = model.using(ForwardPath(EAGER, "model")) if is_short else _within_training_memory(model)
    packs = [pack_samples([sample]) for sample in samples]
    if weights is not None:
        packs = [replace(pack, sample_weights=weight) for pack, weight in zip(packs, weights[:, None], strict=True)]
    with unmodified:
        return run_packs(model, packs, routing, (_processed_alone(model, sample) for sample in samples))


def _processed_alone(model: PackedLM, sample: Sample) -> ImageInputs | None:
    """Straight from the sample and the processor, so that a fault in packing its images cannot reach the reference."""
    if not (sample.images and model.image_encoder):
        return None
    files = [image.file for image in sample.images]
    return image_inputs(model.model, model.image_encoder.processor, sample.tokens, files)


@contextmanager
def _within_training_memory(model: PackedLM) -> Iterator[None]:
    """Runs the unmodified model with little memory: a layer, a block of queries and a chunk of logits at a time."""
    is_plain = model.mode == "packed" and not any(mixer.is_attention for mixer in model.switch.mixers.found)
    attention = EAGER_IN_BLOCKS if is_plain else model.switch.stock_attention
    with ExitStack() as stack:
        stack.enter_context(model.using(ForwardPath(attention, "model" if model.mode == "single" else "chunked")))
        stack.callback(model.switch.recompute, model.switch.recomputed_layers)
        model.switch.recompute(model.switch.recomputable_layers)
        # The layers' inputs wait on the host, since the unmodified layers need more memory than the lean ones.
        stack.enter_context(torch.autograd.graph.save_on_cpu())
        yield


@contextmanager
def rounding_nudged(model: PackedLM) -> Iterator[None]:
    """Moves the embeddings and the pixels by one rounding error, so that every later rounding falls differently.

    The change in the outputs is then the model's rounding error. Unlike a second run in fp32, this also works on
    weights that are sharded or stored in half precision.
    """
    generator = torch.Generator().manual_seed(0)

    def nudge(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
        noise = torch.randn(embedded.shape, generator=generator).to(embedded.device) * torch.finfo(model.dtype).eps / 2
        return (embedded * (1 + noise)).to(embedded.dtype)

    def nudge_pixels(_module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        pixels = kwargs.get("pixel_values")
        return None if pixels is None else (args, kwargs | {"pixel_values": nudge(None, None, pixels)})

    with ExitStack() as hooks:
        for one in (model, *model.objective.other_models):
            hooks.enter_context(one.model.get_input_embeddings().register_forward_hook(nudge))
        hooks.enter_context(model.model.register_forward_pre_hook(nudge_pixels, with_kwargs=True))
        yield
