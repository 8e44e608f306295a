"""Supervised fine-tuning with packing that is checked against the unpacked model."""

from sft_app.cli import main

__version__ = "0.1.0"
__all__ = ["__version__", "main"]
