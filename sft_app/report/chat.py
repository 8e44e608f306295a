"""Answers in the terminal, as they are written."""

from collections.abc import Callable, Sequence
from functools import partial

from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text

from sft_app.console import console, printable, say

# Takes a model's label and a function that shows its text. Returns whether the answer ended with a stop token.
Answer = Callable[[str, Callable[[str], None]], bool]
_CUT = " … (cut off)"


def show_answers(labels: Sequence[str], answer: Answer) -> None:
    """Streams each model's answer. Two answers appear side by side on a terminal, and in turn in a pipe."""
    out = console()
    if len(labels) > 1 and out.is_terminal:
        _side_by_side(labels, answer)
        return
    for label in labels:
        if len(labels) > 1:
            say(f"{label}:", style="bold")
        has_ended = answer(label, lambda piece: out.print(Text(printable(piece)), end="", soft_wrap=True))
        say("" if has_ended else _CUT)


def _side_by_side(labels: Sequence[str], answer: Answer) -> None:
    texts = [Text() for _ in labels]
    table = Table(box=box.SIMPLE_HEAD, expand=True)
    for label in labels:
        table.add_column(label, ratio=1, overflow="fold")
    table.add_row(*texts)

    def append(text: Text, piece: str) -> None:
        text.append(printable(piece))
        live.refresh()

    with Live(table, console=console(), auto_refresh=False) as live:
        for label, text in zip(labels, texts, strict=True):
            append(text, "" if answer(label, partial(append, text)) else _CUT)
