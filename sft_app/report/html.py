"""Pages that open with no network. Every value is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sft_app.console import printable
from sft_app.redaction import masked
from sft_app.storage.ownership import write_owned


def write_page(path: Path, template: str, **values: Any) -> None:
    """Renders `template`, a file of report/templates, into `path`."""
    environment = Environment(
        loader=PackageLoader("sft_app.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    write_owned(path, environment.get_template(template).render(**values))


def _shown(value: Any) -> Any:
    return printable(masked(value)) if isinstance(value, str) and not isinstance(value, Markup) else value
