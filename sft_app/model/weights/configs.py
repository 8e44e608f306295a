"""A model's config, with the user's overrides, and what it rules out before any weight is read."""

import copy
import difflib
from collections.abc import Collection
from typing import Any, cast

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_rope_utils import RopeParameters

from sft_app.config.compose.values import merged
from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.hub.models import cached_arguments
from sft_app.model.attention.backends import AttentionNeeds, choose_backend
from sft_app.model.traits import max_positions, rope_variants
from sft_app.model.weights.quantized import NF4, is_dequantized, quantization_label
from sft_app.notices import Notice, warning

_ROPE_KEYS = {*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate"}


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
    if quantization_label(config) == NF4 and not options.quantize:
        raise InputError(f"{options.name} is quantized, so only adapters can be trained on it. Add lora=qlora.")
    return _overridden(config, options.config) if options.config else config


def _overridden(config: Any, overrides: dict[str, Any]) -> Any:
    """Builds the config again, so that it checks the new values and derives others from them."""
    values = merged(config.to_dict(), _changes(config, overrides, "model.config"))
    try:
        changed = type(config).from_dict(values)
    except Exception as error:  # each family validates differently
        raise InputError(f"model.config does not suit this model: {' '.join(str(error).split())[:400]}") from error
    changed.name_or_path = config.name_or_path
    return changed


def _changes(config: Any, overrides: dict[str, Any], prefix: str) -> dict[str, Any]:
    """`overrides` as the config stores them. On a multimodal model, a key of its text model needs no prefix."""
    known, changes = config.to_dict(), dict[str, Any]()
    text = next((name for name in config.sub_configs if getattr(config, name) is config.get_text_config()), None)
    for key, value in overrides.items():
        name = config.attribute_map.get(key, key)
        if key in ("rope_theta", "rope_scaling"):  # as model cards spell them
            name, value = "rope_parameters", {key: value} if key == "rope_theta" else value
        if name not in known and text:
            name, value = text, {key: value}
        _require_known(f"{prefix}.{key}", name, known)
        if name in config.sub_configs and isinstance(value, dict):
            value = _changes(getattr(config, name), value, f"{prefix}.{name}")
        elif name == "rope_parameters" and isinstance(value, dict):
            value = _rope_changes(known[name] or {}, value, f"{prefix}.{key}")
        changes = merged(changes, {name: value})
    return changes


def _rope_changes(current: dict[str, Any], given: dict[str, Any], prefix: str) -> dict[str, Any]:
    by_layer = {name: entry for name, entry in current.items() if isinstance(entry, dict)}
    changes = {"rope_type" if name == "type" else name: value for name, value in given.items()}
    for name, value in changes.items():
        _require_known(f"{prefix}.{name}", name, by_layer or {*_ROPE_KEYS, *current})
        if by_layer:
            changes[name] = _rope_changes(by_layer[name], value, f"{prefix}.{name}")
    if "factor" in changes and (current | changes).get("rope_type", "default") == "default":
        raise InputError(f"{prefix}.factor has no effect on plain RoPE. Set {prefix}.rope_type too, such as to yarn.")
    return changes


def _require_known(key: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=3) or sorted(known)[:12]
        raise InputError(f"{key} is not in this model's config. It has keys such as: {', '.join(close)}.")


def auto_class(config: Any) -> Any:
    """The class that loads the model as published. AutoModelForCausalLM leaves out some families' towers."""
    kind, causal_types = type(config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    causal: Any = causal_types.get(kind, None)
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        is_whole = causal and (causal.config_class is kind or causal.__name__ in (config.architectures or ()))
        return AutoModelForCausalLM if is_whole else AutoModelForImageTextToText
    if causal or "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return AutoModelForCausalLM
    raise InputError(f"A {config.model_type} model is not a causal language model. Set model.name to one that is.")


def base_dtype(config: Any) -> torch.dtype:
    """The dtype of the checkpoint's weights. A dequantized checkpoint is exported in bf16."""
    if is_dequantized(config):
        return torch.bfloat16
    return cast(torch.dtype, config.dtype or config.get_text_config().dtype or torch.float32)


def without_quantization(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def check_before_loading(
    model: ModelConfig, hf_config: Any, *, longest: int, device_type: str, precision: str
) -> list[Notice]:
    """Refuses what the config alone shows to be impossible, and returns warnings."""
    config = hf_config.get_text_config()
    choose_backend(model.attention, AttentionNeeds.of(config, model.dropout), device_type, precision)
    if (context := max_positions(config)) is None or longest <= context:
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
