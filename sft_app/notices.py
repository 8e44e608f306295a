"""What a command has to tell the user, beside its results and its errors."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Notice:
    """Code goes by `kind`, such as "spike" or "dropped_part". `text` is for people, and its wording may change."""

    kind: str
    text: str
    is_warning: bool = False
    example: str = field(default="", compare=False)  # of notices that are counted as one, the first's is shown


def warning(kind: str, text: str, example: str = "") -> Notice:
    return Notice(kind, text, True, example)


def texts(notices: Iterable[Notice], *, warnings: bool) -> list[str]:
    """The text of the warnings, or of the other notices, as pages and JSON files list them."""
    return [notice.text for notice in notices if notice.is_warning == warnings]
