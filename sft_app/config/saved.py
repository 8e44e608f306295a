"""The resolved config that a run keeps in its folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from sft_app.config import Config
from sft_app.errors import InputError

CONFIG_FILE = "config.yaml"


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def read_saved(run_dir: Path) -> dict[str, Any] | None:
    path = run_dir / CONFIG_FILE
    if not path.is_file():
        return None
    try:
        saved = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or use another run_dir.") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} is not a run's config. Restore it, or use another run_dir.")
    return saved
