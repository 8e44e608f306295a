"""The layout: which rank runs which pieces of a step, in which micro-batch. It changes speed, never the result."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sft_app.packing.arrays import FILLER_TOKENS, Ints
from sft_app.packing.balance import (
    RankBatches,
    deal,
    in_rounds,
    level_runs,
    rank_costs,
    regroup,
    slots_for,
    split_to,
    step_time,
)
from sft_app.packing.bins import group_members, pack_lengths
from sft_app.packing.holding import RankPieces, with_held_prefixes
from sft_app.packing.prefixes import find_prefixes, shared_within, with_image_numbers
from sft_app.packing.step import MicroBatch, Samples, Step, causal_pairs, images_of

PADDED = ("pad", "bucket")
# The fixed overhead of one more round (a micro-batch on every rank), as a share of the micro-batch budget.
_ROUND_COST = 0.02
# Limits on the slowest rank's cost over the mean. Below the first, balancing stops. Above the second, a step of many
# rounds tries one more round.
_LEVEL, _UNEVEN = 1.005, 1.028
_MANY_ROUNDS = 4
# Holding prefixes takes more passes, so it has to save this much of the step's estimated time.
_HOLDING_SAVES = 0.02


def attention_cost(hidden_size: int) -> float:
    """The FLOPs of one (query, key) pair over those of one token: 4h against 24h^2 in each layer."""
    return 1 / (6 * hidden_size)


@dataclass(frozen=True)
class LayoutOptions:
    strategy: str  # a packing.strategy, or "single": one sample in each micro-batch
    world_size: int  # the ranks that share a micro-batch count as one
    tokens_per_micro_batch: int
    pack_length: int
    share_prefixes: bool
    attention_cost: float = attention_cost(2048)
    hold_prefixes: bool = False  # a shared prefix may serve several of a rank's micro-batches

    @property
    def packs(self) -> bool:
        """Whether samples are joined in one row. Only then can they share prefixes."""
        return self.strategy not in (*PADDED, "single")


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
        return sum(batch.is_filler for batch in self.micro_batches)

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
    """Lays out a step. It is deterministic, so ranks agree without communicating. Only packing shares prefixes."""
    if (longest := step.lengths.max(initial=0)) > options.tokens_per_micro_batch:
        raise ValueError(f"A sample of {longest} tokens does not fit {options.tokens_per_micro_batch} tokens.")
    ranks = _group_step(step, samples, options)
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
            batch.computed_tokens - int(step.lengths[batch.pieces].sum() - batch.shared.sum())
            for batch in batches
            if batch.is_filler or not batch.is_prefix
        ),
        fill_rates=fill_rates,
        tokens_per_micro_batch=options.tokens_per_micro_batch,
    )


@dataclass(frozen=True)
class _Pieces:
    """A step's pieces in the order that suits the strategy. A group is an ascending array of indices into it."""

    order: Ints  # [pieces]
    lengths: Ints  # [pieces]
    shared: Ints  # [pieces] tokens shared with the piece before
    options: LayoutOptions

    def cost(self, lengths: Ints) -> np.ndarray:
        """The estimated FLOPs of samples of these lengths, with no prefix shared."""
        return np.asarray(lengths + self.options.attention_cost * causal_pairs(lengths))

    @cached_property
    def common(self) -> int:
        """The prefix that all pieces share. Every micro-batch computes it once, whatever the grouping."""
        return int(self.shared[1:].min()) if len(self.order) > 1 else 0

    @property
    def sizes(self) -> Ints:
        """The most room that each piece can take of `capacity`."""
        return np.maximum(self.lengths - self.common, 1)

    @property
    def capacity(self) -> int:
        return self.options.tokens_per_micro_batch - self.common

    def describe(self, members: Ints) -> MicroBatch:
        lengths, shared = self.lengths[members], shared_within(self.shared, members)
        padded = self.options.strategy in PADDED and len(members) > 0
        if padded:
            lengths = np.concatenate([lengths, lengths.max() - lengths])  # a row's padding is a separate segment
        elif len(members) == 0:
            lengths = np.array([FILLER_TOKENS])
        tokens, pairs = int(lengths.sum() - shared.sum()), int(causal_pairs(lengths).sum() - causal_pairs(shared).sum())
        return MicroBatch(
            self.order[members], shared, padded, tokens, pairs, tokens + self.options.attention_cost * pairs
        )

    def dealt(self, groups: list[Ints]) -> RankBatches:
        world_size = self.options.world_size
        batches = split_to(groups, slots_for(len(groups), world_size), self.lengths, self.describe)
        return deal(batches, world_size)

    def regrouped(self, rounds: int) -> RankBatches | None:
        costs = self.cost(self.lengths) - self.cost(np.array(self.common))
        by_rank = regroup(self.sizes, costs, self.capacity, self.options.world_size, rounds)
        return in_rounds([[self.describe(members) for members in rank] for rank in by_rank]) if by_rank else None


