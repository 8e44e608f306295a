"""The model's eager attention, with fp32 scores. It is the reference, and the last resort for training.

Under autocast, eager attention rounds q·k to half precision, which no fused kernel does, and which ruins a model with
large scores. The code that runs here is still the model's: only the type of its batched products changes.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from sft_app.internals.torch import tree_leaves, tree_map_only
from sft_app.model.attention.interface import MaskRequest
from sft_app.model.attention.spans import sees_next_token

EAGER = "eager"
# The same function on a few queries at a time, so that its memory is linear in the length.
EAGER_IN_BLOCKS = "sft_app_eager_in_blocks"
# Scores in one block, over all heads: 64 MiB.
BLOCK_SCORES = 2**24

_PRODUCTS = {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "bmm", "baddbmm")),
    Tensor.__matmul__,
    torch.einsum,
}


class _Fp32Products(TorchFunctionMode):
    """Rounds a batched product's operands as autocast would, but not its result. Products with 2D weights are left."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _PRODUCTS:
            operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            device = operands[0].device.type
            if torch.is_autocast_enabled(device) and all(operand.ndim > 2 for operand in operands):
                half = torch.get_autocast_dtype(device)
                args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(half).float(), (args, kwargs))
                with torch.autocast(device, enabled=False):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)


def with_fp32_products(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Fp32Products():
        return function(*args, **kwargs)


def fp32_score_patches(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """A new `forward` for each attention module. A mode around the whole model would not reach recomputed layers."""
    for module in model.modules():
        if "Attention" in type(module).__name__ and "forward" not in vars(module):
            yield module, partial(with_fp32_products, module.forward)


class _LazyMask(MaskRequest):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(arguments.get("local_size"))
        self._arguments = arguments
        self.is_causal = not sees_next_token(
            arguments["mask_function"], arguments["q_length"], arguments["device"]
        ).any()

    def rows(self, start: int, end: int, keys: int) -> Tensor:
        block: dict[str, Any] = {"q_offset": start, "q_length": end - start, "kv_length": keys}
        mask: Tensor = eager_mask(**self._arguments | block)
        return mask


def _attend_in_blocks(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _LazyMask, **kwargs: Any
) -> tuple[Tensor, None]:
    """Query, key and value are (1, heads, tokens, head size)."""
    eager = inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]
    rows = max(1, BLOCK_SCORES // (query.shape[1] * key.shape[2]))

    def attend(queries: Tensor, keys: Tensor, values: Tensor, start: int) -> Any:
        end = start + queries.shape[2]
        seen = end if attention_mask.is_causal else keys.shape[2]
        inputs = (queries, keys[:, :, :seen], values[:, :, :seen], attention_mask.rows(start, end, seen))
        return with_fp32_products(eager, module, *inputs, **kwargs)[0]

    blocks = enumerate(query.split(rows, dim=2))
    outputs = [checkpoint(attend, part, key, value, n * rows, use_reentrant=False) for n, part in blocks]
    return torch.cat(outputs, 1), None


AttentionInterface.register(EAGER_IN_BLOCKS, _attend_in_blocks)
AttentionMaskInterface.register(EAGER_IN_BLOCKS, _LazyMask)
