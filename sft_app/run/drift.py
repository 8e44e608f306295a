"""`val/drift`: how far the model has moved from its base, on general prompts that it is not trained on."""

import numpy as np
from numpy.typing import NDArray

from sft_app.data.general.drift_chats import DriftChat, DriftChats
from sft_app.model.base_distributions import ReportedDivergence
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.layout import LayoutOptions
from sft_app.run.base_reference import BaseReference
from sft_app.run.spec import RunSpec

DRIFT = "val/drift"
# In nats per token. docs/quality.md shows what models above and below this have lost.
HIGH_DRIFT = 0.5


class Drift:
    """`model` has not been trained yet. All ranks have to make the same calls."""

    def __init__(self, spec: RunSpec, model: PackedLM, options: LayoutOptions) -> None:
        samples = DriftChats.of(spec.data.chat, max_length=spec.data.max_length, embeddings=spec.vocabulary.size)
        self._chats, self._by_step = samples.chats, dict[int, NDArray[np.float64]]()
        indices = range(len(self._chats))
        self._reference = BaseReference(spec, model, options, samples, indices) if indices else None

    def measure(self, step: int) -> dict[str, float]:
        """The metric, unless `data.max_length` has no room for any chat."""
        if not self._reference:
            return {}
        (result,) = self._reference.run(ReportedDivergence(self._reference.distributions))
        self._by_step[step] = result.losses / result.targets
        return {DRIFT: max(result.loss, 0.0)}  # rounding may leave it below zero

    def most_changed(self, step: int, count: int) -> list[tuple[DriftChat, float]]:
        """Chats with their drift at `step`, or at the latest step if `step` came before a resume."""
        if not self._by_step:
            return []
        values = self._by_step.get(step, self._by_step[max(self._by_step)])
        return [(self._chats[index], float(values[index])) for index in np.argsort(-values)[:count]]
