"""Pages that open with no network. Every value is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sft_app.console import printable


def render_page(template: str, **values: Any) -> str:
    """Render a file of report/templates. It extends base.html, and takes its parts from parts.html."""
    environment = Environment(
        loader=PackageLoader("sft_app.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
    )
    return environment.get_template(template).render(**values)


def write_page(path: Path, template: str, **values: Any) -> None:
    path.write_text(render_page(template, **values), encoding="utf-8")
