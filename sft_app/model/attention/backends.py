"""Chooses the attention back end from the device, the precision and what the model needs."""

import importlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sft_app.errors import InputError
from sft_app.model.attention.portable import portable_attention
from sft_app.model.attention.segments import Kernel
from sft_app.model.attention.varlen import flash_call, torch_call, varlen_attention
from sft_app.model.traits import head_size, setting

_MAX_HEAD_SIZE = 256
_AMPERE, _HOPPER = 8, 9


@dataclass(frozen=True)
class AttentionNeeds:
    head_size: int
    features: frozenset[str] = frozenset()  # of "dropout", "softcap" and "sinks"

    @classmethod
    def of(cls, config: Any, dropout: float | None, *, sinks: bool = False) -> "AttentionNeeds":
        if dropout is None:
            dropout = setting(config, "attention_dropout", "attn_pdrop")
        wanted = {"dropout": dropout, "softcap": setting(config, "attn_logit_softcapping"), "sinks": sinks}
        size = max(head_size(config), setting(config, "global_head_dim", default=0))
        return cls(size, frozenset(name for name, value in wanted.items() if value))


@dataclass(frozen=True)
class Backend:
    name: str  # as in `model.attention`
    label: str  # the kernel itself
    kernel: Kernel
    features: frozenset[str]


PORTABLE = Backend("portable", "portable", portable_attention, frozenset({"dropout", "softcap", "sinks"}))


def choose_backend(
    requested: str, needs: AttentionNeeds, device_type: str, precision: str
) -> tuple[Backend, str | None]:
    """The back end, and a warning if a GPU has to use the portable one."""
    if requested == "portable":
        return PORTABLE, None
    obstacles = []
    for name, build in (("flash", _flash), ("varlen", _varlen)):
        if requested in ("auto", name):
            found = _shared_obstacle(needs, device_type, precision) or build(needs)
            if isinstance(found, Backend):
                return found, None
            obstacles.append(f"{name} {found}")
    why = "; ".join(obstacles)
    if requested != "auto":
        raise InputError(f"model.attention={requested} cannot run: {why}. Use model.attention=auto.")
    return PORTABLE, f"This GPU runs the slow, portable attention: {why}." if device_type == "cuda" else None


def _shared_obstacle(needs: AttentionNeeds, device_type: str, precision: str) -> str | None:
    if device_type != "cuda":
        return "needs a CUDA device"
    if torch.cuda.get_device_capability()[0] < _AMPERE:
        return "needs an Ampere GPU or a later one"
    if precision == "32-true":
        return "needs trainer.precision=bf16-mixed or 16-mixed"
    if needs.head_size > _MAX_HEAD_SIZE or needs.head_size % 8:
        return f"needs a head size that is a multiple of 8 up to {_MAX_HEAD_SIZE}, not {needs.head_size}"
    return None


def _importable(module: str) -> bool:
    try:
        return hasattr(importlib.import_module(module), "flash_attn_varlen_func")
    except (ImportError, OSError):  # also a build for another version of torch
        return False


def _flash(needs: AttentionNeeds) -> Backend | str:
    if "sinks" in needs.features:
        return "has no attention sinks"
    on_hopper = torch.cuda.get_device_capability()[0] == _HOPPER
    if on_hopper and "dropout" not in needs.features and _importable("flash_attn_interface"):
        kernel = partial(varlen_attention, flash_call("flash_attn_interface"))
        return Backend("flash", "FlashAttention 3", kernel, frozenset({"softcap"}))
    if not _importable("flash_attn"):
        return "is not installed (pip install --no-build-isolation flash-attn)"
    if needs.features >= {"dropout", "softcap"}:
        return "cannot combine dropout with soft-capping"
    kernel = partial(varlen_attention, flash_call("flash_attn"))
    return Backend("flash", "FlashAttention 2", kernel, frozenset({"softcap", "dropout"}))


def _varlen(needs: AttentionNeeds) -> Backend | str:
    if needs.features:
        return f"has no {' or '.join(sorted(needs.features))}"
    return Backend("varlen", "torch varlen", partial(varlen_attention, torch_call), frozenset())
