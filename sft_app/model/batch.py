"""One micro-batch, as tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from sft_app.packing.arrays import PackArrays
from sft_app.packing.tails import without_tails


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
    # Further arguments of the model, from each `InputEncoder`.
    token_inputs: dict[str, Tensor] = field(default_factory=dict)
    batch_inputs: dict[str, Tensor] = field(default_factory=dict)

    @property
    def target_weights(self) -> Tensor | None:
        """(targets,), if the samples have weights."""
        if self.host.sample_weights is None:
            return None
        weights = torch.from_numpy(self.host.sample_weights[self.host.target_samples])
        return weights.to(self.target_ids.device, non_blocking=True)

    @classmethod
    def from_arrays(cls, arrays: PackArrays) -> "PackedBatch":
        tensors: dict[str, Any] = {
            spec.name: torch.tensor(getattr(arrays, spec.name)) for spec in fields(cls) if spec.type is Tensor
        }
        return cls(**tensors, max_seqlen=arrays.max_seqlen, sample_ids=arrays.sample_ids, host=arrays)

    def without_tails(self) -> "PackedBatch":
        """Without the tokens that no target depends on. Further inputs for the whole batch may count its tokens."""
        if self.batch_inputs or not (found := without_tails(self.host)):
            return self
        host, kept = found
        index, offsets = (
            torch.from_numpy(a).to(self.input_ids.device, non_blocking=True) for a in (kept, host.cu_seqlens)
        )
        return replace(
            self,
            input_ids=self.input_ids[index],
            labels=self.labels[index],
            position_ids=self.position_ids[index],
            cu_seqlens=offsets,
            max_seqlen=host.max_seqlen,
            target_positions=torch.searchsorted(index, self.target_positions),
            host=host,
            token_inputs={name: values[..., index] for name, values in self.token_inputs.items()},
        )

    def pin_memory(self) -> "PackedBatch":
        return self._with_tensors(Tensor.pin_memory)

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "PackedBatch":
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> "PackedBatch":
        changed: dict[str, Any] = {
            spec.name: change(getattr(self, spec.name)) for spec in fields(self) if spec.type is Tensor
        }
        for group in ("token_inputs", "batch_inputs"):
            changed[group] = {name: change(tensor) for name, tensor in getattr(self, group).items()}
        return replace(self, **changed)


class InputEncoder:
    """Makes further arguments of one model's `forward`, such as token types. A subclass is listed in `INPUT_ENCODERS`.

    It runs on the host, ahead of the step, and also on the samples of the check before step 1.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

    def applies(self) -> bool:
        return True

    def per_token(self, arrays: PackArrays) -> dict[str, Tensor]:
        """Tensors of shape (tokens,), which are laid out in rows and divided among ranks as the token ids are."""
        return {}

    def per_batch(self, arrays: PackArrays) -> dict[str, Tensor]:
        """Tensors that the model gets as they are."""
        return {}


INPUT_ENCODERS: list[type[InputEncoder]] = []
