"""Hugging Face folders with random weights, from a toy to the shape of Qwen2.5-7B."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from qualify.data import tiny_tokenizer

# The constant that one component of every query and key has in a model with scores as large as Qwen2-7B's.
LARGE_COMPONENT = 272.0
_SHARD_BYTES = 2**30


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int = 384
    tied: bool = True
    family: str = "qwen2"
    dtype: str = "bfloat16"
    deviation: float = 0.02  # of the weights
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def parameters(self) -> int:
        attention = 2 * self.hidden * self.hidden * (self.heads + self.key_heads) // self.heads
        layer = attention + 3 * self.hidden * self.intermediate
        return self.layers * layer + (1 if self.tied else 2) * self.vocabulary * self.hidden


# For comparing numbers. The weights are large enough that attention has a say in the loss.
TOY = Shape("toy", 32, 64, 2, 4, 2, dtype="float32", deviation=0.1)
SMALL = Shape("small", 256, 704, 4, 4, 2, vocabulary=2048, dtype="float32", deviation=0.04)
# For measuring speed.
SMOLLM2 = Shape("SmolLM2-135M", 576, 1536, 30, 9, 3, 49152, family="llama")
QWEN_7B = Shape("Qwen2.5-7B", 3584, 18944, 28, 28, 4, 152064, tied=False)
QWENS = [
    QWEN_7B,
    Shape("Qwen2.5-3B", 2048, 11008, 36, 16, 2, 151936),
    Shape("Qwen2.5-1.5B", 1536, 8960, 28, 12, 2, 151936),
    Shape("Qwen2.5-0.5B", 896, 4864, 24, 14, 2, 151936),
]


def save_config(folder: Path, shape: Shape) -> None:
    """All of the folder but its weights."""
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model(
        shape.family,
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=32768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        dtype=shape.dtype,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **shape.settings,
    ).save_pretrained(folder)


def save_weights(folder: Path, shape: Shape, device: str, large_scores: bool = False) -> None:
    """Drawn on `device` and written a shard at a time, so that a 7B model takes seconds and little memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    generator = torch.Generator(device).manual_seed(0)
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    parameters = dict(model.named_parameters())
    for count, (name, parameter) in enumerate(parameters.items(), 1):
        weight = torch.ones(parameter.shape, dtype=getattr(torch, shape.dtype), device=device)
        if "norm" in name and shape.family.startswith("qwen3_5") and "linear_attn" not in name:
            weight.zero_()  # these multiply by 1 + weight
        elif "norm" not in name:
            weight.normal_(std=shape.deviation, generator=generator)
        if large_scores and name.startswith(("model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj")):
            _make_constant(weight, shape.hidden // shape.heads)
        shard[name] = weight.cpu()
        if count == len(parameters) or sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            file = f"model-{count:05}.safetensors"
            save_file(shard, folder / file, metadata={"format": "pt"})
            files |= dict.fromkeys(shard, file)
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _make_constant(projection: torch.Tensor, head_size: int) -> None:
    """Each head's slowest rotary pair becomes (LARGE_COMPONENT, 0), which adds the same to all of a query's scores."""
    pairs = projection.view(-1, 2, head_size // 2, *projection.shape[1:])
    pairs[:, :, -1] = 0
    if projection.ndim == 1:
        pairs[:, 0, -1] = LARGE_COMPONENT
