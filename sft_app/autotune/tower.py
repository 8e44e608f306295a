"""What a vision tower adds to a step's memory and work, as if it were a plain ViT."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sft_app.data.corpus import Corpus
from sft_app.model.traits import setting

_FP32 = 4


@dataclass(frozen=True)
class PixelLoad:
    """How many pixel values the tower gets for each token of the data."""

    mean: float = 0.0
    most: float = 0.0  # in any one sample

    @classmethod
    def of(cls, corpus: Corpus) -> "PixelLoad":
        if not corpus.has_images:
            return cls()
        values = corpus.image_totals("pixel_values")
        return cls(float(values.sum() / corpus.lengths.sum()), float(np.max(values / corpus.lengths)))


@dataclass(frozen=True)
class Tower:
    layers: int = 0
    hidden: int = 0
    inner: int = 0
    patch_values: int = 1  # the pixel values in one patch

    @classmethod
    def of(cls, model_config: Any) -> "Tower":
        if (config := getattr(model_config, "vision_config", None)) is None:
            return cls()
        hidden = setting(config, "embed_dim", "hidden_size", default=0)
        patch = 3 * setting(config, "patch_size", default=14) ** 2 * setting(config, "temporal_patch_size", default=1)
        layers, inner = setting(config, "num_hidden_layers", "depth", default=0), setting(config, "intermediate_size")
        return cls(layers, hidden, inner or 4 * hidden, patch)

    def flops(self, pixel_values: float, *, is_trained: bool) -> float:
        """Of its products with weights. Attention within an image is left out."""
        weights = self.layers * self.hidden * (4 * self.hidden + 2 * self.inner)
        return (6 if is_trained else 2) * weights * pixel_values / self.patch_values

    def memory(self, pixel_values: float, width: int, *, is_trained: bool, is_recomputed: bool) -> tuple[float, float]:
        """The bytes that stay until the backward pass, and those that one layer needs while it runs."""
        patches = pixel_values / self.patch_values
        layer = patches * (3 * self.hidden * _FP32 + (6 * self.hidden + 2 * self.inner) * width)
        kept = self.layers * (patches * self.hidden * _FP32 if is_recomputed else layer) * is_trained
        return pixel_values * _FP32 + kept, layer
