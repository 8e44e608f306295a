"""One micro-batch, as tensors."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sft_app.packing.arrays import PackArrays


@dataclass(frozen=True)
class PackedBatch:
    """The fields of `PackArrays`, which says what each means."""

    input_ids: Tensor  # (tokens,)
    labels: Tensor  # (tokens,)
    position_ids: Tensor  # (tokens,)
    cu_seqlens: Tensor  # (segments + 1,)
    max_seqlen: int
    sample_ids: tuple[str, ...]
    target_positions: Tensor  # (targets,)
    target_ids: Tensor  # (targets,)
    target_samples: Tensor  # (targets,)
    # Shapes and boundaries are read from this copy, so that the host never waits for the device.
    host: PackArrays

    @property
    def target_weights(self) -> Tensor | None:
        """(targets,), if the samples have weights."""
        if self.host.sample_weights is None:
            return None
        weights = torch.from_numpy(self.host.sample_weights[self.host.target_samples])
        return weights.to(self.target_ids.device, non_blocking=True)

    @classmethod
    def from_arrays(cls, arrays: PackArrays) -> "PackedBatch":
        tensors = {spec.name: torch.tensor(getattr(arrays, spec.name)) for spec in fields(cls) if spec.type is Tensor}
        return cls(**tensors, max_seqlen=arrays.max_seqlen, sample_ids=arrays.sample_ids, host=arrays)

    def pin_memory(self) -> "PackedBatch":
        return self._with_tensors(Tensor.pin_memory)

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "PackedBatch":
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> "PackedBatch":
        changed = {spec.name: change(getattr(self, spec.name)) for spec in fields(self) if spec.type is Tensor}
        return replace(self, **changed)  # type: ignore[arg-type]
