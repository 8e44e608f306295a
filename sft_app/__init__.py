"""Supervised fine-tuning with packing that is checked against the unpacked model."""

import importlib
from typing import TYPE_CHECKING, Any

from sft_app.cli import main
from sft_app.errors import InputError, RunError, Stopped
from sft_app.version import __version__

if TYPE_CHECKING:
    from sft_app.config import Config
    from sft_app.config.compose import load_config
    from sft_app.lightning.datamodule import SftDataModule
    from sft_app.lightning.ema import EMA
    from sft_app.lightning.module import SftModule
    from sft_app.lightning.trainer import make_trainer

__all__ = [
    "EMA",
    "Config",
    "InputError",
    "RunError",
    "SftDataModule",
    "SftModule",
    "Stopped",
    "__version__",
    "load_config",
    "main",
    "make_trainer",
]

# Imported on first use, so that `sft-app --help` does not wait for torch.
_HOMES = {
    "Config": "sft_app.config",
    "EMA": "sft_app.lightning.ema",
    "load_config": "sft_app.config.compose",
    "make_trainer": "sft_app.lightning.trainer",
    "SftDataModule": "sft_app.lightning.datamodule",
    "SftModule": "sft_app.lightning.module",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'sft_app' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)
