"""Samples longer than `data.max_length`. They are cut or left out of the corpus, never out of the cache."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import DataConfig
from sft_app.data.corpus import Corpus
from sft_app.data.store.format import LOSS, TURN_END
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

_SHOWN = 20


@dataclass(frozen=True)
class DroppedTokens:
    samples: int
    tokens: int  # as rendered, before any is lost
    dropped_samples: int
    dropped_tokens: int
    truncated_samples: int
    truncated_tokens: int


def apply_max_length(rendered: Corpus, max_length: int, overflow: str) -> Corpus:
    """The same samples, none over `max_length`. One that is to be dropped has no supervised token."""
    lengths, supervised = rendered.lengths.copy(), rendered.supervised.copy()
    over = np.flatnonzero(lengths > max_length)
    supervised[over] = 0
    if overflow in ("truncate", "trim_turns"):
        for index in over.tolist():
            flags = rendered.flags(index)[:max_length]
            if overflow == "trim_turns":
                flags = flags[: np.flatnonzero(flags & TURN_END).max(initial=-1) + 1]
            lengths[index], supervised[index] = len(flags), np.count_nonzero(flags & LOSS)
    lengths[supervised == 0] = 0
    return replace(rendered, lengths=lengths, supervised=supervised)


def count_dropped(rendered: Corpus, limited: Corpus) -> dict[str, DroppedTokens]:
    lost = rendered.lengths - limited.lengths
    dropped = limited.lengths == 0
    truncated = (lost > 0) & ~dropped

    def per_domain(values: NDArray[np.generic]) -> list[int]:
        sums = np.bincount(rendered.domain_ids, values.astype(np.float64), len(rendered.domains))
        return [int(total) for total in sums]

    columns = (np.ones_like(lost), rendered.lengths, dropped, lost * dropped, truncated, lost * truncated)
    rows = zip(rendered.domains, *map(per_domain, columns), strict=True)
    return {domain: DroppedTokens(*counts) for domain, *counts in rows}


def overflow_problems(rendered: Corpus, limited: Corpus, options: DataConfig) -> list[str]:
    """Reasons not to train with this `max_length`."""
    over = np.flatnonzero(rendered.lengths > limited.lengths)
    if options.overflow == "error" and len(over):
        origins = [(rendered.origin(index), rendered.lengths[index]) for index in over[:_SHOWN].tolist()]
        return [
            f"{len(over):,} samples are longer than data.max_length={options.max_length}:",
            *(f"  {origin.file}:{origin.line}: {length:,} tokens" for origin, length in origins),
            f"Set data.max_length={rendered.lengths.max()}, or data.overflow=drop, trim_turns or truncate.",
        ]
    problems = []
    for source_id, name in enumerate(rendered.sources):
        own = rendered.source_ids == source_id
        count, dropped = int(own.sum()), int((limited.lengths[own] == 0).sum())
        if dropped == count or dropped > options.max_dropped_fraction * count:
            enough = np.sort(rendered.lengths[own])[math.ceil(0.99 * count) - 1]
            accept = "" if dropped == count else " To train on the rest, set data.max_dropped_fraction=1."
            problems.append(
                f"Source '{name}' would lose {dropped:,} of its {count:,} samples ({dropped / count:.0%}) to "
                f"data.max_length={options.max_length}. data.max_length={enough} keeps 99% of them.{accept}"
                " Samples too long for one card can be split over several, with trainer.context_parallel."
            )
    return problems


def check_overflow(rendered: Corpus, limited: Corpus, options: DataConfig, *, enforce: bool) -> list[Notice]:
    """Raise the problems, or return them as warnings."""
    problems = "\n".join(overflow_problems(rendered, limited, options))
    if problems and enforce:
        raise InputError(problems)
    return [warning("too_many_dropped", problems)] if problems else []
