"""An estimate of the memory that training takes on each device, from a model that has shapes but no weights."""

from dataclasses import dataclass
from typing import Any

from sft_app.config import Config
from sft_app.config.model import ModelConfig
from sft_app.model.loading import decoder_layers
from sft_app.model.losses.chunking import CHUNK_LOGITS, MIN_CHUNK_ROWS
from sft_app.model.traits import expert_counts, head_size, setting

_GIB = 2**30
_FP32 = 4


@dataclass(frozen=True)
class MemoryEstimate:
    parameters: int
    trained_parameters: int
    precision: str
    shards: int  # the ranks over which weights, gradients and optimizer state are divided
    parts_gib: dict[str, float]
    total_gib: float


def estimate_memory(config: Config, model: Any, world_size: int) -> MemoryEstimate:
    """`trainer.precision=auto` is taken as bf16, since the device that will train is not at hand."""
    trainer = config.trainer
    precision = "bf16-mixed" if trainer.precision == "auto" else trainer.precision
    width = _FP32 if precision == "32-true" else 2
    shards = {"fsdp": world_size, "hsdp": trainer.shard_size or trainer.devices or 1}.get(trainer.strategy, 1)
    total, trained = _counts(model)
    frozen_width = width if config.lora.enabled else _FP32

    if shards > 1:
        # Whole at one time: the embeddings and head, one layer, and the next as it arrives. Each has its gradient.
        layers = [_counts(layer) for layer in decoder_layers(model)]
        largest, in_layers = max(layers, default=(0, 0)), [sum(counts[kind] for counts in layers) for kind in (0, 1)]
        copies = (total - in_layers[0] + 2 * largest[0]) * width
        copies += (trained - in_layers[1] + largest[1]) * (width + _FP32)
    else:
        copies = trained * width if width < _FP32 else 0

    text = model.config.get_text_config()
    tokens = min(config.tokens_per_micro_batch, config.batch.tokens_per_step)
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    logits = vocabulary * min(tokens, max(MIN_CHUNK_ROWS, CHUNK_LOGITS // vocabulary))
    parts = {
        "weights": (trained * _FP32 + (total - trained) * frozen_width) / shards,
        "gradients": trained * _FP32 / shards,
        "optimizer state": 2 * trained * _FP32 / shards,
        "working copies of weights": copies,
        "activations": tokens * _activation_bytes(text, width, config.model),
        # One chunk of logits, and the head's gradient before it joins the others.
        "loss": logits * (_FP32 + 2 * width) + (0 if config.lora.enabled else vocabulary * hidden * _FP32),
    }
    parts_gib = {name: size / _GIB for name, size in parts.items()}
    return MemoryEstimate(total, trained, precision, shards, parts_gib, sum(parts_gib.values()))


def _counts(module: Any) -> tuple[int, int]:
    weights = list(module.parameters())
    return sum(weight.numel() for weight in weights), sum(weight.numel() for weight in weights if weight.requires_grad)


def _activation_bytes(config: Any, width: int, options: ModelConfig) -> int:
    """What one token keeps for the backward pass, in Llama-like layers whose attention stores no scores."""
    hidden = setting(config, "hidden_size", "d_model", default=0)
    layers = setting(config, "num_hidden_layers", default=0)
    heads = setting(config, "num_attention_heads", default=0)
    attention = 2 * (heads + setting(config, "num_key_value_heads", default=heads)) * head_size(config)
    inner = setting(config, "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
    experts, active = expert_counts(config)
    if experts:
        inner = active * setting(config, "moe_intermediate_size", default=inner)
    if options.runs_lean and not experts:
        layer = (4 * hidden + attention + 2 * inner) * width
    else:
        # Two norms keep their input and output in fp32. Under autocast, each of five projections casts its own input.
        layer = 4 * hidden * _FP32 + ((2 if width == _FP32 else 5) * hidden + attention + 4 * inner) * width
    return int(layers * hidden * _FP32 + layer if options.gradient_checkpointing else layers * layer)
