"""Which rates are tried, and for how long. It follows from the losses alone, so a stopped search finds its place."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_FACTOR, _FARTHEST = 2, 3
# The rounds end at these shares of the run. All rates take part in the first, and so many in the later ones.
_SHARES, _SURVIVORS = (0.25, 0.5, 1.0), (3, 2)
# The first round starts with three rates, and goes outward on one side.
_MOST_RATES = 2 + _FARTHEST
FEWEST_STEPS = 4

Losses = dict[float, float]  # by rate. A trial that diverged has infinity


@dataclass(frozen=True)
class Round:
    step: int
    losses: Losses

    @property
    def ranked(self) -> list[float]:
        """The rates, best first. Of equal ones the lower wins, so a search in which all diverge goes downward."""
        return sorted(self.losses, key=lambda rate: (self.losses[rate], rate))


def candidate_rates(middle: float) -> list[float]:
    return [float(f"{middle * _FACTOR**power:.3g}") for power in range(-_FARTHEST, _FARTHEST + 1)]


def round_steps(total_steps: int) -> list[int]:
    """Rounded down, so that no search costs more than three runs."""
    return [math.floor(share * total_steps) for share in _SHARES]


def steps_needed(total_steps: int) -> tuple[int, int]:
    """The fewest and the most steps of a search, over all its trials."""
    first, second, last = round_steps(total_steps)
    later = _SURVIVORS[0] * (second - first) + _SURVIVORS[1] * (last - second)
    return 3 * first + later, _MOST_RATES * first + later


def search(
    middle: float,
    total_steps: int,
    train: Callable[[Sequence[float], int], Losses],
    drop: Callable[[float, int], None],
) -> list[Round]:
    """`train(rates, step)` takes those trials to that step. `drop(rate, step)` is called for one that ends there."""
    rates, (first, *later) = candidate_rates(middle), round_steps(total_steps)
    rounds = [Round(first, train([rates[_FARTHEST + offset] for offset in (0, -1, 1)], first))]
    while True:
        best = rates.index(rounds[0].ranked[0])
        untried = [rate for rate in rates[max(best - 1, 0) : best + 2] if rate not in rounds[0].losses]
        if not untried:
            break
        rounds[0].losses.update(train(untried, first))
    for step, count in zip(later, _SURVIVORS, strict=True):
        before = rounds[-1]
        going_on = [rate for rate in before.ranked[:count] if math.isfinite(before.losses[rate])]
        for rate in before.losses.keys() - going_on:
            drop(rate, before.step)
        if not going_on:
            break
        rounds.append(Round(step, train(going_on, step)))
    return rounds
