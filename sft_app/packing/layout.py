"""The layout: which rank runs which pieces of a step, in which micro-batch. It changes speed, never the result."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sft_app.packing.arrays import FILLER_TOKENS, Ints
from sft_app.packing.balance import Ranks, deal, in_rounds, level_runs, regroup, slots_for, split_to, step_time
from sft_app.packing.bins import group_members, pack_lengths
from sft_app.packing.prefixes import find_prefixes, shared_within
from sft_app.packing.step import MicroBatch, Samples, Step

__all__ = ["LayoutOptions", "MicroBatch", "Samples", "StepLayout", "attention_cost", "lay_out"]

PADDED = ("pad", "bucket")
UNPACKED = (*PADDED, "single")
# What one more round of micro-batches costs beside its tokens, as a share of the micro-batch budget.
_ROUND_COST = 0.02


def attention_cost(hidden_size: int) -> float:
    """The FLOPs of one (query, key) pair over those of one token: 4h against 24h^2 in each layer."""
    return 1 / (6 * hidden_size)


@dataclass(frozen=True)
class LayoutOptions:
    strategy: str  # a packing.strategy, or "single": one sample in each micro-batch
    world_size: int
    tokens_per_micro_batch: int
    max_length: int
    share_prefixes: bool
    attention_cost: float = attention_cost(2048)


@dataclass(frozen=True)
class StepLayout:
    """Each rank's micro-batches, and the step's counts over all ranks."""

    ranks: Ranks
    effective_tokens: int
    supervised_tokens: int
    sample_count: int  # a cut sample counts once for each piece
    padding_tokens: int  # in padded rows and in fillers
    fill_rates: np.ndarray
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
        return [sum(batch.cost for batch in batches) for batches in self.ranks]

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
    pieces = _arrange(step, samples, options)
    if options.strategy == "single" or len(step.samples) == 0:
        ranks = pieces.dealt(list(np.arange(len(step.samples))[:, None]))
    elif options.strategy in PADDED:
        ranks = pieces.dealt(_padded_runs(pieces))
    else:
        round_cost = _ROUND_COST * options.tokens_per_micro_batch
        ranks = min(_packed_layouts(pieces, step), key=lambda ranks: step_time(ranks, round_cost))

    batches = [batch for batches in ranks for batch in batches]
    if options.strategy in UNPACKED:
        rows = [step.lengths[batch.pieces] for batch in batches]
        fill_rates = np.concatenate([lengths / lengths.max(initial=1) for lengths in rows])
    else:
        pack_tokens = np.bincount(step.packs, step.lengths)
        fill_rates = pack_tokens[pack_tokens > 0] / options.max_length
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


@dataclass(frozen=True)
class _Pieces:
    """A step's pieces in the order that suits the strategy. Groups are rising places in that order."""

    order: Ints
    lengths: Ints
    shared: Ints  # with the piece before
    options: LayoutOptions

    def cost(self, lengths: Ints) -> np.ndarray:
        """Of samples of these lengths, each on its own."""
        return np.asarray(lengths + self.options.attention_cost * _pairs(lengths))

    def describe(self, members: Ints) -> MicroBatch:
        lengths, shared = self.lengths[members], shared_within(self.shared, members)
        padded = self.options.strategy in PADDED and len(members) > 0
        if padded:
            lengths = np.concatenate([lengths, lengths.max() - lengths])  # a row's padding is a segment of its own
        elif len(members) == 0:
            lengths = np.array([FILLER_TOKENS])
        tokens, pairs = int(lengths.sum() - shared.sum()), int(_pairs(lengths).sum() - _pairs(shared).sum())
        return MicroBatch(
            self.order[members], shared, padded, tokens, pairs, tokens + self.options.attention_cost * pairs
        )

    def dealt(self, groups: list[Ints]) -> Ranks:
        world_size = self.options.world_size
        batches = split_to(groups, slots_for(len(groups), world_size), self.lengths, self.describe)
        return deal(batches, world_size)


