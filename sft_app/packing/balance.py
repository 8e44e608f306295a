"""Ways to group a step's pieces into micro-batches, and to deal those to ranks so that none waits for another."""

import heapq
import math
from collections.abc import Callable, Sequence

import numpy as np

from sft_app.packing.arrays import Ints
from sft_app.packing.step import MicroBatch

RankBatches = list[list[MicroBatch]]
# Given a first piece and a cost limit, it returns the end of the longest run of pieces that fits one micro-batch.
GroupEnd = Callable[[int, float], int]
_BISECTIONS = 12


def slots_for(count: int, world_size: int) -> int:
    """The fewest micro-batches that are `count` or more, with the same number (at least one) on every rank."""
    return world_size * max(1, -(-count // world_size))


def deal(batches: Sequence[MicroBatch], world_size: int) -> RankBatches:
    """Assigns micro-batches to ranks in rounds of similar cost. A round's costliest goes to the least loaded rank."""
    ordered = sorted(batches, key=lambda batch: -batch.cost)
    rounds = [ordered[start : start + world_size] for start in range(0, len(ordered), world_size)]
    ranks: RankBatches = [[] for _ in range(world_size)]
    loads = [0.0] * world_size
    # The most uneven rounds go first, so that the others can make up for them.
    for members in sorted(rounds, key=lambda members: members[-1].cost - members[0].cost):
        for rank, batch in zip(sorted(range(world_size), key=loads.__getitem__), members, strict=True):
            ranks[rank].append(batch)
            loads[rank] += batch.cost
    return in_rounds(ranks)


def in_rounds(ranks: RankBatches) -> RankBatches:
    """Every rank runs its costliest micro-batch first, which lines the rounds up."""
    return [sorted(batches, key=lambda batch: -batch.cost) for batches in ranks]


def rank_costs(ranks: RankBatches) -> list[float]:
    return [sum(batch.cost for batch in batches) for batches in ranks]


def step_time(ranks: RankBatches, round_cost: float) -> float:
    """The mean of two estimates: DDP ranks wait for each other once a step, and FSDP ranks in every round."""
    costs = np.array([[batch.cost for batch in batches] for batches in ranks])
    return float(costs.sum(axis=1).max() + costs.max(axis=0).sum()) / 2 + round_cost * len(ranks[0])


def split_to(
    groups: Sequence[Ints], slots: int, lengths: Ints, describe: Callable[[Ints], MicroBatch]
) -> list[MicroBatch]:
    """Halve the costliest groups until there are `slots`. Fillers make up the rest when only single pieces are left."""
    heap: list[tuple[bool, float, int, Ints, MicroBatch]] = []

    def push(members: Ints) -> None:
        batch = describe(members)
        heapq.heappush(heap, (len(members) == 1, -batch.cost, int(members[0]), members, batch))

    for members in groups:
        push(members)
    while heap and len(heap) < slots and not heap[0][0]:
        members = heapq.heappop(heap)[3]
        tokens = np.cumsum(lengths[members])
        middle = 1 + int(np.abs(2 * tokens[:-1] - tokens[-1]).argmin())
        push(members[:middle])
        push(members[middle:])
    return [entry[4] for entry in heap] + [describe(np.empty(0, dtype=np.int64))] * (slots - len(heap))


def regroup(sizes: Ints, costs: np.ndarray, capacity: int, world_size: int, rounds: int) -> list[list[Ints]] | None:
    """Longest first, each piece goes to the cheapest rank that has room, into its emptiest micro-batch.

    Returns each rank's groups, or None if a piece found no room.
    """
    groups: list[list[list[int]]] = [[[] for _ in range(rounds)] for _ in range(world_size)]
    used = [[(0, slot) for slot in range(rounds)] for _ in range(world_size)]
    loads = [(0.0, rank) for rank in range(world_size)]
    order = np.argsort(-sizes, kind="stable")
    full: list[tuple[int, float, int]] = []  # ranks skipped until the pieces are short enough for them
    for piece, size, cost in zip(order.tolist(), sizes[order].tolist(), costs[order].tolist(), strict=True):
        while full and full[0][0] + size <= capacity:
            heapq.heappush(loads, heapq.heappop(full)[1:])
        while loads and used[loads[0][1]][0][0] + size > capacity:
            load, rank = heapq.heappop(loads)
            heapq.heappush(full, (used[rank][0][0], load, rank))
        if not loads:
            return None
        load, rank = loads[0]
        tokens, slot = used[rank][0]
        groups[rank][slot].append(piece)
        heapq.heapreplace(used[rank], (tokens + size, slot))
        heapq.heapreplace(loads, (load + cost, rank))
    return [[np.array(sorted(members), dtype=np.int64) for members in rank] for rank in groups]


def level_runs(count: int, run_end: GroupEnd, total_cost: float, world_size: int) -> list[Ints]:
    """Cut `count` pieces into runs, in the fewest rounds, with the costliest run as cheap as those rounds allow."""

    def cut(limit: float, at_most: int) -> list[int]:
        ends = [0]
        while ends[-1] < count and len(ends) <= at_most:
            ends.append(max(run_end(ends[-1], limit), ends[-1] + 1))
        return ends

    best = cut(math.inf, count)
    if world_size > 1:
        slots = slots_for(len(best) - 1, world_size)
        low, high = 1.0, total_cost
        for _ in range(_BISECTIONS):
            limit = math.sqrt(low * high)
            ends = cut(limit, slots)
            if ends[-1] == count:
                best, high = ends, limit
            else:
                low = limit
    return np.split(np.arange(count), best[1:-1])
