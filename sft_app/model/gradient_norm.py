"""The norm of tensors that may be sharded, and over several meshes, as experts and the other weights are."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

T = TypeVar("T", bound=Tensor)


def by_mesh(tensors: Iterable[T]) -> list[list[T]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[getattr(tensor, "device_mesh", None)].append(tensor)
    return list(groups.values())


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """If any is sharded, every rank has to call this."""
    norms = [get_total_norm(group) for group in by_mesh(tensors)]
    whole = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    return whole[0] if len(whole) == 1 else torch.stack(whole).norm() if whole else torch.zeros(())
