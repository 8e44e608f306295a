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


def usable_backends(
    requested: str, needs: AttentionNeeds, device_type: str, precision: str
) -> tuple[list[Backend], str | None]:
    """The back ends that `model.attention` allows, the fastest first, and a warning if a GPU has only the portable."""
    usable: list[Backend] = []
    reasons = []
    for name, build in (("flash", _flash), ("varlen", _varlen)):
        if requested in ("auto", name):
            found = _unsupported_reason(needs, device_type, precision) or build(needs)
            if isinstance(found, str):
                reasons.append(f"{name} {found}")
            else:
                usable += found
    why = "; ".join(reasons)
    is_slow = requested == "auto" and device_type == "cuda" and not usable
    if requested in ("auto", "portable"):
        usable.append(PORTABLE)
    if not usable:
        raise InputError(f"model.attention={requested} cannot run: {why}. Use model.attention=auto.")
    return usable, f"This GPU runs the slow, portable attention: {why}." if is_slow else None


def choose_backend(
    requested: str, needs: AttentionNeeds, device_type: str, precision: str
) -> tuple[Backend, str | None]:
    """The first of `usable_backends`, with its warning."""
    usable, warning = usable_backends(requested, needs, device_type, precision)
    return usable[0], warning


def _unsupported_reason(needs: AttentionNeeds, device_type: str, precision: str) -> str | None:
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
    except Exception:  # a build for another version of torch fails in many ways
        return False


def _flash(needs: AttentionNeeds) -> list[Backend] | str:
    if "sinks" in needs.features:
        return "has no attention sinks"
    if needs.features >= {"dropout", "softcap"}:
        return "cannot combine dropout with soft-capping"
    versions = [("FlashAttention 2", "flash_attn", frozenset({"softcap", "dropout"}))]
    if torch.cuda.get_device_capability()[0] == _HOPPER:
        versions.insert(0, ("FlashAttention 3", "flash_attn_interface", frozenset({"softcap"})))
    usable = [
        Backend("flash", label, partial(varlen_attention, flash_call(module)), features)
        for label, module, features in versions
        if needs.features <= features and _importable(module)
    ]
    return usable or "is not installed (pip install --no-build-isolation flash-attn)"


def _varlen(needs: AttentionNeeds) -> list[Backend] | str:
    if needs.features:
        return f"has no {' or '.join(sorted(needs.features))}"
    return [Backend("varlen", "torch varlen", partial(varlen_attention, torch_call), frozenset())]
