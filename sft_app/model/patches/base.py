"""The interface of a fast path. A new one is a subclass of `Patch`, listed in `registry.PATCHES`."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from sft_app.config.model import ModelConfig
from sft_app.model.mixers.switch import Mixers
from sft_app.model.patches.casts import WeightCasts


@dataclass(frozen=True)
class PatchTarget:
    model: Any  # from transformers
    options: ModelConfig
    casts: WeightCasts
    mixers: Mixers
    device_type: str
    has_images: bool  # whether the run's data has any


class Patch(ABC):
    """Replaces a part of one model with code that computes the same. It changes neither weights nor their names.

    It must not set `forward` on a decoder layer or an attention module: `PathSwitch` resets those. A hook is safe.
    """

    name: ClassVar[str]  # as in "The lean norms failed the check"
    fallback: ClassVar[str] = "The model's own code runs in their place, with more memory."  # said if it is dropped
    fix: ClassVar[str] = "`train` goes on without them"  # what `verify` advises if the patch fails
    requires: ClassVar["type[Patch] | None"] = None
    needs_packs: ClassVar[bool] = True  # if so, it is off when the model cannot be packed
    is_needed_for_sharing: ClassVar[bool] = False  # prefixes cannot be shared without it
    is_lean: ClassVar[bool] = False  # `model.lean_layers` switches it
    is_replaced_by_compiling: ClassVar[bool] = False
    mixes_rounding_of_samples: ClassVar[bool] = False  # if so, the check for leaks has to allow a rounding error
    # If so, it rounds more coarsely. It is checked after the others, and its failure ends the run with `fix`.
    is_asked_for: ClassVar[bool] = False

    def __init__(self, target: PatchTarget) -> None:
        self.target = target

    @abstractmethod
    def applies(self) -> bool:
        """Whether the patch would replace anything in this model. It is asked once, before any patch is applied."""

    @abstractmethod
    def apply(self) -> None: ...

    @abstractmethod
    def revert(self) -> None: ...

    def rounding_imitated(self) -> AbstractContextManager[None]:
        """Inside, the unmodified model has noise of the size of this patch's rounding, which sets the tolerances."""
        return nullcontext()
