"""The layout: which rank runs which pieces of a step, in which micro-batch. It changes speed, never the result."""

from dataclasses import dataclass

import numpy as np

from sft_app.packing.balance import RankBatches, rank_costs
from sft_app.packing.grouping import PADDED, LayoutOptions, attention_cost, group_step
from sft_app.packing.step import MicroBatch, Samples, Step

__all__ = ["PADDED", "LayoutOptions", "MicroBatch", "Samples", "StepLayout", "attention_cost", "lay_out"]


@dataclass(frozen=True)
class StepLayout:
    """Each rank's micro-batches, and the step's counts over all ranks."""

    ranks: RankBatches
    effective_tokens: int
    supervised_tokens: int
    sample_count: int  # a cut sample counts once for each piece
    padding_tokens: int  # in padded rows and in fillers
    fill_rates: np.ndarray  # [packs], or [rows] in a padded layout
    tokens_per_micro_batch: int

    @property
    def micro_batches(self) -> list[MicroBatch]:
        return [batch for batches in self.ranks for batch in batches]

    @property
    def computed_tokens(self) -> int:
        return sum(batch.computed_tokens for batch in self.micro_batches)

    @property
    def attention_pairs(self) -> int:
        return sum(batch.attention_pairs for batch in self.micro_batches)

    @property
    def fillers(self) -> int:
        return sum(len(batch.pieces) == 0 for batch in self.micro_batches)

    @property
    def costs(self) -> list[float]:
        """Each rank's estimated FLOPs."""
        return rank_costs(self.ranks)

    def metrics(self) -> dict[str, float]:
        computed, filled = self.computed_tokens, len(self.fill_rates) > 0
        return {
            "tokens/per_step": self.effective_tokens,
            "tokens/supervised_per_step": self.supervised_tokens,
            "tokens/computed_per_step": computed,
            "packing/fill_rate": float(self.fill_rates.mean()) if filled else 0.0,
            "packing/fill_rate_min": float(self.fill_rates.min()) if filled else 0.0,
            "packing/micro_batch_fill": computed / (len(self.micro_batches) * self.tokens_per_micro_batch),
            "packing/padding_ratio": self.padding_tokens / computed,
            "packing/token_utilization": self.effective_tokens / computed,
        }


def lay_out(step: Step, samples: Samples, options: LayoutOptions) -> StepLayout:
    """Deterministic, so each rank works out the whole layout alone. Prefixes are shared only in packed layouts."""
    if (longest := step.lengths.max(initial=0)) > options.tokens_per_micro_batch:
        raise ValueError(f"A sample of {longest} tokens does not fit {options.tokens_per_micro_batch} tokens.")
    ranks = group_step(step, samples, options)
    batches = [batch for batches in ranks for batch in batches]
    if not options.packs:
        rows = [step.lengths[batch.pieces] for batch in batches]
        fill_rates = np.concatenate([lengths / lengths.max(initial=1) for lengths in rows])
    else:
        pack_tokens = np.bincount(step.packs, step.lengths)
        fill_rates = np.minimum(pack_tokens[pack_tokens > 0] / options.pack_length, 1)
    return StepLayout(
        ranks=ranks,
        effective_tokens=int(step.lengths.sum()),
        supervised_tokens=sum(int(np.count_nonzero(samples.loss_mask(i)[span][1:])) for i, span in step.spans()),
        sample_count=len(step.samples),
        padding_tokens=sum(
            batch.computed_tokens - int(step.lengths[batch.pieces].sum() - batch.shared.sum()) for batch in batches
        ),
        fill_rates=fill_rates,
        tokens_per_micro_batch=options.tokens_per_micro_batch,
    )
