"""The config reference, from the schema. `python -m tests.config_reference` rewrites its part of docs/config.md."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path

from sft_app.config import Config
from sft_app.config.data import SourceConfig

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
MARK = "<!-- The rest is made from the schema by `python -m tests.config_reference`. -->\n"


def introduction():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0]


def examples():
    return [block.partition("```")[0] for block in introduction().split("```yaml\n")[1:]]


def keys(section, prefix=""):
    """(key, default, metadata) of every setting. A source has `weight`, and the options it shares with `data`."""
    for spec in fields(section):
        value = getattr(section, spec.name)
        if is_dataclass(value):
            yield from keys(value, f"{prefix}{spec.name}.")
        elif spec.name == "sources":
            yield from keys(SourceConfig(), f"{prefix}sources.<name>.")
        elif spec.name == "val_sets":
            about = {"doc": "A further validation set, with a source's keys. Logged as `val/<name>/loss`."}
            yield f"{prefix}val_sets.<name>.path", None, about | {"choices": None}
        else:
            yield prefix + spec.name, value, spec.metadata


def entry(key, default, about):
    shown = "" if default in (None, "", [], {}) else f"={default if isinstance(default, str) else json.dumps(default)}"
    choices = f" One of {', '.join(f'`{choice}`' for choice in about['choices'])}." if about["choices"] else ""
    return f"- `{key}{shown}`: {about['doc']}{choices}\n"


def render():
    settings = list(keys(Config()))
    names = {key for key, _, _ in settings}
    sections = {}
    for key, default, about in settings:
        if not ("<name>" in key and key.replace("sources.<name>.", "") in names):
            sections.setdefault(key.partition(".")[0] if "." in key else "The run", []).append(
                entry(key, default, about)
            )
    per_source = ", ".join(f"`{spec.name}`" for spec in fields(SourceConfig) if spec.name != "weight")
    sections["data"].append(f"\nEach source under `data.sources.<name>` takes these keys of `data`: {per_source}.\n")
    return "\n".join([introduction() + MARK, *(f"### {name}\n\n{''.join(lines)}" for name, lines in sections.items())])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
