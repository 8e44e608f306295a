"""The model halfway between the base and the tuned one.

It has most of what the rows teach together, and little of what it could only learn by heart from a single row.
"""

from dataclasses import replace
from typing import Any

import torch

from sft_app.model.parts import plain_name
from sft_app.model.weights.saved_model import SavedModel
from sft_app.model.weights.trainable import Vocabulary

_SHARE = 0.5  # of the update


@torch.no_grad()
def load_halfway(
    base: SavedModel, tuned: SavedModel, vocabulary: Vocabulary, dtype: torch.dtype, device: torch.device
) -> Any:
    model = tuned.load(vocabulary, dtype, device)
    if tuned.adapter and not base.adapter:
        for name, weight in model.named_parameters():
            if ".lora_B." in name or ".lora_embedding_B." in name:
                weight.mul_(_SHARE)
        return model
    before = _weights(base, vocabulary, dtype, merged=not tuned.adapter)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and name in before and before[name].shape == weight.shape:
            weight.lerp_(before[name].to(weight), 1 - _SHARE)
    return model


def _weights(base: SavedModel, vocabulary: Vocabulary, dtype: torch.dtype, *, merged: bool) -> dict[str, torch.Tensor]:
    """Under the export's names. The run may have started from an adapter, which a `merged` export has absorbed."""
    base = replace(base, options=replace(base.options, quantize=None)) if merged else base
    model = base.load(vocabulary, dtype, torch.device("cpu"))
    if merged and base.adapter:
        from peft.tuners.tuners_utils import BaseTunerLayer

        for layer in (layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)):
            layer.merge()
    weights = model.named_parameters(remove_duplicate=False)
    return {plain_name(name) if merged else name: weight for name, weight in weights}
