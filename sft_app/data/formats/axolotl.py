"""Axolotl's flags on spans of a message. The flags that trainers have in common are in records/loss_flags.py."""

from itertools import groupby
from typing import Any

from sft_app.data.conversation import BadRow
from sft_app.data.formats.interface import Fields, Format, Piece, Turn, as_list
from sft_app.data.values import as_flag


def _message(entry: Fields, turn: Turn) -> None:
    if turn.role != "assistant":
        return
    if details := entry.take("train_detail", "train_details", "training_detail", "training_details"):
        turn.texts = _by_offsets(turn.texts, details, entry)
    if details := entry.take("reasoning_train_detail", "reasoning_training_detail", "reasoning_training_details"):
        turn.thoughts = _by_offsets(turn.thoughts, details, entry)


def _by_offsets(pieces: list[Piece], details: Any, entry: Fields) -> list[Piece]:
    """Splits the text into trained and masked pieces. Offsets are inclusive, and text outside all spans is masked."""
    text = "".join(piece.value for piece in pieces)
    is_trained = [False] * len(text)
    for value in as_list(details, "train_detail"):
        span = entry.inner(value, "a span of train_detail")
        begin, end, flag = span.take("begin_offset"), span.take("end_offset"), as_flag(span.take("train"))
        if not (isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= end and begin < len(text)):
            raise BadRow(f"train_detail has the offsets {begin} to {end}, in a text of {len(text)} characters")
        if flag is None:
            raise BadRow("a span of train_detail needs train: true or false")
        is_trained[begin : end + 1] = [flag] * len(is_trained[begin : end + 1])
    runs = groupby(zip(is_trained, text, strict=True), key=lambda pair: pair[0])
    return [Piece("".join(character for _, character in run), float(flag)) for flag, run in runs]


FORMAT = Format(message=_message)
