"""Picks a few of many things, the same ones on every rank and in every run."""

import numpy as np
from numpy.typing import NDArray


def evenly_spaced(count: int, most: int) -> NDArray[np.int64]:
    """Up to `most` rising indices below `count`, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, most).astype(np.int64))
