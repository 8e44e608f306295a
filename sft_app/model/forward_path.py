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
    """A kind of module whose `forward` can be replaced. Together they are the lean layers of `model.lean_layers`."""

    NORMS = "lean norms"
    MLPS = "lean MLPs"
    WEIGHT_CASTS = "reused weight casts"
    ROTARY = "half-precision rotary tables"
    EMBEDDINGS = "in-place embedding gradients"


@dataclass(frozen=True)
class ForwardPath:
    attention: Backend | str  # one of our back ends, or the name of an implementation in transformers
    loss: Loss = "fused"
    patches: tuple[Patch, ...] = ()
    compiled: bool = False  # the layers, and the element-wise work of the fused loss

    def with_compiling(self) -> "ForwardPath":
        """The compiler takes the place of the patches within a layer."""
        outside = tuple(patch for patch in self.patches if patch in (Patch.ROTARY, Patch.EMBEDDINGS))
        return replace(self, patches=outside, compiled=True)

    @property
    def lean(self) -> bool:
        return bool(self.patches)

    @property
    def mode(self) -> str:
        if isinstance(self.attention, Backend):
            return "packed"
        return "rows" if self.loss == "fused" else "single"
