"""Switches a model's mixers between their own code, one sample at a time, and packed functions or kernels."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from sft_app.model.attention.current import current_pack
from sft_app.model.forward_path import ForwardPath, Patch
from sft_app.model.mixers import kernels, states
from sft_app.model.mixers.finding import CONVOLUTION, DELTA_RULE, FUSED, KIMI_DELTA_RULE, MAMBA2, find_mixers
from sft_app.model.mixers.per_sample import run_per_sample
from sft_app.notices import Notice, warning

_PACKED: dict[str, Callable[..., Any]] = {
    CONVOLUTION: states.convolve,
    MAMBA2: states.mamba2,
    DELTA_RULE: states.delta_rule,
    KIMI_DELTA_RULE: states.delta_rule,
}
# With no padding there is nothing to mask, and transformers would wait for the device to find that out.
_PADDING_MASK = "create_recurrent_attention_mask"
_REPLACED = "_sft_app_replaced"


class Mixers:
    """`patches` are those that this model has on this device. `stateful` goes into each `Pack`."""

    def __init__(self, model: nn.Module, own_attention: str, device_type: str) -> None:
        self.found = find_mixers(model)
        self._per_sample = [partial(run_per_sample, mixer, own_attention) for mixer in self.found]
        names = sorted({name for mixer in self.found for name in mixer.functions})
        wanted = names if kernels.runs_kernels(device_type) else []
        self._kernels = {name: kernel for name in wanted if (kernel := kernels.installed_kernel(name))}
        self.patches = (Patch.MIXER_STATES,) * bool(names) + (Patch.MIXER_KERNELS,) * bool(self._kernels)
        self.stateful: dict[str, Callable[..., Any]] = {}
        self.notices: list[Notice] = []
        if len(self._kernels) < len(wanted):
            text = "This GPU runs some mixers in slow, plain PyTorch. Install the extras `hybrid` and `mamba`."
            self.notices.append(warning("slow_mixers", text))
        for mixer in self.found:
            _replace_functions(mixer.namespace)

    def switch(self, path: ForwardPath) -> None:
        has_states = Patch.MIXER_STATES in path.patches
        self.stateful = {_PADDING_MASK: lambda *_, **__: None}
        if has_states:
            self.stateful |= _PACKED | (self._kernels if Patch.MIXER_KERNELS in path.patches else {})
        for mixer, forward in zip(self.found, self._per_sample, strict=True):
            if path.mode == "packed" and not (has_states and mixer.functions):
                mixer.module.forward = forward
            elif vars(mixer.module).get("forward") is forward:
                del mixer.module.forward


def _replace_functions(namespace: dict[str, Any]) -> None:
    """For the whole process, since layers find them as globals. Outside a pack they compute what they did."""
    if namespace.get(_REPLACED):
        return
    namespace[_REPLACED] = True
    for name in namespace.keys() & {*_PACKED, _PADDING_MASK}:
        namespace[name] = _dispatcher(name, namespace[name])
    for name in namespace.keys() & {*FUSED}:
        namespace[name] = lambda *_, **__: None


def _dispatcher(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # boundaries differ in every pack, and would recompile
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        pack = current_pack()
        if pack is None or name not in pack.stateful:
            return own(*args, **kwargs)
        pack.mixer_calls += name != _PADDING_MASK
        return pack.stateful[name](own, pack.segments, *args, **kwargs)

    @wraps(own, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return dispatch(*args, **kwargs)

    return call
