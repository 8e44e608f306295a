"""Finds the modules that mix tokens, and the functions of their modeling file that they call. It needs no weights."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from sft_app.model.parts import decoder_layers

CONVOLUTION, MAMBA2 = "causal_conv1d_fn", "mamba2_chunk_scan"
DELTA_RULE, KIMI_DELTA_RULE = "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"
STATEFUL = (CONVOLUTION, MAMBA2, DELTA_RULE, KIMI_DELTA_RULE)
# A whole mixer in one kernel. These read their layers' weights, and so would skip an adapter. They may return None.
FUSED = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
_MIXES = re.compile("conv|scan|delta")
# Those that only call the stateful ones, and those for decoding.
_HARMLESS = re.compile("causal_conv1d_forward|mamba2_scan_forward|.*recurrent.*|.*_update")


@dataclass(frozen=True)
class Mixer:
    module: nn.Module
    namespace: dict[str, Any]  # the globals of its modeling file
    functions: frozenset[str]  # those of STATEFUL that it calls; empty if anything else carries its state too
    is_attention: bool  # an attention that builds its mask itself


def find_mixers(model: nn.Module) -> list[Mixer]:
    """The mixers of the decoder's layers alone, since an audio tower has convolutions too."""
    return [mixer for layer in decoder_layers(model) for child in layer.children() for mixer in _within(child)]


def opaque_mixer(model: nn.Module) -> str | None:
    """The class of a mixer whose state we cannot reach, and which so runs on one whole sample at a time."""
    return next((type(mixer.module).__name__ for mixer in find_mixers(model) if not mixer.functions), None)


def sharing_obstacle(model: nn.Module) -> str | None:
    return (name := opaque_mixer(model)) and f"its {name} cannot start from the state that a prefix leaves"


def _within(module: nn.Module) -> list[Mixer]:
    is_attention = any(type(part).__name__.endswith("Indexer") for part in module.modules())
    is_attention |= hasattr(module, "indexer")  # if that is None, it reuses the keys that an earlier layer chose
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    if not (is_attention or has_convolution or type(module).__name__.endswith("LightningAttention")):
        return [mixer for child in module.children() for mixer in _within(child)]
    forward = inspect.unwrap(type(module).forward)
    mixing = {name for name in _called(forward, set()) if _MIXES.search(name) and not _HARMLESS.fullmatch(name)}
    mixing -= {*FUSED}
    is_covered = CONVOLUTION in mixing and mixing <= {*STATEFUL} and not is_attention
    return [Mixer(module, forward.__globals__, frozenset(mixing if is_covered else ()), is_attention)]


def _called(function: Any, found: set[str]) -> set[str]:
    """The functions of its file that `function` names, and those that they name."""
    for name in function.__code__.co_names:
        if name not in found and callable(other := function.__globals__.get(name)):
            found.add(name)
            other = inspect.unwrap(other)
            if isinstance(other, nn.Module):  # transformers wraps a function that a kernel from the Hub may replace
                other = inspect.unwrap(inspect.getclosurevars(type(other).forward).nonlocals.get("func", other))
            if getattr(other, "__globals__", None) is function.__globals__:
                _called(other, found)
    return found
