"""The activations of a hybrid's convolutions and recurrences, counted while they run on tensors with no values."""

from dataclasses import dataclass

import torch
from torch import nn

from sft_app.autotune.live_memory import LiveMemory
from sft_app.internals.torch import FakeTensorMode
from sft_app.model.mixers import kernels
from sft_app.model.mixers.finding import CONVOLUTION, STATEFUL, Mixer, find_mixers

_ROWS = 2**14  # so many that what does not grow with the tokens vanishes


@dataclass(frozen=True)
class MixerMemory:
    """In plain PyTorch, a scan keeps many times what attention does. Sizes are bytes for each token."""

    counted: int = 0  # how many mixers these sizes hold for
    uncounted: int = 0  # the other mixers, which the estimates treat as attention
    kept: float = 0  # what one mixer saves for the backward pass
    peak: float = 0  # the most that one mixer holds, forward or backward


def mixer_memory(model: nn.Module, hidden: int, dtype: torch.dtype, *, on_gpu: bool) -> MixerMemory:
    """Measures the first mixer that can be measured, and assumes the same of the others. `model` is not changed."""
    mixers = find_mixers(model)
    plain = [mixer for mixer in mixers if _takes_hidden_state(mixer) and not (on_gpu and _has_kernel(mixer))]
    if plain and (sizes := _count(plain[0], hidden, dtype)):
        return MixerMemory(len(plain), len(mixers) - len(plain), *sizes)
    return MixerMemory(uncounted=len(mixers))


def _takes_hidden_state(mixer: Mixer) -> bool:
    """Whether that is its only input. A convolution with no projections is part of attention, with another width."""
    return not mixer.is_attention and any(isinstance(part, nn.Linear) for part in mixer.module.modules())


def _has_kernel(mixer: Mixer) -> bool:
    """Whether a kernel is installed for its recurrence, which takes nearly all of the memory."""
    return any(kernels.installed_kernel(name) for name in mixer.functions or STATEFUL if name != CONVOLUTION)


def _count(mixer: Mixer, hidden: int, dtype: torch.dtype) -> tuple[float, float] | None:
    module, memory = mixer.module, LiveMemory("cpu")
    # Whole chunks of any scan. One that has no chunks loops over the tokens, and is slow to count.
    length = 512 if mixer.functions or hasattr(module, "chunk_size") else 64
    with FakeTensorMode(), torch.enable_grad():
        weights = {
            name: torch.empty(weight.shape, dtype=weight.dtype, requires_grad=weight.requires_grad)
            for name, weight in (*module.named_parameters(), *module.named_buffers())
        }
        inputs = torch.empty(_ROWS, length, hidden, dtype=dtype, requires_grad=True)
        try:
            with memory:
                with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
                    output = torch.func.functional_call(module, weights, (inputs,))
                kept = memory.live_bytes
                torch.autograd.grad(output.sum(), inputs)
        except Exception:  # the mixer may need further arguments, or real values
            return None
    return kept / (_ROWS * length), memory.peak_bytes / (_ROWS * length)
