"""What a run minimises. `loss._target_` names a function of the log-probabilities, or a subclass of `Objective`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sft_app.config import slots
from sft_app.model.batch import PackedBatch
from sft_app.model.head import LogitTransform
from sft_app.model.losses.chunking import LinearCrossEntropy, chunk_count
from sft_app.model.losses.per_token import TokenLoss, build_token_loss
from sft_app.model.patches.casts import WeightCasts


class Targets(NamedTuple):
    """Each tensor has one row for each target."""

    ids: Tensor
    weights: Tensor | None
    extras: dict[str, Tensor]  # from `Objective.per_target`

    def rows(self, select: Callable[[Tensor], Tensor]) -> "Targets":
        weights = None if self.weights is None else select(self.weights)
        return Targets(select(self.ids), weights, {name: select(values) for name, values in self.extras.items()})


class TokenLosses(NamedTuple):
    total: Tensor  # (): the sum of what is minimised, and the only one with a gradient
    each: Tensor  # (targets,): cross-entropy, whatever is minimised
    correct: Tensor | None  # (): how many targets are the likeliest token


class Head(NamedTuple):
    """The output layer, and how the current forward path may run it."""

    layer: nn.Module
    transform: LogitTransform
    casts: WeightCasts
    may_fuse: bool
    compiled: bool
    chunk_logits: int | None


class Objective(ABC):
    """A subclass defines `losses`. Chunking, sample weights and the check before step 1 come with this class."""

    is_cross_entropy = False
    other_models: tuple[Any, ...] = ()  # each `PackedLM` that it runs, such as a teacher

    def per_target(self, batch: PackedBatch) -> dict[str, Tensor]:
        """Further arguments of `losses`, with one row for each target, such as a teacher's hidden states."""
        return {}

    @abstractmethod
    def losses(self, logits: Tensor, log_probs: Tensor, **per_target: Tensor) -> Tensor:
        """One loss for each row of a chunk of fp32 logits, from that row alone. `log_probs` has each target's."""

    def from_logits(self, logits: Tensor, targets: Targets, accuracy: bool) -> TokenLosses:
        logits = logits.float()
        each = functional.cross_entropy(logits, targets.ids, reduction="none")
        losses = self.losses(logits, -each, **targets.extras) if len(each) else each
        total = (losses if targets.weights is None else losses * targets.weights).sum()
        return TokenLosses(total, each.detach(), (logits.argmax(-1) == targets.ids).sum() if accuracy else None)

    def from_hidden(self, hidden: Tensor, head: Head, targets: Targets, accuracy: bool) -> TokenLosses:
        """`hidden` has one row for each target. The head runs on a chunk at a time, and again in the backward pass."""
        count = chunk_count(hidden, head.layer)

        def run(rows: Tensor, index: int) -> TokenLosses:
            chunk = targets.rows(lambda values: values.tensor_split(count)[index])
            return self.from_logits(head.transform(head.layer(rows).float()), chunk, accuracy)

        chunks = (checkpoint(run, rows, n, use_reentrant=False) for n, rows in enumerate(hidden.tensor_split(count)))
        totals, each, correct = zip(*chunks, strict=True)
        return TokenLosses(torch.stack(totals).sum(), torch.cat(each), torch.stack(correct).sum() if accuracy else None)


class TokenObjective(Objective):
    """Cross-entropy, or `token_loss` of the target's log-probability. Either can be fused with a plain linear head."""

    def __init__(self, token_loss: TokenLoss | None = None) -> None:
        self.token_loss, self.is_cross_entropy = token_loss, token_loss is None

    def losses(self, logits: Tensor, log_probs: Tensor, **per_target: Tensor) -> Tensor:
        return self.token_loss(log_probs) if self.token_loss else -log_probs

    def from_hidden(self, hidden: Tensor, head: Head, targets: Targets, accuracy: bool) -> TokenLosses:
        """Fuses the head and the loss if it can. With no rows, the head still gets a gradient, of zero."""
        layer = head.layer
        if not (head.may_fuse and type(layer) is nn.Linear):
            return super().from_hidden(hidden, head, targets, accuracy)
        token_loss, chunks = self.token_loss if len(hidden) else None, chunk_count(hidden, layer, head.chunk_logits)
        settings = head.transform, chunks, head.compiled, head.casts, token_loss, accuracy, torch.is_grad_enabled()
        with torch.autocast(hidden.device.type, enabled=False):
            total, each, correct = LinearCrossEntropy.apply(  # type: ignore[no-untyped-call]
                hidden, layer.weight, layer.bias, targets.ids, *settings, targets.weights
            )
        return TokenLosses(total, each, correct if accuracy else None)


def build_objective(slot: Mapping[str, Any]) -> Objective:
    """Builds the objective that the config's `loss` section names."""
    target = slots.find_target("loss", slot.get(slots.TARGET)) if slot else None
    if inspect.isclass(target) and issubclass(target, Objective):
        objective: Objective = slots.build("loss", slot)
        return objective
    return TokenObjective(build_token_loss(slot))