def _group_step(step: Step, samples: Samples, options: LayoutOptions) -> RankBatches:
    pieces = _arrange(step, samples, options)
    if options.strategy == "single" or len(step.samples) == 0:
        return pieces.dealt(list(np.arange(len(step.samples))[:, None]))
    if options.strategy in PADDED:
        return pieces.dealt(_padded_runs(pieces))
    round_cost = _ROUND_COST * options.tokens_per_micro_batch
    ranks = _rebalance(min(_packed_layouts(pieces, step), key=lambda ranks: step_time(ranks, round_cost)), pieces)
    if len(ranks[0]) >= _MANY_ROUNDS and max(rank_costs(ranks)) > _UNEVEN * np.mean(rank_costs(ranks)):
        # Full micro-batches leave no room to relieve the rank that holds a rare long sample.
        roomier = pieces.regrouped(len(ranks[0]) + 1)
        if roomier and max(rank_costs(roomier)) + round_cost < max(rank_costs(ranks)):
            ranks = roomier
    may_hold = options.hold_prefixes and not getattr(samples, "has_images", False)
    if may_hold and len(ranks[0]) > 1 and pieces.shared.any() and (held := _held_layout(pieces)):
        return held if step_time(held, round_cost) < (1 - _HOLDING_SAVES) * step_time(ranks, round_cost) else ranks
    return ranks


def _held_layout(pieces: _Pieces) -> RankBatches | None:
    """Each rank gets one run of the prefix tree, of any size."""
    options, places = pieces.options, np.argsort(pieces.order)
    runs = split_to(_sharing_runs(pieces, math.inf), options.world_size, pieces.lengths, pieces.describe)
    limits = options.tokens_per_micro_batch, options.attention_cost
    return with_held_prefixes(
        [RankPieces(run.pieces, pieces.lengths[places[run.pieces]], run.shared, *limits) for run in runs]
    )


def _arrange(step: Step, samples: Samples, options: LayoutOptions) -> _Pieces:
    order, shared = np.arange(len(step.samples)), np.zeros(len(step.samples), dtype=np.int64)
    if options.strategy == "bucket":
        order = np.argsort(-step.lengths, kind="stable")
    elif options.strategy == "pad":
        # Plain padding batches samples as they come. The plan has them sorted into packs, so a hash undoes that.
        order = np.argsort(step.samples.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15), kind="stable")
    elif options.share_prefixes and options.packs:
        rows = [samples.tokens(sample)[span] for sample, span in step.spans()]
        order, shared = find_prefixes(with_image_numbers(rows, [images_of(samples, n) for n in step.samples.tolist()]))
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


def _packed_layouts(pieces: _Pieces, step: Step) -> Iterator[RankBatches]:
    """Layouts that keep to the budget. Which is fastest depends on the step, so the caller compares them."""
    whole = pieces.dealt(_fewest_groups(pieces.sizes, step.packs[pieces.order], pieces.capacity))
    yield whole
    if pieces.options.world_size > 1 and (regrouped := pieces.regrouped(len(whole[0]))):
        yield regrouped
    if pieces.shared.max() > pieces.common:
        yield pieces.dealt(_sharing_runs(pieces, pieces.options.tokens_per_micro_batch))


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


def _sharing_runs(pieces: _Pieces, budget: float) -> list[Ints]:
    """Cuts the prefix tree's order into runs, which keeps prefixes together. Each run recomputes its first prefix."""
    shared, shared_costs = pieces.shared.tolist(), pieces.cost(pieces.shared).tolist()
    tokens = [0, *np.cumsum(pieces.lengths - pieces.shared).tolist()]
    costs = [0.0, *np.cumsum(pieces.cost(pieces.lengths) - shared_costs).tolist()]

    def run_end(start: int, limit: float) -> int:
        by_tokens = bisect_right(tokens, tokens[start] - shared[start] + budget)
        return min(by_tokens, bisect_right(costs, costs[start] - shared_costs[start] + limit)) - 1

    return level_runs(len(shared), run_end, costs[-1], pieces.options.world_size)


def _rebalance(ranks: RankBatches, pieces: _Pieces) -> RankBatches:
    """While it shortens the step, the costliest rank hands one piece to the cheapest."""
    loads, places = np.array(rank_costs(ranks)), np.argsort(pieces.order)
    for _ in range(4 * len(ranks)):
        heavy, light = int(loads.argmax()), int(loads.argmin())
        givers = [slot for slot, batch in enumerate(ranks[heavy]) if len(batch.pieces) > 1]
        if loads[heavy] <= _LEVEL * loads.mean() or not givers:
            break
        giver = max(givers, key=lambda slot: ranks[heavy][slot].cost)
        taker = min(range(len(ranks[light])), key=lambda slot: ranks[light][slot].cost)
        source, target = ranks[heavy][giver], ranks[light][taker]
        members, joined = places[source.pieces], places[target.pieces]
        lengths = pieces.lengths[members]
        saved = pieces.cost(lengths) - pieces.cost(np.maximum(source.shared, np.append(source.shared[1:], 0)))
        # The target may hold more of the piece than the common prefix, so these are upper bounds.
        held = np.array(pieces.common if len(joined) else 0)
        slowest = np.maximum(loads[heavy] - saved, loads[light] + pieces.cost(lengths) - pieces.cost(held))
        slowest[target.computed_tokens + lengths - held > pieces.options.tokens_per_micro_batch] = np.inf
        best = int(slowest.argmin())
        if slowest[best] >= loads[heavy]:
            break
        ranks[heavy][giver] = pieces.describe(np.delete(members, best))
        ranks[light][taker] = pieces.describe(np.sort(np.append(joined, members[best])))
        loads[[heavy, light]] = rank_costs([ranks[heavy], ranks[light]])
    return in_rounds(ranks)
