"""Switches a model's mixers between running one sample at a time, and packed functions or kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from sft_app.model.attention.current import Pack, current_pack
from sft_app.model.mixers import kernels, states
from sft_app.model.mixers.finding import CONVOLUTION, DELTA_RULE, FUSED, KIMI_DELTA_RULE, MAMBA2, find_mixers
from sft_app.model.mixers.per_sample import run_per_sample
from sft_app.model.mixers.split import over_ranks
from sft_app.notices import Notice, warning

_PACKED: dict[str, Callable[..., Any]] = {
    CONVOLUTION: states.convolve,
    MAMBA2: states.mamba2,
    DELTA_RULE: states.delta_rule,
    KIMI_DELTA_RULE: states.delta_rule,
}
# With no padding there is nothing to mask, and transformers would wait for the device to find that out.
_PADDING_MASK = "create_recurrent_attention_mask"


class Mixers:
    """The two `uses_` flags are set by patches, and take effect in `switch`. `stateful` goes into each `Pack`."""

    def __init__(self, model: nn.Module, stock_attention: str, device_type: str) -> None:
        self.found = find_mixers(model)
        self._per_sample = [partial(run_per_sample, mixer, stock_attention) for mixer in self.found]
        names = sorted({name for mixer in self.found for name in mixer.functions})
        wanted = names if kernels.runs_kernels(device_type) else []
        self.kernels = {name: kernel for name in wanted if (kernel := kernels.installed_kernel(name))}
        self.uses_packed_functions = self.uses_kernels = False
        self.stateful: dict[str, Callable[..., Any]] = {}
        self.notices: list[Notice] = []
        if len(self.kernels) < len(wanted):
            text = "This GPU runs some mixers in slow, plain PyTorch. Install the extras `hybrid` and `mamba`."
            self.notices.append(warning("slow_mixers", text))
        namespaces = {id(mixer.namespace): mixer.namespace for mixer in self.found}.values()
        self._replacements = [(namespace, _replacements(namespace)) for namespace in namespaces]

    def switch(self, *, is_packed: bool) -> None:
        self.stateful = {_PADDING_MASK: lambda *_, **__: None}
        if self.uses_packed_functions:
            self.stateful |= _PACKED | (self.kernels if self.uses_kernels else {})
        for mixer, forward in zip(self.found, self._per_sample, strict=True):
            if is_packed and not (self.uses_packed_functions and mixer.functions):
                mixer.module.forward = forward
            elif vars(mixer.module).get("forward") is forward:
                del mixer.module.forward

    @contextmanager
    def replaced_functions(self) -> Iterator[None]:
        """Wraps each forward pass. Layers find these functions as globals of their modeling file in transformers."""
        originals = [(namespace, {name: namespace[name] for name in new}) for namespace, new in self._replacements]
        for namespace, functions in self._replacements:
            namespace.update(functions)
        try:
            yield
        finally:
            for namespace, functions in originals:
                namespace.update(functions)


def _replacements(namespace: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    packed = {name: _dispatcher(name, namespace[name]) for name in namespace.keys() & {*_PACKED, _PADDING_MASK}}
    return packed | {name: lambda *_, **__: None for name in namespace.keys() & {*FUSED}}


def _dispatcher(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # boundaries differ in every pack, and would recompile
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        pack = current_pack()
        if pack is None or name not in pack.stateful:
            return original(*args, **kwargs)
        pack.mixer_calls += name != _PADDING_MASK
        function = partial(pack.stateful[name], original, pack.segments)
        if pack.shard and name != _PADDING_MASK:
            return over_ranks(name, function, pack.shard, pack.segments, *args, **kwargs)
        if pack.link and name != _PADDING_MASK:
            return _after_held_tokens(pack, function, 2 if name == CONVOLUTION else 1, args, kwargs)
        return function(*args, **kwargs)

    @wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return dispatch(*args, **kwargs)

    return call


def _after_held_tokens(pack: Pack, function: Callable[..., Any], dim: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """The function runs over the held tokens again, from their held inputs, as a branch may begin at any of them."""

    def joined(value: Any) -> Any:
        is_per_token = isinstance(value, Tensor) and value.ndim > 2 and len(value) == 1
        return pack.with_held(value, dim) if is_per_token else value

    def computed(output: Tensor) -> Tensor:
        return output.narrow(dim, pack.segments.held, pack.tokens)

    result = function(*map(joined, args), **{name: joined(value) for name, value in kwargs.items()})
    return computed(result) if isinstance(result, Tensor) else (computed(result[0]), *result[1:])
