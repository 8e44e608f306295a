"""The private names of libraries that the package relies on, in one file for each library.

Each file asserts its names, so that another version of the library fails at once, and says so.
"""

from importlib.metadata import version
from operator import attrgetter
from typing import Any

from sft_app.errors import RunError


def private(package: str, owner: object, name: str) -> Any:
    """Returns the attribute `name`, which may be dotted, of a module, class or object of the distribution `package`."""
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        where = getattr(owner, "__name__", type(owner).__name__)
        raise RunError(
            f"{package} {version(package)} has no {where}.{name}, which sft-app relies on. "
            "Install the version that constraints.txt names, or upgrade sft-app."
        ) from None
