"""Means with their 95% intervals, and whether two models differ on the same rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sft_app.config.reporting import METRICS

_Z = 1.959964
_FLIPS = 10_000


@dataclass(frozen=True)
class Estimate:
    """A mean over `count` rows, with its 95% confidence interval."""

    value: float
    low: float | None  # None for too few rows
    high: float | None
    count: int

    def text(self, *, percent: bool) -> str:
        value, low, high = (format(x or 0, ".1%" if percent else ".4f") for x in (self.value, self.low, self.high))
        return value if self.low is None else f"{value} ({low} to {high})"


def is_percentage(metric: str) -> bool:
    return metric in (*METRICS, "stop_rate") or metric.startswith("pass@")


def mean_of(values: Sequence[float]) -> Estimate:
    """The mean, with Wilson's interval if all values lie in [0, 1]. For fractional values that is conservative."""
    count, mean = len(values), float(np.mean(values))
    if min(values) < 0 or max(values) > 1:
        return ratio_of(values, [1] * count)
    centre, half = mean + _Z**2 / (2 * count), _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2))
    low, high = ((centre + sign * half) / (1 + _Z**2 / count) for sign in (-1, 1))
    return Estimate(mean, max(0.0, low), min(1.0, high), count)


def ratio_of(sums: Sequence[float], sizes: Sequence[float]) -> Estimate:
    """A mean over tokens, from each row's sum and size. The interval treats rows, not tokens, as the random sample."""
    count, value = len(sums), sum(sums) / sum(sizes)
    if count < 2:
        return Estimate(value, None, None, count)
    residuals = np.array(sums) - value * np.array(sizes)
    student = _Z + (_Z**3 + _Z) / (4 * (count - 1)) + 3 / (count - 1) ** 2
    half = student * float(residuals.std(ddof=1)) * math.sqrt(count) / sum(sizes)
    low = max(0.0, value - half) if min(sums) >= 0 else value - half  # a loss has no negative mean
    return Estimate(value, low, value + half, count)


def pass_at_k(answers: int, passed: int, k: int) -> float:
    """The unbiased estimator of Chen et al. (2021): the chance that k of the answers hold one that passes."""
    return 1 - math.comb(answers - passed, k) / math.comb(answers, k)


def paired_p_value(differences: Sequence[float]) -> float:
    """The p-value of a two-sided sign-flip test on the rows' differences. For 0/1 scores it is McNemar's exact test."""
    changed = np.array([difference for difference in differences if difference])
    if len(set(np.abs(changed))) <= 1:
        fewer = min(int((changed > 0).sum()), int((changed < 0).sum()))
        return min(1.0, 2 * sum(math.comb(len(changed), k) for k in range(fewer + 1)) / (1 << len(changed)))
    rng, observed = np.random.default_rng(0), abs(changed.sum()) * (1 - 1e-9)
    sums = (rng.choice([-1.0, 1.0], (100, len(changed))) @ changed for _ in range(_FLIPS // 100))
    return (1 + sum(int((np.abs(batch) >= observed).sum()) for batch in sums)) / (1 + _FLIPS)
