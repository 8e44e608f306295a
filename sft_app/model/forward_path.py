"""The choices that make up a forward pass. Each is checked, and dropped, separately."""

from dataclasses import dataclass, replace
from typing import Literal

from sft_app.model.attention.backends import Backend
from sft_app.model.patches.base import Patch

# What a micro-batch holds: a pack, right-padded rows, or a single sample. The fastest comes first.
MODES = ("packed", "rows", "single")

# "fused": our cross-entropy, which makes each chunk's gradient at once. "chunked": the model's head and torch's
# cross-entropy, a chunk at a time. "full": torch's, on all the logits that the model returns. "model": `outputs.loss`.
Loss = Literal["fused", "chunked", "full", "model"]


@dataclass(frozen=True)
class ForwardPath:
    attention: Backend | str  # one of our back ends, or the name of an implementation in transformers
    loss: Loss = "fused"
    patches: tuple[type[Patch], ...] = ()
    compiled: bool = False  # the layers, and the element-wise work of the fused loss
    offloads: bool = False  # the inputs of recomputed layers wait on the host

    def with_compiling(self) -> "ForwardPath":
        """This path with compiled layers, and without the patches that the compiler replaces."""
        others = tuple(patch for patch in self.patches if not patch.is_replaced_by_compiling)
        return replace(self, patches=others, compiled=True)

    @property
    def lean(self) -> bool:
        return any(patch.is_lean for patch in self.patches)

    @property
    def mode(self) -> str:
        if isinstance(self.attention, Backend):
            return "packed"
        return "rows" if self.loss == "fused" else "single"
