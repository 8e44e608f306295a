"""Samples longer than `data.max_length`. They are cut or left out of the corpus, never out of the cache."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import DataConfig
from sft_app.data.conversation import LOSS, TURN_END
from sft_app.data.corpus import Corpus
from sft_app.data.images.files import PlacedImage
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

_SHOWN = 20
# `auto` has a minimum, since `max_length` is also the micro-batch size where memory is not measured.
_SHORTEST_AUTO, _AUTO_UNIT = 2048, 256


@dataclass(frozen=True)
class DroppedTokens:
    samples: int
    tokens: int  # as rendered, before any is lost
    dropped_samples: int
    dropped_tokens: int
    truncated_samples: int
    truncated_tokens: int


def choose_max_length(rendered: Corpus, options: DataConfig, context: int | None) -> int:
    """Resolves `data.max_length=auto` to a length that holds the longest sample, up to the model's `context`."""
    if options.max_length != "auto":
        return options.max_length
    wanted = max(_SHORTEST_AUTO, -(-int(rendered.lengths.max()) // _AUTO_UNIT) * _AUTO_UNIT)
    return min(wanted, context or wanted)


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
            if any(image.end > len(flags) for image in rendered.images(index)):
                flags = _before_lost_images(flags, rendered.images(index))
            lengths[index], supervised[index] = len(flags), np.count_nonzero(flags & LOSS)
    lengths[supervised == 0] = 0
    return replace(rendered, lengths=lengths, supervised=supervised)


def _before_lost_images(flags: NDArray[np.uint8], images: list[PlacedImage]) -> NDArray[np.uint8]:
    """Cuts back to the last answer before an image that does not fit whole."""
    first_lost = next(image.start for image in images if image.end > len(flags))
    return flags[: np.flatnonzero(flags[:first_lost] & LOSS).max(initial=-1) + 1]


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


def _problems(rendered: Corpus, limited: Corpus, options: DataConfig, context: int | None) -> list[str]:
    """Reasons not to train with this `max_length`."""
    over, max_length = np.flatnonzero(rendered.lengths > limited.lengths), choose_max_length(rendered, options, context)
    # Only the user can say that rows may be lost.
    is_default = options.max_length == "auto" and options.overflow == "drop"
    if len(over) and (options.overflow == "error" or is_default):
        origins = [(rendered.origin(index), rendered.lengths[index]) for index in over[:_SHOWN].tolist()]
        limit, longest = f"data.max_length={max_length}", int(rendered.lengths.max())
        fix = f"Set data.max_length={longest}, or data.overflow=drop, trim_turns or truncate."
        if context and longest > context:
            limit = f"the model's context of {context:,} tokens" if max_length == context else limit
            fix = (
                f"To train without them, set data.max_length={context}{' data.overflow=drop' * (not is_default)}. "
                "To train on their start, set data.overflow=trim_turns or truncate. Or use a longer-context model."
            )
        places = (f"  {origin.file}:{origin.line}: {length:,} tokens" for origin, length in origins)
        return [f"{len(over):,} samples are longer than {limit}:", *places, fix]
    problems = []
    for source_id, name in enumerate(rendered.sources):
        members = rendered.source_ids == source_id
        count, dropped = int(members.sum()), int((limited.lengths[members] == 0).sum())
        if dropped == count or dropped > options.max_dropped_fraction * count:
            enough = np.sort(rendered.lengths[members])[math.ceil(0.99 * count) - 1]
            advice = (
                f"data.max_length={enough} keeps 99% of them. Samples too long for one card can be split over several, "
                "with trainer.context_parallel."
            )
            if context and enough > context:
                advice = (
                    f"The model's context of {context:,} tokens does not hold them all either: "
                    "set data.overflow=trim_turns or truncate, or use a longer-context model."
                )
            accept = "" if dropped == count else " To train on the rest, set data.max_dropped_fraction=1."
            problems.append(
                f"Source '{name}' would lose {dropped:,} of its {count:,} samples ({dropped / count:.0%}) to "
                f"data.max_length={max_length}. {advice}{accept}"
            )
    return problems


def check_overflow(
    rendered: Corpus, limited: Corpus, options: DataConfig, context: int | None, *, enforce: bool
) -> list[Notice]:
    """Raise the problems, or return them as warnings."""
    problems = "\n".join(_problems(rendered, limited, options, context))
    if problems and enforce:
        raise InputError(problems)
    return [warning("too_many_dropped", problems)] if problems else []
