"""What a run would compute under one strategy, found by laying its steps out as `train` does."""

from dataclasses import dataclass

import numpy as np

from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData
from sft_app.packing.arrays import Ints
from sft_app.packing.bins import places_within
from sft_app.packing.layout import LayoutOptions, StepLayout, lay_out
from sft_app.packing.plan import Plan, Step

FILL_EDGES = np.linspace(0, 1, 51)
# A run with more samples than this is estimated from evenly spaced steps.
_LAID_OUT_SAMPLES = 100_000
_FEWEST_STEPS = 8


@dataclass(frozen=True)
class Waste:
    """Token counts of the whole run or of one group. Truncated and dropped tokens are counted once, over all data."""

    effective_tokens: int
    computed_tokens: int
    token_utilization: float | None
    fill_rate: float | None
    padded_tokens: int
    truncated_tokens: int
    dropped_tokens: int
    cut_tokens: int  # trained without the start of their sample
    cut_samples: int


@dataclass(frozen=True)
class StrategyProfile(Waste):
    steps: int
    steps_laid_out: int  # if fewer than `steps`, the computed and padded tokens are extrapolated
    fill_rate_min: float
    fill_rate_p10: float
    fill_rate_p50: float
    fill_histogram: list[int]
    micro_batch_fill: float
    filler_share: float
    slowest_rank: float  # its estimated cost, divided by the mean of the ranks


class Simulation:
    """The layouts of a plan's steps, summed over the run and for each sample."""

    def __init__(self, data: PreparedData, plan: Plan, options: LayoutOptions) -> None:
        self._data, self._plan, self._options = data, plan, options
        corpus = data.train
        samples_per_step = max(1.0, plan.total_tokens / plan.total_steps / corpus.lengths.mean())
        steps = plan.spread_steps(max(_FEWEST_STEPS, int(_LAID_OUT_SAMPLES / samples_per_step)))
        self._layouts = [lay_out(step, corpus, options) for step in steps]
        self._scale = plan.total_tokens / (sum(layout.effective_tokens for layout in self._layouts) or 1) or 1
        self.step_metrics = [
            {"step": step.number} | layout.metrics() for step, layout in zip(steps, self._layouts, strict=True)
        ]
        self._pieces = np.concatenate([self._piece_table(*pair) for pair in zip(steps, self._layouts, strict=True)], 1)
        self._pieces = self._pieces[:, np.argsort(self._pieces[0], kind="stable")]
        self._lost = _lost_tokens(data)

    def overall(self) -> StrategyProfile:
        layouts, plan = self._layouts, self._plan
        fill = np.concatenate([layout.fill_rates for layout in layouts])
        lowest, p10, p50 = np.percentile(fill, [0, 10, 50]).tolist() if len(fill) else (0.0, 0.0, 0.0)
        computed = sum(layout.computed_tokens for layout in layouts)
        micro_batches = sum(len(layout.micro_batches) for layout in layouts)
        truncated, dropped = self._lost.sum(axis=1).tolist()
        return StrategyProfile(
            effective_tokens=plan.total_tokens,
            computed_tokens=round(computed * self._scale),
            token_utilization=sum(layout.effective_tokens for layout in layouts) / computed,
            fill_rate=float(fill.mean()) if len(fill) else None,
            padded_tokens=round(sum(layout.padding_tokens for layout in layouts) * self._scale),
            truncated_tokens=truncated,
            dropped_tokens=dropped,
            cut_tokens=plan.cut_tokens,
            cut_samples=plan.cut_samples,
            steps=plan.total_steps,
            steps_laid_out=len(layouts),
            fill_rate_min=lowest,
            fill_rate_p10=p10,
            fill_rate_p50=p50,
            fill_histogram=np.histogram(fill, FILL_EDGES)[0].tolist(),
            micro_batch_fill=computed / (micro_batches * self._options.tokens_per_micro_batch),
            filler_share=sum(layout.fillers for layout in layouts) / micro_batches,
            slowest_rank=float(sum(max(one.costs) for one in layouts) / sum(np.mean(one.costs) for one in layouts)),
        )

    def of_group(self, rendered_members: Ints) -> Waste:
        """The counts for these samples. Their fill rate is that of the packs they are in, and fillers are left out."""
        owners = self._pieces[0]
        first, last = (np.searchsorted(owners, rendered_members, side=side) for side in ("left", "right"))
        pieces = self._pieces[:, np.repeat(first, last - first) + places_within(last - first)]
        owners, effective, computed, padded, fill, cut = pieces
        truncated, dropped = self._lost[:, rendered_members].sum(axis=1).tolist()
        return Waste(
            effective_tokens=round(effective.sum() * self._scale),
            computed_tokens=round(computed.sum() * self._scale),
            token_utilization=float(effective.sum() / computed.sum()) if computed.any() else None,
            fill_rate=float(fill.mean()) if len(fill) else None,
            padded_tokens=round(padded.sum() * self._scale),
            truncated_tokens=truncated,
            dropped_tokens=dropped,
            cut_tokens=round(cut.sum() * self._scale),
            cut_samples=round(len(np.unique(owners[cut > 0])) * self._scale),
        )

    def _piece_table(self, step: Step, layout: StepLayout) -> np.ndarray:
        """A column per piece: its rendered sample; effective, computed and padded tokens; fill; cut tokens."""
        lengths = step.lengths
        padding, shared = np.zeros_like(lengths), np.zeros_like(lengths)
        for batch in layout.micro_batches:
            shared[batch.pieces] = batch.shared
            if batch.padded:
                padding[batch.pieces] = lengths[batch.pieces].max() - lengths[batch.pieces]
        for prefix in (batch for batch in layout.micro_batches if batch.is_prefix and not batch.is_filler):
            shared[prefix.prefix_piece] -= prefix.computed_tokens
        fill = lengths / (lengths + padding)
        if self._options.packs:
            fill = np.minimum(np.bincount(step.packs, lengths)[step.packs] / self._options.pack_length, 1)
        owners = _rendered_indices(self._data, self._data.train, step.samples)
        return np.stack([owners, lengths, lengths + padding - shared, padding, fill, lengths * (step.starts > 0)])


def _rendered_indices(data: PreparedData, corpus: Corpus, samples: Ints) -> Ints:
    """The indices of these samples in the rendered corpus, which holds every row of every source, in order."""
    first_rows = np.searchsorted(data.rendered.source_ids, np.arange(len(corpus.sources), dtype=np.int32))
    return np.asarray(first_rows[corpus.source_ids[samples]] + corpus.rows[samples])


def _lost_tokens(data: PreparedData) -> Ints:
    """For each rendered sample, the tokens truncated from it, and those dropped with it."""
    kept = np.zeros_like(data.rendered.lengths)
    kept[_rendered_indices(data, data.kept, np.arange(len(data.kept)))] = data.kept.lengths
    lost = data.rendered.lengths - kept
    return np.stack([lost * (kept > 0), lost * (kept == 0)])
