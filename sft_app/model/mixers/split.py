"""A hybrid under context parallelism. Channels and heads are independent, so ranks trade tokens for them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sft_app.model.attention.context import ContextShard
from sft_app.model.attention.segments import Segments
from sft_app.model.mixers.finding import CONVOLUTION, MAMBA2

Function = Callable[..., Any]


def over_ranks(
    name: str, function: Function, shard: ContextShard, segments: Segments, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the stateful `function`, whose name is `name`, on all tokens of this rank's channels or heads."""
    if name == CONVOLUTION:
        return _convolve(function, shard, segments, *args, **kwargs)
    # A delta rule's queries and keys, and Mamba's B and C, may serve several heads.
    heads, groups = (args[index].shape[2] for index in ((0, 3) if name == MAMBA2 else (2, 0)))
    split = shard.split_heads(segments, heads, groups)

    def local(value: Any) -> Any:
        if not _is_input(value):
            return value
        return split.all_tokens(value[0])[None] if value.ndim > 2 else split.of_this_rank(value)

    result = function(*map(local, args), **{key: local(value) for key, value in kwargs.items()})
    output = split.all_heads((result if isinstance(result, Tensor) else result[0])[0])[None]
    return output if isinstance(result, Tensor) else (output, None)


def _convolve(
    function: Function, shard: ContextShard, segments: Segments, inputs: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    """`inputs` is (1, channels, tokens). The other tensors, its weight and its bias, have a row for each channel."""
    split = shard.split_heads(segments, inputs.shape[1], inputs.shape[1])

    def local(value: Any) -> Any:
        return split.of_this_rank(value) if _is_input(value) else value

    named = {key: local(value) for key, value in kwargs.items()}
    output = function(split.all_tokens(inputs[0].T).T[None], *map(local, args), **named)
    return split.all_heads(output[0].T).T[None]


def _is_input(value: object) -> bool:
    """Layers also pass along what is meant for attention, such as positions."""
    return isinstance(value, Tensor) and value.is_floating_point()
