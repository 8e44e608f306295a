"""An estimate of the tensors on each rank, at a step's peak."""

from dataclasses import dataclass

from sft_app.autotune.job import GIB, Job, Settings
from sft_app.model.losses.chunking import chunk_rows

_FP32 = 4
_KL_TENSORS = 5  # of a chunk's size, beyond those of cross-entropy


@dataclass(frozen=True)
class MemoryEstimate:
    parameters: int
    trained_parameters: int
    precision: str
    shards: int  # the ranks over which weights, gradients and optimizer state are divided
    parts_gib: dict[str, float]
    total_gib: float


def estimate_memory(job: Job, settings: Settings) -> MemoryEstimate:
    whole, shards = job.shape.whole, job.shards(settings.strategy)
    frozen_width = job.width if job.config.lora.enabled else _FP32
    state_width = 2 if job.config.optimizer._target_.endswith("8bit") else 2 * _FP32
    state_width += _FP32 * job.keeps_average
    parts = {
        "weights": (whole.size(frozen_width) + whole.trained * (_FP32 - frozen_width)) / shards,
        "gradients": whole.trained * _FP32 / shards,
        "optimizer state": whole.trained * state_width / shards,
    }
    if offloads := job.config.trainer.cpu_offload:
        parts = dict.fromkeys(parts, 0.0)
    moments = (
        dict(zip(("working copies of weights", "activations", "loss"), sizes, strict=True))
        for sizes in _moments(job, settings, shards > 1 or offloads)
    )
    parts |= max(moments, key=lambda moment: sum(moment.values()))
    if pixel_values := _tokens(job, settings) * job.workload.pixels.most:
        flags = {"is_trained": job.config.model.train_vision, "is_recomputed": settings.recomputed_layers > 0}
        kept, running = job.shape.tower.memory(pixel_values, job.width, **flags)
        # The tower runs while the text model holds no activations, so it may use that room.
        parts["vision tower"] = kept + max(0.0, running - parts["activations"] - parts["loss"])
    if teacher := job.teacher:
        is_sharded = shards > 1 or offloads
        gathered = (teacher.whole.total - teacher.in_layers.total) * job.width + 2 * teacher.largest_layer.size(
            job.width
        )
        logits = job.shape.vocabulary * min(_tokens(job, settings), chunk_rows(job.shape.vocabulary))
        weights = 0 if offloads else teacher.whole.size(job.width) / shards
        parts["teacher"] = weights + gathered * is_sharded + _KL_TENSORS * logits * _FP32
    parts_gib = {name: size / GIB for name, size in parts.items()}
    return MemoryEstimate(whole.total, whole.trained, job.precision, shards, parts_gib, sum(parts_gib.values()))


def _tokens(job: Job, settings: Settings) -> int:
    return min(settings.tokens_per_micro_batch, max(job.workload.tokens_per_step, job.workload.longest) // job.context)


def _moments(job: Job, settings: Settings, is_sharded: bool) -> list[tuple[float, float, float]]:
    """The bytes of weight copies, activations and loss tensors at each moment that may be the peak."""
    shape, width, recomputed = job.shape, job.width, settings.recomputed_layers
    tokens = _tokens(job, settings)
    head, layer = shape.vocabulary * shape.hidden, shape.largest_layer
    trains_head = not job.config.lora.enabled
    stream = width if is_sharded or job.config.lora.enabled else _FP32  # the residual stream has the weights' type

    per_layer = _kept_by_a_layer(job, settings, stream)
    kept: float = tokens * ((shape.layers - recomputed) * per_layer + recomputed * shape.hidden * stream)
    # The compiler makes the adapters' sums again in the backward pass, and holds them all at once.
    wide = 7 if settings.compile and job.config.lora.enabled else 3
    gradients = (wide * shape.inner + 4 * shape.hidden) * width
    backward: float = tokens * (per_layer * (recomputed == shape.layers) + gradients)
    if (mixers := job.mixers).counted:
        beyond_attention = max(0, mixers.kept - job.attention_width * width)
        kept += tokens * beyond_attention * mixers.counted * (1 - recomputed / shape.layers)
        backward += tokens * (beyond_attention * (recomputed == shape.layers) + mixers.peak - mixers.kept)
    # A layer's experts are dequantized, or added to their adapters, all at once. Other matrices go one at a time.
    if shape.has_experts and job.config.lora.enabled:
        kept += 0 if layer.quantized else (shape.layers - recomputed) * layer.total * width
        backward += 3 * layer.total * width
    elif layer.quantized:
        backward += shape.inner * shape.hidden * width
    logits = shape.vocabulary * min(tokens, chunk_rows(shape.vocabulary, job.chunk_logits))
    softmax = 0 if settings.compile else min(logits, 2**26) * 2 * _FP32
    loss = logits * width + softmax + tokens * shape.hidden * (4 * _FP32 + width) + trains_head * head * width

    if not is_sharded:
        casts = 0 if width == _FP32 else trains_head * head + (0 if settings.compile else shape.in_layers.trained)
        gradient = layer.trained * _FP32  # of one layer, before it joins the others
        return [(casts * width, kept, loss), (casts * width + gradient, kept + backward, 0)]
    outside, outside_trained = shape.whole.total - shape.in_layers.total, shape.whole.trained - shape.in_layers.trained
    gathered = outside * width + (shape.in_layers.size(width) if settings.keep_gathered else 0)
    # A layer, the next as it arrives, and the gradients of two in fp32 for their reduce-scatter.
    in_flight = 0 if settings.keep_gathered else 2 * layer.size(width)
    in_flight += layer.trained * (width + _FP32)
    at_end = outside_trained * (width + _FP32) + layer.trained * _FP32
    return [
        (gathered, kept, loss),
        (gathered + in_flight, kept + backward, trains_head * head * width),
        (gathered + at_end, 0, 0),
    ]


def _kept_by_a_layer(job: Job, settings: Settings, stream: int) -> int:
    """The bytes that a layer saves for each token, given an attention kernel that stores no scores."""
    shape, width = job.shape, job.width
    attention = job.attention_width + shape.queries * (job.context > 1)  # the result, also once it is exchanged
    if settings.compile:
        return shape.hidden * stream + (2 * shape.hidden + attention + 2 * shape.inner) * width
    if job.lean and job.config.model.lean_layers and not shape.has_experts:
        return (4 * shape.hidden + attention + (3 if job.config.lora.enabled else 2) * shape.inner) * width
    # Two norms keep their input and output in fp32. Under autocast, each of five projections casts its own input.
    inputs = 2 if width == _FP32 else 5
    return 4 * shape.hidden * _FP32 + (inputs * shape.hidden + attention + 4 * shape.inner) * width
