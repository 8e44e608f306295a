"""Finds loss spikes, and the samples behind them.

One bad row among a hundred moves a step's loss by less than its noise, so samples are judged one by one as well.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sft_app.checkpoint.state import TrainingState

_SAMPLES_REMEMBERED, _LATEST_SAMPLES, _FEWEST_SAMPLES = 256, 32, 16
_STEPS_REMEMBERED, _LATEST_STEPS, _FEWEST_STEPS = 50, 5, 8
_DEVIATIONS = 4.5
# The spread of single tokens' losses, in nats: the mean of a few tokens is noisy whatever the sample.
_TOKEN_SPREAD = 2.5
# A spike is also this many nats above the usual loss, however steady that is.
_SAMPLE_MARGIN, _STEP_MARGIN = 2.0, 0.5
_MAD_TO_DEVIATION = 1.4826


def find_spike(
    state: TrainingState, losses: NDArray[np.float64], targets: NDArray[np.int64], domains: Sequence[str]
) -> list[int]:
    """Indices of the samples that make this step a spike, worst first; none if it is not one.

    `losses` are sums over each sample's `targets`. The step joins the history that `state` keeps.
    """
    counts, names = np.maximum(targets, 1), np.array(domains)
    means = losses / counts
    history = state.recent_sample_losses
    for domain in dict.fromkeys(domains):
        seen = history.get(domain, []) + means[(names == domain) & (targets > 0)].round(3).tolist()
        history[domain] = seen[-_SAMPLES_REMEMBERED:]

    usual, is_outlier = np.zeros(len(means)), np.zeros(len(means), dtype=bool)
    for domain in dict.fromkeys(domains):
        members, peers = names == domain, history[domain]
        if len(peers) < _FEWEST_SAMPLES:
            peers = [mean for recent in history.values() for mean in recent]
        if len(peers) >= _FEWEST_SAMPLES:
            usual[members] = np.median(peers)
            is_outlier[members] = means[members] > _limit(peers, _LATEST_SAMPLES, counts[members], _SAMPLE_MARGIN)

    steps, step_loss = state.recent_step_losses, float(losses.sum() / targets.sum())
    tokens = targets.sum(keepdims=True)
    step_jumped = len(steps) >= _FEWEST_STEPS and step_loss > _limit(steps, _LATEST_STEPS, tokens, _STEP_MARGIN)[0]
    state.recent_step_losses = [*steps, round(step_loss, 4)][-_STEPS_REMEMBERED:]

    worst_first = np.argsort(usual * targets - losses, kind="stable").tolist()
    outliers = [index for index in worst_first if is_outlier[index]]
    return outliers or (worst_first if step_jumped else [])


def _limit(history: Sequence[float], latest: int, tokens: NDArray[np.int64], margin: float) -> NDArray[np.float64]:
    """While the loss falls, older values would hide a spike. So the level follows the `latest` values down, and the
    spread comes from differences between neighbours, which a trend hardly widens."""
    level = min(np.median(history), np.median(history[-latest:]))
    spread = _MAD_TO_DEVIATION * np.median(np.abs(np.diff(history))) / np.sqrt(2)
    deviation = np.sqrt(spread**2 + _TOKEN_SPREAD**2 / tokens)
    limit: NDArray[np.float64] = level + np.maximum(margin, _DEVIATIONS * deviation)
    return limit
