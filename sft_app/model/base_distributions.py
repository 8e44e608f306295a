"""The base model's next-token distributions on some samples, and the KL divergence from them.

They are recorded before training, so no second copy of the model is needed. Each keeps its likeliest tokens, and pools
the others into one outcome. The divergence over those outcomes is at most the one over the whole vocabulary.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sft_app.model.batch import PackedBatch
from sft_app.model.losses.objective import Objective, Targets, TokenLosses
from sft_app.packing.arrays import Ints, PackArrays
from sft_app.packing.bins import places_within

KEPT_TOKENS = 64


class Recorded(NamedTuple):
    rows: Ints  # (targets,)
    ids: NDArray[np.int32]  # (targets, kept)
    log_probs: NDArray[np.float32]  # (targets, kept + 1): the pooled outcome comes last


class BaseDistributions:
    """One row for each target, on the host. `targets` has their number for each sample id."""

    def __init__(self, targets: Mapping[str, int]) -> None:
        self._first_rows = dict(zip(targets, accumulate(targets.values(), initial=0), strict=False))

    def rows(self, arrays: PackArrays) -> Ints:
        """The row of each of a micro-batch's targets, or -1 for that of another sample."""
        firsts = np.array([self._first_rows.get(name, -1) for name in arrays.sample_ids], np.int64)
        firsts = firsts[arrays.target_samples]
        return np.where(firsts < 0, -1, firsts + places_within(np.bincount(arrays.target_samples)))

    def fill(self, parts: Iterable[Recorded]) -> None:
        """`parts` have every row, in any order."""
        rows, ids, log_probs = map(np.concatenate, zip(*parts, strict=True))
        order = np.unique(rows, return_index=True)[1]
        self._ids, self._log_probs = ids[order], log_probs[order]

    def at(self, rows: Ints, device: torch.device) -> dict[str, Tensor]:
        found = {"base_ids": self._ids[rows].astype(np.int64), "base_log_probs": self._log_probs[rows]}
        return {name: torch.from_numpy(values).to(device, non_blocking=True) for name, values in found.items()}


def _pooled_log_probs(logits: Tensor, ids: Tensor) -> Tensor:
    rest = logits.scatter(1, ids, torch.finfo(logits.dtype).min).logsumexp(-1, keepdim=True)
    return torch.cat([logits.gather(1, ids), rest], dim=1).log_softmax(-1)


class Recording(Objective):
    """Cross-entropy, which keeps each target's distribution in `parts`."""

    def __init__(self, base: BaseDistributions) -> None:
        self._base, self.parts = base, list[Recorded]()

    def per_target(self, batch: PackedBatch) -> dict[str, Tensor]:
        return {"rows": torch.from_numpy(self._base.rows(batch.host)).to(batch.target_ids.device)}

    def losses(self, logits: Tensor, log_probs: Tensor, **per_target: Tensor) -> Tensor:
        ids = logits.topk(min(KEPT_TOKENS, logits.shape[1] - 1)).indices
        columns = per_target["rows"], ids.int(), _pooled_log_probs(logits, ids)
        self.parts.append(Recorded(*(column.cpu().numpy() for column in columns)))
        return -log_probs


class Divergence(Objective):
    """KL(base || model) at each target."""

    def __init__(self, base: BaseDistributions) -> None:
        self._base = base

    def per_target(self, batch: PackedBatch) -> dict[str, Tensor]:
        return self._base.at(self._base.rows(batch.host), batch.target_ids.device)

    def losses(self, logits: Tensor, log_probs: Tensor, **per_target: Tensor) -> Tensor:
        theirs, ours = per_target["base_log_probs"], _pooled_log_probs(logits, per_target["base_ids"])
        return (theirs.exp() * (theirs - ours)).sum(-1)


class ReportedDivergence(Divergence):
    """It gives the divergence as each target's loss, where other objectives give cross-entropy."""

    def from_logits(self, logits: Tensor, targets: Targets, accuracy: bool) -> TokenLosses:
        each = self.losses(logits.float(), logits, **targets.extras)
        return TokenLosses(each.sum(), each.detach(), each.new_zeros(()) if accuracy else None)
