"""Chooses the attention back end from the device, the precision and what the model needs."""

import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sft_app.errors import InputError
from sft_app.model.attention.in_place import torch_attention
from sft_app.model.attention.portable import portable_attention
from sft_app.model.attention.segments import AttentionTerms, Kernel, Segments
from sft_app.model.attention.varlen import FLASH_4, flash_call, varlen_attention
from sft_app.model.traits import head_sizes, setting

_MAX_HEAD_SIZE = 256
_AMPERE, _HOPPER, _BLACKWELL = 8, 9, 10


@dataclass(frozen=True)
class AttentionNeeds:
    head_size: int  # the model's largest that a fused kernel supports, if there is one
    features: frozenset[str] = frozenset()  # any of "dropout", "softcap" and "sinks"
    unfused_sizes: tuple[int, ...] = ()  # the head sizes of other layers, which no fused kernel supports

    @classmethod
    def of(cls, config: Any, dropout: float | None, *, sinks: bool = False) -> "AttentionNeeds":
        if dropout is None:
            dropout = setting(config, "attention_dropout", "attn_pdrop")
        wanted = {"dropout": dropout, "softcap": setting(config, "attn_logit_softcapping"), "sinks": sinks}
        sizes = head_sizes(config) or [0]
        size = max(filter(_is_fusable, sizes), default=max(sizes))
        unfused = tuple(other for other in sizes if other != size and not _is_fusable(other))
        return cls(size, frozenset(name for name, value in wanted.items() if value), unfused)


def _is_fusable(head_size: int) -> bool:
    return head_size <= _MAX_HEAD_SIZE and not head_size % 8


@dataclass(frozen=True)
class Backend:
    name: str  # as in `model.attention`
    label: str  # the kernel's name, for messages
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
                usable += (_by_layer(backend, needs.unfused_sizes) for backend in found)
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


def _by_layer(fused: Backend, unfused_sizes: tuple[int, ...]) -> Backend:
    """Only the layers that the fused kernel cannot serve get the portable one."""
    if not unfused_sizes:
        return fused

    def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, terms: AttentionTerms) -> Tensor:
        kernel = fused.kernel if _is_fusable(query.shape[2]) else PORTABLE.kernel
        return kernel(query, key, value, segments, terms)

    label = f"{fused.label} (portable for heads of {' and '.join(map(str, unfused_sizes))})"
    return replace(fused, label=label, kernel=attend)


def _unsupported_reason(needs: AttentionNeeds, device_type: str, precision: str) -> str | None:
    if device_type != "cuda":
        return "needs a CUDA device"
    if torch.cuda.get_device_capability()[0] < _AMPERE:
        return "needs an Ampere GPU or a later one"
    if precision == "32-true":
        return "needs trainer.precision=bf16-mixed or 16-mixed"
    if not _is_fusable(needs.head_size):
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
    generation = torch.cuda.get_device_capability()[0]
    if generation == _HOPPER or (generation == _BLACKWELL and not 128 < needs.head_size < 256):
        versions.insert(0, ("FlashAttention 4", FLASH_4, frozenset({"softcap"})))
    if generation == _HOPPER:
        versions.insert(0, ("FlashAttention 3", "flash_attn_interface", frozenset({"softcap"})))
    usable = [
        Backend("flash", label, partial(varlen_attention, flash_call(module)), features)
        for label, module, features in versions
        if needs.features <= features and _importable(module)
    ]
    return usable or "is not installed (see docs/models.md)"


def _varlen(needs: AttentionNeeds) -> list[Backend] | str:
    if lacking := needs.features - {"sinks"}:
        return f"has no {' or '.join(sorted(lacking))}"
    return [Backend("varlen", "torch varlen", torch_attention, frozenset({"sinks"}))]
