"""The choices that make up a forward pass. Each is checked, and dropped, on its own."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from sft_app.model.attention.backends import Backend

# What a micro-batch holds: a pack, right-padded rows, or a single sample. The fastest comes first.
MODES = ("packed", "rows", "single")

# "fused": our cross-entropy, which makes each chunk's gradient at once. "chunked": the model's head and torch's
# cross-entropy, a chunk at a time. "full": torch's, on all the logits of the model's forward pass. "model": its own.
Loss = Literal["fused", "chunked", "full", "model"]


class Patch(StrEnum):
    """A part of the model that can run in another way than its own."""

    NORMS = "lean norms"
    MLPS = "lean MLPs"
    WEIGHT_CASTS = "reused weight casts"
    ROTARY = "half-precision rotary tables"
    EMBEDDINGS = "in-place embedding gradients"
    EXPERTS = "half-precision grouped experts"
    MIXER_STATES = "packed convolutions and recurrences"
    MIXER_KERNELS = "boundaries in the mixers' kernels"


_WITHIN_LAYERS = (Patch.NORMS, Patch.MLPS, Patch.WEIGHT_CASTS)
LEAN_LAYERS = (*_WITHIN_LAYERS, Patch.ROTARY, Patch.EMBEDDINGS)  # those of `model.lean_layers`


@dataclass(frozen=True)
class ForwardPath:
    attention: Backend | str  # one of our back ends, or the name of an implementation in transformers
    loss: Loss = "fused"
    patches: tuple[Patch, ...] = ()
    compiled: bool = False  # the layers, and the element-wise work of the fused loss

    def with_compiling(self) -> "ForwardPath":
        """The compiler takes the place of the lean parts of a layer."""
        others = tuple(patch for patch in self.patches if patch not in _WITHIN_LAYERS)
        return replace(self, patches=others, compiled=True)

    @property
    def lean(self) -> bool:
        return any(patch in LEAN_LAYERS for patch in self.patches)

    @property
    def mode(self) -> str:
        if isinstance(self.attention, Backend):
            return "packed"
        return "rows" if self.loss == "fused" else "single"
