"""What a command has to tell the user, beside its results and its errors."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """Code goes by `kind`, such as "spike" or "dropped_part". `text` is for people, and its wording may change."""

    kind: str
    text: str
    is_warning: bool = False


def warning(kind: str, text: str) -> Notice:
    return Notice(kind, text, is_warning=True)


def texts(notices: Iterable[Notice], *, warnings: bool) -> list[str]:
    """The text of the warnings, or of the other notices, as pages and JSON files list them."""
    return [notice.text for notice in notices if notice.is_warning == warnings]
