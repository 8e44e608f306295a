"""Weights from the Hub or a folder."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import meta_device_safe_creation_ops

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.hub.models import cached_arguments, model_folder
from sft_app.internals.transformers import copy_weight_conversions, model_from_config, no_read_ahead
from sft_app.model.dropout import set_dropout
from sft_app.model.parts import token_layers
from sft_app.model.traits import setting
from sft_app.model.vision import is_vision, other_modalities
from sft_app.model.weights import nf4
from sft_app.model.weights.configs import auto_class, load_model_config, without_quantization
from sft_app.model.weights.pickles import require_plain_pickles
from sft_app.model.weights.quantized import (
    NF4,
    PlainTensors,
    is_dequantized,
    quantization_label,
    quantization_settings,
    require_no_scales,
)
from sft_app.model.weights.streaming import MatrixSink, hand_over, intercepted, is_finite, is_placeholder


def load_model(
    options: ModelConfig,
    *,
    dtype: torch.dtype,
    vocab_size: int | None = None,
    empty: bool = False,
    take: MatrixSink | None = None,
    adapt: Callable[[Any], object] = lambda model: None,
) -> PreTrainedModel:
    """Loads the model on the CPU. With `empty`, it is built on the meta device, and takes no memory.

    `take` gets each matrix of the decoder's layers as it is read, and the model keeps a placeholder in its place.
    `adapt` may add adapters. It sees placeholders for the quantized matrices too, which peft can wrap.
    """
    config, codes = load_model_config(options), dict[str, Tensor]()
    skipped = quantization_settings(config).get("llm_int8_skip_modules") or []
    if options.quantize:
        nf4.require_bitsandbytes()

    def handle_matrix(model: Any, name: str, weight: Tensor) -> bool:
        is_quantized = bool(options.quantize) and nf4.is_quantized(model, name, skipped)
        if not (is_quantized or take):
            return False
        weight = weight if is_quantized else nf4.in_floats(weight).to(dtype if options.quantize else weight.dtype)
        _require_finite(options, name, weight)
        if is_quantized:
            name, weight = name + nf4.SUFFIX, nf4.codes_of(name, weight)
        (take or codes.__setitem__)(name, weight)
        return True

    if empty:
        model = _empty_model(options, config, dtype)
    else:
        model = _read(options, config, dtype, handle_matrix if take or options.quantize else None)
    _grow_embeddings(model, vocab_size or 0)
    if options.dropout is not None:
        set_dropout(model, options.dropout)
    _freeze_other_modalities(model, options)
    for name, weight in () if empty else model.named_parameters():
        if weight.requires_grad and not is_placeholder(weight):
            _require_finite(options, name, weight)
    if options.quantize:
        nf4.attach_codes(model, codes, skipped)
    adapt(model)
    if options.quantize:
        nf4.compute_from_codes(model)
    return cast(PreTrainedModel, model)


def load_without_matrices(options: ModelConfig, *, dtype: torch.dtype, vocab_size: int) -> PreTrainedModel:
    """Loads the model unquantized, with placeholders for the matrices of the decoder's layers."""
    model = _read(options, load_model_config(options), dtype, lambda *_: True)
    _grow_embeddings(model, vocab_size)
    _freeze_other_modalities(model, options)
    return cast(PreTrainedModel, model)


def _read(options: ModelConfig, config: Any, dtype: torch.dtype, handle_matrix: Callable[..., bool] | None) -> Any:
    is_nf4 = quantization_label(config) == NF4
    # The stored values are quantized, and not their rounding to the run's precision.
    read_as = torch.float32 if options.quantize else dtype
    with intercepted(None if is_nf4 else handle_matrix), _building(options):
        model = _read_weights(options, config, read_as)
    if is_nf4:
        stored, model = model, _empty_model(options, config, dtype)
        model.generation_config = stored.generation_config
        copy_weight_conversions(stored, model)
        nf4.copy_stored_weights(model, stored)
    if handle_matrix:
        hand_over(model, handle_matrix)
    if options.quantize:
        nf4.cast_the_rest(model, dtype)
    return model


@contextmanager
def _building(options: ModelConfig) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:  # torch's, as for a pad_token_id beyond vocab_size
        raise InputError(
            f"{options.name} cannot be built from its config.json: {error}. Check vocab_size and the other sizes."
        ) from error


