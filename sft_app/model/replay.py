"""The objective of `retain=replay`: the KL divergence from the base on replay samples, and the run's on the rest."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sft_app.model.base_distributions import BaseDistributions, Divergence
from sft_app.model.batch import PackedBatch
from sft_app.model.losses.objective import Head, Objective, Targets, TokenLosses

_IS_REPLAYED = "is_replayed"
Part = Callable[[Objective, Tensor, Targets], TokenLosses]


class WithReplay(Objective):
    """Each objective gets only its own targets, so the run's keeps its fused path."""

    def __init__(self, task: Objective, base: BaseDistributions) -> None:
        self._task, self._base, self._divergence = task, base, Divergence(base)
        self.other_models = task.other_models

    def per_target(self, batch: PackedBatch) -> dict[str, Tensor]:
        rows, extras, device = self._base.rows(batch.host), self._task.per_target(batch), batch.target_ids.device
        self._is_replayed, self._task_extras = rows >= 0, list(extras)
        if not self._is_replayed.any():
            return extras
        is_replayed = torch.from_numpy(self._is_replayed).to(device, non_blocking=True)
        return extras | self._base.at(rows, device) | {_IS_REPLAYED: is_replayed}

    def losses(self, logits: Tensor, log_probs: Tensor, **per_target: Tensor) -> Tensor:
        return self._task.losses(logits, log_probs, **per_target)

    def from_logits(self, logits: Tensor, targets: Targets, accuracy: bool) -> TokenLosses:
        return self._split(logits, targets, lambda objective, rows, part: objective.from_logits(rows, part, accuracy))

    def from_hidden(self, hidden: Tensor, head: Head, targets: Targets, accuracy: bool) -> TokenLosses:
        return self._split(
            hidden, targets, lambda objective, rows, part: objective.from_hidden(rows, head, part, accuracy)
        )

    def _split(self, rows: Tensor, targets: Targets, run: Part) -> TokenLosses:
        if _IS_REPLAYED not in targets.extras:
            return run(self._task, rows, targets)
        # Under context parallelism, only the device knows which of the targets are this rank's.
        mask = self._is_replayed if len(rows) == len(self._is_replayed) else targets.extras[_IS_REPLAYED].cpu().numpy()
        order = torch.from_numpy(np.argsort(mask, kind="stable")).to(rows.device, non_blocking=True)
        kept, replayed = order.tensor_split([int(np.count_nonzero(~mask))])
        of_task = targets._replace(extras={name: targets.extras[name] for name in self._task_extras})
        first = run(self._task, rows.index_select(0, kept), of_task.rows(lambda values: values[kept]))
        second = run(self._divergence, rows.index_select(0, replayed), targets.rows(lambda values: values[replayed]))
        each = first.each.new_empty(len(order)).index_copy_(0, order, torch.cat([first.each, second.each]))
        correct = None if first.correct is None or second.correct is None else first.correct + second.correct
        return TokenLosses(first.total + second.total, each, correct)
