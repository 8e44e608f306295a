"""Every use of a private name of transformers. Preparing data needs this file, so it imports nothing heavy itself."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

from sft_app.internals import private

_private = partial(private, "transformers")
_WRAPPING = threading.RLock()  # two threads that each restored what they had found could leave a wrapper behind
_NO_READ_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"


def compile_chat_template(source: str) -> Any:
    """Returns a Jinja template, in the environment that `apply_chat_template` uses."""
    return _private(import_module("transformers.utils.chat_template_utils"), "_compile_jinja_template")(source)


def attention_implementation(config: Any) -> str:
    name: str = _private(config, "_attn_implementation")
    return name


@contextmanager
def using_attention(config: Any, implementation: str) -> Iterator[None]:
    before, config._attn_implementation = attention_implementation(config), implementation
    try:
        yield
    finally:
        config._attn_implementation = before


def experts_implementation(config: Any) -> str | None:
    name: str | None = _private(config, "_experts_implementation")
    return name


def set_experts_implementation(config: Any, implementation: str | None) -> None:
    experts_implementation(config)  # assigning to a name that is gone would raise no error
    config._experts_implementation = implementation


def grouped_linear(rows: Any, weights: Any, *, offsets: Any, is_transposed: bool) -> Any:
    """torch's grouped product where the device has it, and else a loop."""
    function = _private(import_module("transformers.integrations.moe"), "_grouped_linear")
    return function(rows, weights, offsets, is_transposed=is_transposed)


def gated_activation(experts: Any, inner: Any) -> Any:
    """What fused experts compute between their two products. The compiler has to trace this."""
    return experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)


def uses_attention_interface(model: Any) -> bool:
    return bool(_private(model, "_can_set_attn_implementation")())


def supports_attention_backends(model: Any) -> bool:
    return bool(getattr(model, "_supports_attention_backend", False))


def is_stateful(model: Any) -> bool:
    return bool(getattr(model, "_is_stateful", False))


def modules_kept_in_fp32(model: Any) -> list[str]:
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def model_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    return _private(model_class, "_from_config")(config, **options)


def weight_conversions(model: Any) -> list[Any]:
    """The rules by which `from_pretrained` made the model's tensors of the stored ones."""
    return list(getattr(model, "_weight_conversions", None) or ())


def copy_weight_conversions(source: Any, model: Any) -> None:
    """An export stores its tensors by these rules. A quantizer's rules can only read, and are left out."""
    model._weight_conversions = [
        rule
        for rule in _private(source, "_weight_conversions")
        if not any(hasattr(operation, "hf_quantizer") for operation in getattr(rule, "operations", ()))
    ]


def dequantize_fp8(weight: Any, scales: Any) -> Any:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return _private(Fp8Dequantize(None), "_dequantize_one")(weight, scales)


@contextmanager
def _wrapped(module: str, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread's calls of a function go to `wrapper(function, ...)`. Other threads' calls do not."""
    owner, thread = import_module(f"transformers.{module}"), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    with _WRAPPING:
        original = _private(owner, name)
        with mock.patch.object(owner, name, call):
            yield


wrapping_set_parameter = partial(_wrapped, "core_model_loading", "set_param_for_module")
wrapping_safe_open = partial(_wrapped, "modeling_utils", "safe_open")


@contextmanager
def no_read_ahead() -> Iterator[None]:
    """Inside, `from_pretrained` reads a tensor only when it needs it. Loads on other threads only get slower."""
    with _WRAPPING:
        before, os.environ[_NO_READ_AHEAD] = os.environ.get(_NO_READ_AHEAD), "1"
        try:
            yield
        finally:
            del os.environ[_NO_READ_AHEAD]
            os.environ.update({} if before is None else {_NO_READ_AHEAD: before})
