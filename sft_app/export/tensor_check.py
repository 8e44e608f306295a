"""An export has its base's tensors: the trained ones with their training in them, and all others unchanged."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from sft_app.model.weights.quantized import PlainTensors
from sft_app.model.weights.stored_files import StoredTensors

_SAMPLED = 4096
# Of the training's change to the weights. Rounding to the nearest number takes back what is below half a spacing.
_LEAST_KEPT = 0.8


class Mismatch(Exception):
    """The message completes "The export failed its check: ..."."""


class MaybeRounding(Mismatch):
    pass


@dataclass
class Written:
    """What the weights of an export are meant to be."""

    base: PlainTensors
    dtype: torch.dtype | None  # of all floats, if `export.dtype` names one
    dequantized_as: torch.dtype
    trained: dict[str, Tensor] = field(default_factory=dict)  # some values of each trained tensor, before rounding
    coarsest: torch.dtype = torch.float32  # of the types that the trained or converted ones were rounded to

    def untrained(self, name: str) -> Tensor:
        tensor = self.base[name]
        dtype = self.dtype or (self.dequantized_as if name in self.base.dequantized else tensor.dtype)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor


def sampled(tensor: Tensor, size: int | None = None) -> Tensor:
    """The values at fixed places among the first `size`, so that grown embeddings can be compared with their base."""
    size, generator = size or tensor.numel(), torch.Generator().manual_seed(0)
    places = torch.arange(size) if size <= _SAMPLED else torch.randint(size, (_SAMPLED,), generator=generator)
    return tensor.reshape(-1)[places].float()


def check_tensors(folder: Path, written: Written) -> str:
    """What was found, in words."""
    found, base = StoredTensors(folder), written.base
    if missing := [name for name in base if name not in found]:
        raise Mismatch(f"it lacks the base's tensor {missing[0]}")
    if extra := [name for name in found if name not in base and name not in written.trained]:
        raise Mismatch(f"it has a tensor that the base lacks, {extra[0]}")
    kept = changed = 0.0
    for name, tensor in found.items():
        if name not in written.trained:
            if not _same_bits(tensor, written.untrained(name)):
                raise Mismatch(f"its tensor {name} differs from the base's, and was not trained")
            continue
        before = base.get(name, tensor)
        values, wanted = sampled(tensor, before.numel()), written.trained[name]
        if not torch.equal(values, wanted.to(tensor.dtype).float()):
            raise Mismatch(f"its tensor {name} is not the trained one")
        if name in base:
            start, weight = sampled(before).double(), before.numel() / len(values)
            kept += weight * float((values - start) @ (wanted - start))
            changed += weight * float((wanted - start).square().sum())
    if kept < _LEAST_KEPT * changed:
        raise MaybeRounding(f"rounding leaves only {kept / changed:.0%} of what training changed in its weights")
    count = len(found) - len(written.trained)
    how = (
        "as the base has them, in the export's type" if written.dtype or base.dequantized else "the base's, bit for bit"
    )
    return f"Its {len(found):,} tensors have the base's names, and the {count:,} that were not trained are {how}."


def _same_bits(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))
