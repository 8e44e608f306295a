"""The config reference, from the schema. `python -m tests.config_reference` rewrites docs/config.md."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path

from sft_app.config import Config
from sft_app.config.data import SourceConfig

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
INTRODUCTION = """\
# Config reference

Any key can be set on the command line, as in `sft-app train optimizer.lr=1e-5`, with no `+`. A misspelt key is an
error. `--show-config` prints every key with the value that the rest of the command gives it. Values follow
[Hydra's grammar](https://hydra.cc/docs/advanced/override_grammar/basic/); Hydra's multirun sweeps are not supported.

The groups `packing=`, `trainer=`, `scheduler=`, `logger=` and `lora=` each choose a variant. `+experiment=NAME` loads a
recipe from `conf/experiment/`, or from your own folder. With this in `recipes/experiment/mine.yaml`:

```yaml
# @package _global_
defaults:
  - override /lora: default
data:
  path: my.jsonl
optimizer:
  lr: 2.0e-4
```

```bash
sft-app train --config-dir recipes +experiment=mine
```
"""


def keys(section, prefix=""):
    """(key, default, metadata) of every setting. A source has `weight`, and the options it shares with `data`."""
    for spec in fields(section):
        value = getattr(section, spec.name)
        if is_dataclass(value):
            yield from keys(value, f"{prefix}{spec.name}.")
        elif spec.name == "sources":
            yield from keys(SourceConfig(), f"{prefix}sources.<name>.")
        else:
            yield prefix + spec.name, value, spec.metadata


def render():
    settings = list(keys(Config()))
    names = {key for key, _, _ in settings}
    sections = {}
    for key, default, about in settings:
        if "<name>" in key and key.replace("sources.<name>.", "") in names:
            continue
        choices = f" One of {', '.join(f'`{choice}`' for choice in about['choices'])}." if about["choices"] else ""
        shown = "" if default in (None, "") else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        rows = sections.setdefault(key.partition(".")[0] if "." in key else "The run", [])
        rows.append(f"| `{key}` | {shown} | {about['doc']}{choices} |")
    per_source = ", ".join(f"`{spec.name}`" for spec in fields(SourceConfig) if spec.name != "weight")
    sections["data"].append(f"| `data.sources.<name>.…` | | As for `data`: {per_source}. |")
    tables = [
        f"## {name}\n\n| Key | Default | |\n|---|---|---|\n" + "\n".join(rows) + "\n" for name, rows in sections.items()
    ]
    return "\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
