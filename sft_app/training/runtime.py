"""What every rank holds once the model is on its device, and what the start-up check decides about it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.plan import Plan


@dataclass(frozen=True)
class Runtime:
    config: Config
    data: PreparedData
    plan: Plan
    model: PackedLM  # sharded if configured; never the DDP wrapper
    device: torch.device
    precision: str
    rank: int
    world_size: int
    sharded: bool


@dataclass(frozen=True)
class CheckOutcome:
    mode: str
    share_prefixes: bool
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)
