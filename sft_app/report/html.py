"""Pages that open with no network. Every value is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sft_app.console import printable
from sft_app.redaction import masked
from sft_app.storage.ownership import write_owned


def render_page(template: str, **values: Any) -> str:
    """Render a file of report/templates. It extends base.html, and takes its parts from parts.html."""
    environment = Environment(
        loader=PackageLoader("sft_app.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    return environment.get_template(template).render(**values)


def write_page(path: Path, template: str, **values: Any) -> None:
    write_owned(path, render_page(template, **values))


def _shown(value: Any) -> Any:
    return printable(masked(value)) if isinstance(value, str) and not isinstance(value, Markup) else value
