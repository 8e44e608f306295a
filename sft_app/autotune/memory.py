"""An estimate of the tensors on each rank, at a step's peak."""

from dataclasses import dataclass

from sft_app.autotune.job import GIB, Job, Settings
from sft_app.distributed.zero import BUCKET
from sft_app.model.losses.chunking import chunk_rows

_FP32 = 4
_KL_TENSORS = 5  # of a chunk's size, beyond those of cross-entropy
_ZERO_BUCKETS = 3  # two that gradients are reduced in, and one that is being sent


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
    if stage := job.config.trainer.deepspeed_stage:
        parts = _under_zero(job, stage, shards, parts)
    moments = (
        dict(zip(("working copies of weights", "activations", "loss"), sizes, strict=True))
        for sizes in _moments(job, settings)
    )
    parts |= max(moments, key=lambda moment: sum(moment.values()))
    if pixel_values := _tokens(job, settings) * job.workload.pixels.most:
        flags = {"is_trained": job.config.model.train_vision, "is_recomputed": settings.recomputed_layers > 0}
        kept, running = job.shape.tower.memory(pixel_values, job.width, **flags)
        # The tower runs while the text model holds no activations, so it may use that room.
        parts["vision tower"] = kept + max(0.0, running - parts["activations"] - parts["loss"])
    if teacher := job.teacher:
        is_sharded = job.gathers_weights(settings.strategy) and not stage
        gathered = (teacher.whole.total - teacher.in_layers.total) * job.width + 2 * teacher.largest_layer.size(
            job.width
        )
        logits = job.shape.vocabulary * min(_tokens(job, settings), chunk_rows(job.shape.vocabulary))
        weights = teacher.whole.size(job.width) * ((not offloads) / shards if is_sharded else 1)
        parts["teacher"] = weights + gathered * is_sharded + _KL_TENSORS * logits * _FP32
    parts_gib = {name: size / GIB for name, size in parts.items()}
    return MemoryEstimate(whole.total, whole.trained, job.precision, shards, parts_gib, sum(parts_gib.values()))


def _under_zero(job: Job, stage: int, shards: int, sharded: dict[str, float]) -> dict[str, float]:
    """DeepSpeed keeps weights in the compute precision beside the optimizer's. `sharded` is what FSDP would hold."""
    whole, on_card = job.shape.whole, not job.config.trainer.cpu_offload
    weights = whole.size(job.width) * (on_card / shards if stage == 3 else 1) + on_card * whole.trained * _FP32 / shards
    gradients = whole.trained * (_FP32 + job.width) if stage == 1 else whole.trained * _FP32 / shards
    buckets = _ZERO_BUCKETS * min(BUCKET, whole.trained) * _FP32
    return sharded | {"weights": weights, "gradients": gradients * (on_card or stage < 3) + buckets}


def _tokens(job: Job, settings: Settings) -> int:
    return min(settings.tokens_per_micro_batch, max(job.workload.tokens_per_step, job.workload.longest) // job.context)


def _moments(job: Job, settings: Settings) -> list[tuple[float, float, float]]:
    """The bytes of weight copies, activations and loss tensors at each moment that may be the peak."""
    shape, width, recomputed = job.shape, job.width, settings.recomputed_layers
    tokens = _tokens(job, settings)
    head, layer = shape.vocabulary * shape.hidden, job.gathered(shape.largest_layer, 1, settings)
    is_sharded, is_zero = job.gathers_weights(settings.strategy), bool(job.config.trainer.deepspeed_stage)
    trains_head = not job.config.lora.enabled
    holds_whole_experts = 1 < settings.expert_ways == job.shards(settings.strategy)
    is_half = is_sharded or is_zero or job.config.lora.enabled
    stream = width if is_half else _FP32  # the residual stream has the weights' type

    per_layer = _kept_by_a_layer(job, settings, stream)
    inputs = min(recomputed, 2) if settings.offload_activations else recomputed
    kept: float = tokens * ((shape.layers - recomputed) * per_layer + inputs * shape.hidden * stream)
    # The compiler makes the adapters' sums again in the backward pass, and holds them all at once.
    wide = 7 if settings.compile and job.config.lora.enabled else 3
    gradients = (wide * shape.inner + 4 * shape.hidden) * width
    backward: float = tokens * (per_layer * (recomputed == shape.layers) + gradients)
    if shape.experts.layers:  # each token's copies and their gradients, and also those that are on their way
        backward += tokens * (2 + (settings.expert_ways > 1)) * shape.experts.active * shape.hidden * width
    if (mixers := job.mixers).counted:
        beyond_attention = max(0, mixers.kept - job.attention_width * width)
        kept += tokens * beyond_attention * mixers.counted * (1 - recomputed / shape.layers)
        backward += tokens * (beyond_attention * (recomputed == shape.layers) + mixers.peak - mixers.kept)
    # A layer's experts are dequantized, or added to their adapters, all at once. Other matrices go one at a time.
    if shape.has_experts and job.config.lora.enabled:
        kept += 0 if layer.quantized else (shape.layers - recomputed) * layer.total * width
        backward += 3 * layer.total * width
    elif holds_whole_experts and not settings.keep_gathered:  # FSDP does not free their half-precision copies
        kept += (1 - recomputed / shape.layers) * shape.experts.weights.total / settings.expert_ways * width
    elif layer.quantized:
        backward += shape.inner * shape.hidden * width
    logits = shape.vocabulary * min(tokens, chunk_rows(shape.vocabulary, job.chunk_logits))
    softmax = 0 if settings.compile else min(logits, 2**26) * 2 * _FP32
    loss = logits * width + softmax + tokens * shape.hidden * (4 * _FP32 + width) + trains_head * head * width

    if is_zero and not is_sharded:
        return [(0, kept, loss), (layer.trained * width, kept + backward, trains_head * head * width)]
    if not is_sharded:
        cast_in_layers = shape.experts.weights if settings.compile else shape.in_layers
        casts = 0 if width == _FP32 else trains_head * head + cast_in_layers.trained
        gradient = layer.trained * _FP32  # of one layer, before it joins the others
        return [(casts * width, kept, loss), (casts * width + gradient, kept + backward, 0)]
    outside, outside_trained = shape.whole.total - shape.in_layers.total, shape.whole.trained - shape.in_layers.trained
    in_layers = job.gathered(shape.in_layers, shape.layers, settings).size(width)
    # Under ZeRO-3, the products of a layer that is not recomputed keep its gathered weights alive.
    gathered = outside * width + in_layers * (1 - recomputed / shape.layers if is_zero else settings.keep_gathered)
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
    attention += (shape.queries + shape.keys) * shape.has_head_norms
    if shape.experts.layers:  # each token's copies, and the activations, which the compiler does not see whole
        attention += shape.experts.active * shape.hidden + shape.inner
    if settings.compile:
        return shape.hidden * stream + (2 * shape.hidden + attention + 2 * shape.inner) * width
    if job.lean and job.config.model.lean_layers and not shape.has_experts:
        keeps_product = job.config.lora.enabled or job.config.model.float8
        return (4 * shape.hidden + attention + (2 + keeps_product) * shape.inner) * width
    # Two norms keep their input and output in fp32. Under autocast, each of five projections casts its own input.
    inputs = 2 if width == _FP32 else 5
    return 4 * shape.hidden * _FP32 + (inputs * shape.hidden + attention + 4 * shape.inner) * width
