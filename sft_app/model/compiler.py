"""torch.compile for packs of any size, and for layers that attention and experts split into several graphs."""

import operator
import os
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from sft_app.internals.torch import compiler_settings, inductor, mark_static, uses_default_compiler_cache

# This fusion is chosen by the count of tokens, so a smaller micro-batch would be compiled again.
_OPTIONS = {"triton.mix_order_reduction": False}
_RESHAPING = ("view", "reshape", "size", operator.getitem)


@cache
def compile_once(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles one graph for all layers and all counts of tokens. Kernels are tuned for the first call's size."""
    compiled = torch.compile(function, dynamic=True, backend=partial(_compile_graph, _OPTIONS | options))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with compiler_settings(
            # Attention splits a layer into several graphs, and the wrappers of transformers see all of them.
            dynamo={"recompile_limit": 64, "specialize_float": True, "optimize_ddp": False},
            shapes={"use_duck_shape": False},  # a count of tokens may equal a width by chance
            autograd={"aggressive_recomputation": True},  # keep the products' results, and little else
        ):
            return compiled(*args, **kwargs)

    return call


def compile_for_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """For matrices of fixed widths. The gradients of a row's two halves and of its scale then come from one kernel."""
    compiled = compile_once(function, max_pointwise_cat_inputs=0, max_complex_pointwise_cat_inputs=0)

    def call(*args: Any) -> Any:
        for argument in args:
            if isinstance(argument, Tensor):
                mark_static(argument, 1)
        return compiled(*args)

    return call


def keep_compiled_code_in(folder: Path) -> None:
    """Caches compiled code in `folder`, unless the user chose one. A restarted job seldom finds torch's in /tmp."""
    if uses_default_compiler_cache():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _compile_graph(options: dict[str, Any], graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Inductor, without two copies that it would add to the backward pass when sizes are dynamic."""
    *nodes, output = graph.graph.nodes
    if all(node.op == "placeholder" or node.target in _RESHAPING for node in nodes):
        return graph.forward  # a compiled view's gradient is copied into zeros

    # Each result's gradient is made contiguous. Those of queries, keys and values already are, with the tokens first.
    is_transposed = [_has_tokens_first(result) for result in output.args[0]]
    with graph.graph.inserting_before(output):
        results = [
            graph.graph.call_method("transpose", (result, 1, 2)) if transposed else result
            for result, transposed in zip(output.args[0], is_transposed, strict=True)
        ]
    output.args = (tuple(results),)
    graph.recompile()
    compiled = inductor(graph, inputs, options)

    def call(*arguments: Any) -> list[Any]:
        pairs = zip(compiled(*arguments), is_transposed, strict=True)
        return [result.transpose(1, 2) if transposed else result for result, transposed in pairs]

    return call if any(is_transposed) else compiled


def _has_tokens_first(node: Node) -> bool:
    """Whether its shape is (batch, heads, tokens, width), and its memory (batch, tokens, heads, width)."""
    value = node.meta.get("example_value")
    return isinstance(value, Tensor) and value.ndim == 4 and bool(value.stride(1) < value.stride(2))
