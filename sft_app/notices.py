"""What a command has to tell the user, beside its results and its errors."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Notice:
    """A message for the user. Code tests its `kind`, such as "spike", since the wording of `text` may change."""

    kind: str
    text: str
    is_warning: bool = False
    example: str = field(default="", compare=False)  # when equal notices are counted, the first example is shown


def warning(kind: str, text: str, example: str = "") -> Notice:
    return Notice(kind, text, True, example)


def texts(notices: Iterable[Notice], *, warnings: bool) -> list[str]:
    """The text of the warnings, or of the other notices, as pages and JSON files list them."""
    return [notice.text for notice in notices if notice.is_warning == warnings]
