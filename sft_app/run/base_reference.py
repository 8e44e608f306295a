"""Runs some samples through the base model before training, and through the tuned one later."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sft_app.console import slow_progress
from sft_app.model.base_distributions import BaseDistributions, Recording
from sft_app.model.losses.objective import Objective
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.layout import LayoutOptions
from sft_app.packing.step import Samples, Step
from sft_app.run.batches import build_batch
from sft_app.run.results import StepResult
from sft_app.run.spec import RunSpec
from sft_app.run.step import evaluate_step

_SAMPLES_AT_ONCE = 128


class BaseReference:
    """`model` has not been trained yet. All ranks have to make the same calls, and they share the work."""

    def __init__(
        self, spec: RunSpec, model: PackedLM, options: LayoutOptions, samples: Samples, indices: Sequence[int]
    ) -> None:
        self._spec, self._model, self._samples = spec, model, samples
        chosen, lengths = np.array(indices), np.array([len(samples.tokens(index)) for index in indices])
        budget = max(options.tokens_per_micro_batch, int(lengths.max()))
        self._options = replace(options, tokens_per_micro_batch=budget)
        parts = np.array_split(np.arange(len(chosen)), -(-len(chosen) // (_SAMPLES_AT_ONCE * options.world_size)))
        self._steps = [Step.of(chosen[part], lengths[part]) for part in parts]
        self.distributions = BaseDistributions(
            {samples.sample_id(index): int(samples.loss_mask(index)[1:].sum()) for index in indices}
        )
        self.run(recording := Recording(self.distributions))
        self.distributions.fill(part for of_rank in spec.ranks.gather(recording.parts) for part in of_rank)

    def run(self, objective: Objective) -> list[StepResult]:
        spec, model, before, results = self._spec, self._model, self._model.objective, []
        progress = slow_progress(spec.ranks.rank == 0)
        model.set_objective(objective)
        try:
            for number, step in enumerate(self._steps):
                progress("Reading the base model's answers", number, len(self._steps))
                batch = build_batch(step, self._samples, self._options, model, spec.ranks)
                results.append(evaluate_step(spec, model, batch.to(spec.ranks.device)))
        finally:
            model.set_objective(before)
        return results
