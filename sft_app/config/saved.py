"""The resolved config that a run keeps in its folder. It holds no secret."""

import os
import re
from dataclasses import asdict
from typing import Any

import yaml

from sft_app.config import Config
from sft_app.config.fields import map_texts
from sft_app.config.limits import read_yaml_text
from sft_app.errors import InputError
from sft_app.redaction import VARIABLE, masked_values
from sft_app.storage.urls import Location, Url

CONFIG_FILE = "config.yaml"
# As in OmegaConf, an odd number of backslashes in front makes it plain text.
ESCAPABLE_VARIABLE = re.compile(rf"(\\*)({VARIABLE.pattern})")


def to_yaml(config: Config, section: str | None = None) -> str:
    """Returns the config, or one `section` such as `data.columns`, as YAML with secrets masked."""
    values = masked_values(map_texts(lambda text: ESCAPABLE_VARIABLE.sub(r"\1\1\\\2", text), asdict(config)))
    for name in section.split(".") if section else ():
        if not isinstance(values, dict) or name not in values:
            raise InputError(f"--package {section} is not in the config. --show-config lists every key.")
        values = values[name]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def holds_run(folder: Location) -> bool:
    if isinstance(folder, Url):
        return all((folder / name).is_file() for name in (CONFIG_FILE, "run.json"))
    # Path.is_file raises for a name that is too long, or a folder that may not be read.
    return all(os.path.isfile(folder / name) for name in (CONFIG_FILE, "run.json"))  # noqa: PTH113


def read_saved(run_dir: Location) -> dict[str, Any] | None:
    path = run_dir / CONFIG_FILE
    if not path.is_file():
        return None
    try:
        saved = yaml.safe_load(read_yaml_text(path))
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is corrupt ({error}). Restore it, or use another run_dir.") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} is not a run's config. Restore it, or use another run_dir.")
    return saved
