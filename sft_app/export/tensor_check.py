"""Checks that an export has its base's tensors: the trained ones with their updates, and all others unchanged."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from sft_app.model.weights.quantized import PlainTensors
from sft_app.model.weights.stored_files import StoredTensors

_SAMPLED = 4096
# The fraction of training's change to the weights that has to survive rounding, which undoes small changes.
_LEAST_KEPT = 0.8


class Mismatch(Exception):
    """The message completes "The export failed its check: ..."."""


class MaybeRounding(Mismatch):
    """A mismatch that rounding to half precision may have caused."""


@dataclass
class Written:
    """The expected content of an export's weight files."""

    base: PlainTensors
    dtype: torch.dtype | None  # of all floats, if `export.dtype` names one
    dequantized_as: torch.dtype
    trained: dict[str, Tensor] = field(default_factory=dict)  # some values of each trained tensor, before rounding
    coarsest: torch.dtype = torch.float32  # the least precise dtype that any weight was rounded to

    def untrained(self, name: str) -> Tensor:
        tensor = self.base[name]
        dtype = self.dtype or (self.dequantized_as if name in self.base.dequantized else tensor.dtype)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor


def sampled(tensor: Tensor, size: int | None = None) -> Tensor:
    """The values at fixed random indices below `size`, so that grown embeddings can be compared with their base."""
    size, generator = size or tensor.numel(), torch.Generator().manual_seed(0)
    indices = torch.arange(size) if size <= _SAMPLED else torch.randint(size, (_SAMPLED,), generator=generator)
    return tensor.reshape(-1)[indices].float()


def check_tensors(folder: Path, written: Written) -> str:
    """Returns a summary, or raises Mismatch."""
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
    is_cast = written.dtype or base.dequantized
    how = "as the base has them, in the export's type" if is_cast else "the base's, bit for bit"
    untrained = f", and the {count:,} that were not trained are {how}" if count else ""
    return f"Its {len(found):,} tensors have the base's names{untrained}."


def _same_bits(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))
