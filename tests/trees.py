"""Random prefix trees in micro-batches too small for them, and tiny models to run them on."""

import numpy as np
import torch

from sft_app.config.model import LoraConfig
from sft_app.model.weights.lora import add_lora
from sft_app.packing.assemble import assemble
from tests.families import tiny_family_model
from tests.packing.corpora import held_layout, random_tree, whole_step

MODELS = {
    "plain": ("llama", {"num_hidden_layers": 2}),
    "windows, sinks and the balance loss": ("gpt_oss", {"num_hidden_layers": 2}),
    "windows and a soft cap, with LoRA": ("gemma2", {"num_hidden_layers": 2}),
    "keys that layers share": ("gemma4_text", {}),
    # A random head's result is near zero. Normalized with the usual epsilon, its rounding moves the gradient by 1e-5.
    "delta rule": ("qwen3_5_text", {"rms_norm_eps": 1e-4}),
    "Mamba 2, with LoRA": ("bamba", {"num_hidden_layers": 2, "attn_layer_indices": [1]}),
    "short convolution": ("lfm2", {}),
}


def model_named(name):
    family, settings = MODELS[name]
    model = tiny_family_model(family, **settings)
    for key, weight in model.named_parameters():
        if family == "gemma4_text" and "q_norm" in key:  # unscaled scores put fp32 itself 2e-5 from fp64
            torch.nn.init.constant_(weight, 0.25)
    if "LoRA" in name:
        add_lora(model, LoraConfig(True, rank=2))
        for weight in (weight for key, weight in model.named_parameters() if "lora_B" in key):
            torch.nn.init.normal_(weight, std=0.002)
    return model


def random_step(seed, world_size=1):
    """The samples, and each rank's arrays. Some rank holds a prefix that continues another."""
    rng = np.random.default_rng(seed)
    while True:
        corpus = random_tree(rng, 14 * world_size, run=30)
        corpus.masks = [mask & (np.arange(len(mask)) < max(2, len(mask) - rng.integers(4))) for mask in corpus.masks]
        for mask in corpus.masks:
            mask[1] |= not mask[1:].any()
        ranks = held_layout(corpus, int(corpus.lengths.max()), world_size) or []
        if any(batch.is_prefix and batch.held for rank in ranks for batch in rank):
            samples = list(zip(map(str, range(len(corpus.rows))), corpus.rows, corpus.masks, strict=True))
            return samples, [[assemble(batch, whole_step(corpus), corpus) for batch in rank] for rank in ranks]
