"""Configs and weights from the Hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_layers import GradientCheckpointingLayer

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.hub.models import cached_arguments
from sft_app.model.attention.backends import AttentionNeeds, choose_backend
from sft_app.model.dropout import set_dropout
from sft_app.model.traits import rope_variants, setting
from sft_app.notices import Notice, warning


def load_model_config(options: ModelConfig) -> Any:
    try:
        config = AutoConfig.from_pretrained(
            options.name, trust_remote_code=options.trust_remote_code, **cached_arguments(options)
        )
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{options.name} needs to run its own Python code. If you trust it, add model.trust_remote_code=true."
            ) from error
        raise InputError(
            f"model.name={options.name} could not be read: {str(error).splitlines()[0]}\n"
            "Give a Hub id or a folder with a config.json."
        ) from error
    auto_class(config)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{options.name} is quantized, and cannot be trained. Use its unquantized checkpoint.")
    return config


def auto_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in (
        getattr(config, "auto_map", None) or {}
    ):
        return AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText
    raise InputError(f"A {config.model_type} model is not a causal language model. Set model.name to one that is.")


def base_dtype(config: Any) -> torch.dtype:
    return cast(torch.dtype, config.dtype or config.get_text_config().dtype or torch.float32)


def check_before_loading(
    model: ModelConfig, hf_config: Any, *, longest: int, device_type: str, precision: str
) -> list[Notice]:
    """Refuse what the config alone shows to be impossible, and return warnings."""
    config = hf_config.get_text_config()
    choose_backend(model.attention, AttentionNeeds.of(config, model.dropout), device_type, precision)
    context = setting(config, "max_position_embeddings", "max_seq_len", default=0)
    if context <= 0 or longest <= context:
        return []
    problem = f"The longest sample has {longest} tokens, and {model.name} has a context of {context}"
    fix = f"Set data.max_length={context}."
    kinds = [rope.get("rope_type", "") for rope in rope_variants(config)]
    if not kinds:
        raise InputError(f"{problem}, with no position embeddings beyond it. {fix}")
    if any("dynamic" in kind for kind in kinds):
        raise InputError(f"{problem}. Beyond it, dynamic RoPE makes a sample depend on the ones before it. {fix}")
    text = f"{problem}. RoPE reaches further, but the model was not trained there. To stay within it: {fix}"
    return [warning("beyond_context", text)]


def load_model(
    options: ModelConfig, *, dtype: torch.dtype, vocab_size: int | None = None, empty: bool = False
) -> PreTrainedModel:
    """On the CPU. With `empty`, the parameters are on the meta device and only the buffers are real."""
    config = load_model_config(options)
    with init_empty_weights(include_buffers=False) if empty else nullcontext():
        try:
            model = _from_config(options, config, dtype) if empty else _read_weights(options, config, dtype)
        except AssertionError as error:  # torch's, as for a pad_token_id beyond vocab_size
            raise InputError(
                f"{options.name} cannot be built from its config.json: {error}. Check vocab_size and the other sizes."
            ) from error
        _grow_embeddings(model, vocab_size or 0)
    if empty:
        model.tie_weights()
    if options.dropout is not None:
        set_dropout(model, options.dropout)
    _freeze_other_modalities(model)
    if not empty:
        _require_finite_weights(options, model)
    return cast(PreTrainedModel, model)


def _from_config(options: ModelConfig, config: Any, dtype: torch.dtype) -> Any:
    kind = auto_class(config)
    own_class = (getattr(config, "auto_map", None) or {}).get(kind.__name__)
    if options.trust_remote_code and own_class and (cached := cached_arguments(options)):
        # `from_config` takes no revision, and would run whatever code the Hub's main branch has now.
        remote: Any = get_class_from_dynamic_module(own_class, options.name, **cached)
        return remote._from_config(config, dtype=dtype)
    return kind.from_config(config, dtype=dtype, trust_remote_code=options.trust_remote_code)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Those of transformers. The caller's setting is restored."""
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
    try:
        model, info = auto_class(config).from_pretrained(
            options.name,
            trust_remote_code=options.trust_remote_code,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed, and can be named below
            use_kernels=False,  # or, on a GPU, transformers fetches code from the Hub and runs it in place of layers
            adapter_kwargs={"local_files_only": True},  # the search for an adapter's config has its own setting
            **cached_arguments(options, weights=True),
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights of {options.name} could not be read: {error}\nFetch them again.") from error
    if mismatched := sorted(info["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        size = setting(config.get_text_config(), "vocab_size")
        setting_name = f"vocab_size ({size})" if wanted[:1] == (size,) != stored[:1] else "the sizes"
        raise InputError(
            f"The config.json of {options.name} does not match its weights: {name} has shape {tuple(stored)}, and the "
            f"config asks for {tuple(wanted)} ({len(mismatched)} in all). Correct {setting_name} in config.json."
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(
            f"{options.name} has no weights for {', '.join(missing[:3])} ({len(missing)} in all), which would start "
            "at random. Set model.name to a complete causal language model."
        )
    return model


def _require_finite_weights(options: ModelConfig, model: nn.Module) -> None:
    """Of the text model. The extremes show a NaN too, in one pass and with no tensor of the weight's size."""
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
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
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for rows in layer.parameters():
            rows[known:] = rows[:known].float().mean(0)


def _text_model(model: Any) -> nn.Module:
    return cast(nn.Module, model if model.config.get_text_config() is model.config else model.get_decoder())


def _freeze_other_modalities(model: Any) -> None:
    """A vision or audio tower gets no gradient from text, and DDP would wait for one."""
    parts = (_text_model(model), model.get_input_embeddings(), model.get_output_embeddings())
    text = {id(weight) for part in parts if part is not None for weight in part.parameters()}
    for weight in model.parameters():
        if id(weight) not in text:
            weight.requires_grad_(False)


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    body = _text_model(model)
    layers: list[nn.Module] = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
    stacks = [list(module) for module in body.modules() if isinstance(module, nn.ModuleList)]
    return layers or max(stacks, key=len, default=[])
