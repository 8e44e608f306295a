"""The flags and weights with which a row, a message or a part turns its loss off, or scales it."""

import math
from typing import Any

from sft_app.data.conversation import MASK_END, MASK_START, BadRow
from sft_app.data.formats.interface import Fields, Piece
from sft_app.data.values import as_flag

_SWITCHES = ("weight", "loss", "train", "training", "step_loss_mask", "loss_mask")
_SCALES = ("loss_weight", "loss_scale")  # of LLaMA-Factory and ms-swift
_LOSS_KEYS = (*_SWITCHES, *_SCALES, "masked")


def as_weight(value: Any, what: str) -> float:
    try:
        weight = float(value if (flag := as_flag(value)) is None else flag)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < 1e30:
        raise BadRow(f"{what} is {str(value)[:40]}, and a weight has to be a number from 0 up")
    return weight


def loss_weight(entry: Fields) -> float | None:
    """The product of the loss flags and weights of a message or part, or None if it has none."""
    weights = []
    for key in _LOSS_KEYS:
        if (value := entry.take(key) if key in entry else None) is None:
            continue
        if key in _SCALES:
            weights.append(as_weight(value, key))
        elif (flag := as_flag(value)) is None:
            raise BadRow(f"{key} is {str(value)[:40]}, and a turn can only be on (1, true) or off (0, false)")
        else:
            weights.append(float(flag != (key == "masked")))
    return math.prod(weights) if weights else None


def with_marks(pieces: list[Piece]) -> str:
    """Joins the pieces, with marks around the masked ones. Outer white space is left unmarked for templates to trim."""
    text, spans, position = "".join(piece.value for piece in pieces), [], 0
    if MASK_START in text or MASK_END in text:
        raise BadRow("the text has the noncharacter U+FDD1 or U+FDD2")
    first, last = len(text) - len(text.lstrip()), len(text.rstrip())
    for piece in pieces:
        start, position = max(position, first), position + len(piece.value)
        if not piece.weight and start < (end := min(position, last)):
            spans.append((start, end))
    for start, end in reversed(spans):
        text = f"{text[:start]}{MASK_START}{text[start:end]}{MASK_END}{text[end:]}"
    return text
