"""Cross-entropy mixed with the KL divergence from a teacher. Both models' logits are made a chunk at a time."""

import torch
from torch import Tensor

from sft_app.config.training import DistillConfig
from sft_app.model.batch import PackedBatch
from sft_app.model.held import HeldPrefixes
from sft_app.model.losses.objective import Head, Objective, Targets, TokenLosses, TokenObjective
from sft_app.model.packed_lm import PackedLM


class HiddenStates(TokenObjective):
    """The teacher's objective. While `is_recording`, it keeps the head's input at the targets, and makes no logits."""

    hidden: Tensor
    head: Head
    is_recording = False

    def from_hidden(self, hidden: Tensor, head: Head, targets: Targets, accuracy: bool) -> TokenLosses:
        if not self.is_recording:
            return super().from_hidden(hidden, head, targets, accuracy)
        self.hidden, self.head = hidden, head
        return TokenLosses(hidden.new_zeros(()).float(), hidden.new_zeros(len(hidden)).float(), None)


class Distillation(Objective):
    """`(1 - weight) * cross-entropy + weight * temperature² * KL(teacher || student)`, for each target.

    Without gradients it is plain cross-entropy, so that validation does not run the teacher.
    """

    def __init__(self, teacher: PackedLM, options: DistillConfig) -> None:
        assert isinstance(teacher.objective, HiddenStates)
        self.teacher, self._states, self._options = teacher, teacher.objective, options
        self.other_models = (teacher,)
        self._held = HeldPrefixes()

    def per_target(self, batch: PackedBatch) -> dict[str, Tensor]:
        if not torch.is_grad_enabled():
            return {}
        self._held.release(keep=batch.host.depth)
        self._states.is_recording = True
        try:
            with torch.no_grad():
                self.teacher(batch, link=self._held.link(batch.host))
        finally:
            self._states.is_recording = False
        return {} if batch.host.is_prefix else {"teacher_hidden": vars(self._states).pop("hidden")}

    def from_hidden(self, hidden: Tensor, head: Head, targets: Targets, accuracy: bool) -> TokenLosses:
        if not targets.extras:
            return TokenObjective().from_hidden(hidden, head, targets, accuracy)
        return super().from_hidden(hidden, head, targets, accuracy)

    def losses(self, logits: Tensor, log_probs: Tensor, **per_target: Tensor) -> Tensor:
        if not per_target:
            return -log_probs
        head, weight, temperature = self._states.head, self._options.weight, self._options.temperature
        # Models of one family pad their vocabularies to different sizes.
        with torch.no_grad():
            theirs = head.transform(head.layer(per_target["teacher_hidden"]).float())[:, : logits.shape[1]]
            theirs = (theirs / temperature).log_softmax(-1)
        ours = (logits / temperature).log_softmax(-1)[:, : theirs.shape[1]]
        divergence = (theirs.exp() * (theirs - ours)).sum(-1)
        return weight * temperature**2 * divergence - (1 - weight) * log_probs
