"""`compare`: runs side by side."""

from collections.abc import Sequence
from pathlib import Path

from sft_app.console import say
from sft_app.errors import InputError, RunError
from sft_app.evaluation.compare import compare
from sft_app.report.comparison import show_comparison, write_comparison
from sft_app.storage.mirror import mirrored
from sft_app.storage.ownership import require_replaceable

_PAGE = "compare.html"


def run(places: Sequence[str], output: str | None) -> None:
    with mirrored("", fetch=False):
        comparison = compare(places)
    show_comparison(comparison)
    in_sweep = len(places) == 1 and (sweep := Path(places[0]).expanduser()).is_dir()
    path = Path(output).expanduser() if output else sweep / _PAGE if in_sweep else Path(_PAGE)
    try:
        require_replaceable(path.parent, [path.name], "Name another file with --output.")
        write_comparison(path, comparison)
    except (OSError, RunError) as error:
        raise InputError(
            f"{path} cannot be written ({error.__cause__ or error}). Name another with --output."
        ) from error
    say(f"Wrote {path}")