def _empty_model(options: ModelConfig, config: Any, dtype: torch.dtype) -> Any:
    """Builds it as `from_pretrained` does. accelerate's `init_empty_weights` would first allocate each weight."""
    kind, config = auto_class(config), without_quantization(config)
    remote_class = (getattr(config, "auto_map", None) or {}).get(kind.__name__)
    with _building(options), torch.device("meta"), meta_device_safe_creation_ops():
        if options.trust_remote_code and remote_class and (cached := cached_arguments(options)):
            # `from_config` takes no revision, and would run whatever code the Hub's main branch has now.
            remote = get_class_from_dynamic_module(remote_class, options.name, **cached)
            return model_from_config(remote, config, dtype=dtype)
        return kind.from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hides the progress bars of transformers, and then restores the caller's setting."""
    settings = transformers.utils.logging
    was_enabled = settings.is_progress_bar_enabled()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            settings.enable_progress_bar()


@no_progress_bars()
def _read_weights(options: ModelConfig, config: Any, dtype: torch.dtype) -> Any:
    arguments: dict[str, Any] = {
        "dtype": dtype,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # so that they are listed, and can be named below
        "use_kernels": False,  # or, on a GPU, transformers fetches code from the Hub and runs it in place of layers
    }
    try:
        model, info = (_from_dequantized if is_dequantized(config) else _from_files)(options, config, arguments)
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights of {options.name} could not be read: {error}\nFetch them again.") from error
    except Exception:  # unpickling fails in many ways, so the files are asked whether they are the cause
        require_plain_pickles(model_folder(options), "pytorch_model*.bin", "model.safetensors")
        raise
    if not quantization_label(config):
        require_no_scales(options, list(info["unexpected_keys"]))
    if mismatched := sorted(info["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        size = setting(config.get_text_config(), "vocab_size")
        setting_name = f"vocab_size ({size})" if wanted[:1] == (size,) != stored[:1] else "the sizes"
        where = "model.config or config.json" if options.config else "config.json"
        raise InputError(
            f"The config.json of {options.name} does not match its weights: {name} has shape {tuple(stored)}, and the "
            f"config asks for {tuple(wanted)} ({len(mismatched)} in all). Correct {setting_name} in {where}."
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(
            f"{options.name} has no weights for {', '.join(missing[:3])} ({len(missing)} in all), which would start "
            "at random. Set model.name to a complete causal language model."
        )
    return model


def _from_files(options: ModelConfig, config: Any, arguments: dict[str, Any]) -> Any:
    return auto_class(config).from_pretrained(
        options.name,
        trust_remote_code=options.trust_remote_code,
        adapter_kwargs={"local_files_only": True},  # the search for an adapter's config has its own setting
        **arguments,
        **cached_arguments(options, weights=True),
        **({"config": copy.deepcopy(config)} if options.config else {}),
        **({"device_map": {"": "cpu"}} if quantization_settings(config) else {}),
    )


def _from_dequantized(options: ModelConfig, config: Any, arguments: dict[str, Any]) -> Any:
    empty, tensors = _empty_model(options, config, arguments["dtype"]), PlainTensors(options, config)
    with no_read_ahead():  # or threads would dequantize ahead of the loader, and hold the whole model in fp32
        model, info = type(empty).from_pretrained(
            None, config=empty.config, state_dict=tensors.as_slices(), **arguments
        )
    model.name_or_path = model.config.name_or_path = options.name
    with suppress(OSError):  # the file is optional
        model.generation_config = GenerationConfig.from_pretrained(model_folder(options))
    return model, info


def _require_finite(options: ModelConfig, name: str, weight: Tensor) -> None:
    if not is_finite(weight):
        raise InputError(
            f"The weight {name} of {options.name} holds a NaN or an infinity (read as {weight.dtype}). "
            "Fetch the model again, or set model.name to a checkpoint from before it diverged."
        )


@torch.no_grad()
def _grow_embeddings(model: Any, vocab_size: int) -> None:
    known = model.get_input_embeddings().weight.shape[0]
    if vocab_size <= known:
        return
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    # The mean of the known rows is the same on every rank, and hardly moves the model's predictions.
    for layer in token_layers(model):
        for rows in layer.parameters():
            rows[known:] = rows[:known].float().mean(0)


def _freeze_other_modalities(model: Any, options: ModelConfig) -> None:
    for name, weight in other_modalities(model).items():
        if not (options.train_vision and is_vision(name)):
            weight.requires_grad_(False)
