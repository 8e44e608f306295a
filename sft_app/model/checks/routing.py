"""Makes every pass of a comparison send each token to the same experts.

Rounding tips a router's close calls, and a token that goes to another expert comes out far more changed than by any
rounding. A tolerance wide enough for that would hide real faults. So each router is shown the input that it had in the
reference pass, while gradients still flow to the input that it was given.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sft_app.model.attention.current import current_pack
from sft_app.model.packed_lm import PackedLM
from sft_app.model.parts import ROUTER_NAMES
from sft_app.model.traits import expert_counts
from sft_app.packing.arrays import Ints, PackArrays

_NO_TOKEN = -1


class PinnedRouting:
    """Pins the routers' inputs. A token is identified by its prefix, so it has the same number in any layout."""

    def __init__(self, model: PackedLM, samples: Sequence[Ints]) -> None:
        self._model, self._has_experts = model, bool(expert_counts(model.text_config)[0])
        self._routers = list(_routers(model)) if self._has_experts else []
        self._numbers: dict[tuple[int, int], int] = {}  # by the number of the token before, and the token's id
        for tokens in samples if self._routers else ():
            number = _NO_TOKEN
            for token in tokens.tolist():
                number = self._numbers.setdefault((number, token), len(self._numbers))
        # For each router, on the host: its first input for each token, and which tokens it has seen.
        self._first_inputs: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @property
    def is_fixed(self) -> bool:
        """After the first pass: whether rounding can no longer change where a token goes."""
        return not self._has_experts or bool(self._first_inputs)

    @contextmanager
    def pinned(self, arrays: PackArrays) -> Iterator[None]:
        """Wraps passes over `arrays`. The backward pass belongs inside, since it may recompute."""
        with ExitStack() as hooks:
            if self._routers:
                pin = torch.compiler.disable(partial(self._pin, self._number_positions(arrays)))
                for router in self._routers:
                    hooks.enter_context(router.register_forward_pre_hook(pin))
            yield

    def _number_positions(self, arrays: PackArrays) -> Tensor:
        numbers = np.full(len(arrays.input_ids), _NO_TOKEN)
        for sample in range(len(arrays.sample_ids)):
            number = _NO_TOKEN
            for position in arrays.sample_positions(sample):
                number = numbers[position] = self._numbers.get((number, int(arrays.input_ids[position])), _NO_TOKEN)
        shard = self._model.context_shard(len(numbers))
        return shard.local(torch.from_numpy(numbers), _NO_TOKEN) if shard else torch.from_numpy(numbers)

    def _pin(self, numbers: Tensor, router: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if (pack := current_pack()) and pack.link:
            numbers = numbers[pack.segments.held : pack.segments.offsets[-1]]
        if not (inputs and isinstance(inputs[0], Tensor) and inputs[0].shape[:-1].numel() == len(numbers)):
            return None
        rows, is_token = inputs[0].flatten(0, -2), numbers != _NO_TOKEN
        if router not in self._first_inputs:
            count = len(self._numbers)
            self._first_inputs[router] = torch.zeros(count, rows.shape[1], dtype=rows.dtype), torch.zeros(count).bool()
        first, seen = self._first_inputs[router]
        if (is_new := is_token & ~seen[numbers]).any():
            first[numbers[is_new]], seen[numbers[is_new]] = rows.detach().cpu()[is_new].to(first.dtype), True
        pinned = first[numbers].to(rows) + (rows - rows.detach())
        return torch.where(is_token[:, None].to(rows.device), pinned, rows).view_as(inputs[0]), *inputs[1:]


def _routers(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        yield from [child] if name in ROUTER_NAMES else _routers(child)