def _pairs(lengths: Ints) -> Ints:
    return lengths * (lengths + 1) // 2


def _arrange(step: Step, samples: Samples, options: LayoutOptions) -> _Pieces:
    order, shared = np.arange(len(step.samples)), np.zeros(len(step.samples), dtype=np.int64)
    if options.strategy == "bucket":
        order = np.argsort(-step.lengths, kind="stable")
    elif options.strategy == "pad":
        # Plain padding batches samples as they come. The plan has them sorted into packs, so a hash undoes that.
        order = np.argsort(step.samples.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15), kind="stable")
    elif options.share_prefixes and options.strategy != "single":
        order, shared = find_prefixes([samples.tokens(sample)[span] for sample, span in step.spans()])
    return _Pieces(order, step.lengths[order].astype(np.int64), shared, options)


def _padded_runs(pieces: _Pieces) -> list[Ints]:
    lengths, options = pieces.lengths.tolist(), pieces.options
    row_costs = pieces.cost(pieces.lengths).tolist()

    def run_end(start: int, limit: float) -> int:
        widest = start
        for end in range(start, len(lengths)):
            widest = end if lengths[end] > lengths[widest] else widest
            rows = end - start + 1
            if rows * lengths[widest] > options.tokens_per_micro_batch or rows * row_costs[widest] > limit:
                return end
        return len(lengths)

    return level_runs(len(lengths), run_end, len(lengths) * max(row_costs), options.world_size)


def _packed_layouts(pieces: _Pieces, step: Step) -> Iterator[Ranks]:
    """Layouts that keep to the budget. Which is fastest depends on the step, so the caller compares them."""
    options = pieces.options
    # A prefix that all pieces share is computed once in every micro-batch, whatever the grouping.
    common = int(pieces.shared[1:].min()) if len(pieces.order) > 1 else 0
    sizes, capacity = np.maximum(pieces.lengths - common, 1), options.tokens_per_micro_batch - common

    groups = _fewest_groups(sizes, step.packs[pieces.order], capacity)
    yield pieces.dealt(groups)
    if options.world_size > 1:
        costs = pieces.cost(pieces.lengths) - pieces.cost(np.array(common))
        rounds = slots_for(len(groups), options.world_size) // options.world_size
        if by_rank := regroup(sizes, costs, capacity, options.world_size, rounds):
            yield in_rounds([[pieces.describe(members) for members in rank] for rank in by_rank])
    if pieces.shared.max() > common:
        yield pieces.dealt(_sharing_runs(pieces))


def _fewest_groups(sizes: Ints, planned_packs: Ints, capacity: int) -> list[Ints]:
    """The planned packs, merged where they fit together, unless packing the pieces afresh takes fewer groups."""
    _, packs = np.unique(planned_packs, return_inverse=True)
    totals = np.bincount(packs, sizes).astype(np.int64)
    if totals.max() > capacity:
        return group_members(pack_lengths(sizes, capacity))
    merged = group_members(pack_lengths(totals, capacity)[packs])
    if (len(merged) - 1) * capacity < totals.sum():
        return merged
    return min(merged, group_members(pack_lengths(sizes, capacity)), key=len)


def _sharing_runs(pieces: _Pieces) -> list[Ints]:
    """Runs of the tree's order keep sharers together. Each run pays again for what its first piece shares."""
    shared, shared_costs = pieces.shared.tolist(), pieces.cost(pieces.shared).tolist()
    tokens = [0, *np.cumsum(pieces.lengths - pieces.shared).tolist()]
    costs = [0.0, *np.cumsum(pieces.cost(pieces.lengths) - shared_costs).tolist()]

    def run_end(start: int, limit: float) -> int:
        by_tokens = bisect_right(tokens, tokens[start] - shared[start] + pieces.options.tokens_per_micro_batch)
        return min(by_tokens, bisect_right(costs, costs[start] - shared_costs[start] + limit)) - 1

    return level_runs(len(shared), run_end, costs[-1], pieces.options.world_size)
