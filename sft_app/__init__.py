"""Supervised fine-tuning with packing that is checked against the unpacked model."""

import importlib
from typing import TYPE_CHECKING, Any

from sft_app.cli import main
from sft_app.errors import InputError, RunError, Stopped

if TYPE_CHECKING:
    from sft_app.config import Config
    from sft_app.config.compose import load_config
    from sft_app.trainer import make_trainer
    from sft_app.training.datamodule import SftDataModule
    from sft_app.training.module import SftModule

__version__ = "0.2.0"
__all__ = [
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
    "load_config": "sft_app.config.compose",
    "make_trainer": "sft_app.trainer",
    "SftDataModule": "sft_app.training.datamodule",
    "SftModule": "sft_app.training.module",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'sft_app' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)
