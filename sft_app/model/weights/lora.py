"""LoRA, through peft."""

import dataclasses
import difflib
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from sft_app.config.model import LoraConfig
from sft_app.errors import InputError
from sft_app.model.parts import ROUTER_NAMES, plain_name, text_only_name, token_layers
from sft_app.model.traits import is_fused_experts
from sft_app.model.weights import nf4
from sft_app.model.weights.bnb import import_bitsandbytes
from sft_app.model.weights.experts import expert_blocks

if TYPE_CHECKING:
    from peft import PeftModel

_DEDICATED_KEYS = {
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "target_modules": "lora.target_modules",
    "trainable_token_indices": "model.add_tokens",
}
# Others, such as PiSSA's, rewrite the base weights or need data, and a checkpoint holds neither.
_INITIALIZATIONS = (True, False, "gaussian", "orthogonal")
_NEED_MORE_THAN_WEIGHTS = ("alora_invocation_tokens", "layer_replication", "arrow_config")
# peft refuses these layers of these models.
_MAMBA_TYPES, _MAMBA_LAYERS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), ("out_proj",)
_NEVER_CALLED = "dt_proj"  # Mamba reads this layer's weight, and so would skip its adapter


def add_lora(
    model: PreTrainedModel,
    options: LoraConfig,
    token_ids: Sequence[int] = (),
    saved: Collection[str] | None = None,
    *,
    exact: bool = False,
) -> "PeftModel":
    """Freezes `model` and injects fp32 adapters in place. The wrapper is needed only to save them.

    The rows of `token_ids` are trained too. `saved` names a checkpoint's weights, whose targets outrank the defaults.
    With `exact`, the adapters are on what `options` names, and nothing is added or left out.
    """
    import peft  # slow to import, and most runs do without

    import_bitsandbytes()
    extra, targets = dict(options.options), options.target_modules or ()
    _check_options(extra, {spec.name for spec in dataclasses.fields(peft.LoraConfig)})
    whole = as_list(extra.get("modules_to_save"))
    _refuse_unmatched("lora.options.modules_to_save", whole, [name for name, _ in model.named_modules()])
    for name, _ in model.named_parameters():
        if name.endswith(nf4.SUFFIX) and any(f".{layer}." in f".{name}" for layer in whole):
            raise InputError(f"lora.options.modules_to_save covers the quantized {name}. Leave that layer out.")
    if any(_NEVER_CALLED in target for target in targets) and saved is None and not exact:
        raise InputError(f"lora.target_modules names {_NEVER_CALLED}, whose adapter would never be called. Remove it.")
    if extra.get("use_dora"):  # it starts from the norms of the weights
        nf4.compute_from_codes(model, experts=False)
    for name, module in model.named_modules():
        if _only_looks_linear(name, module) and is_named_by(name, targets):
            raise InputError(f"lora.target_modules covers {name}, which peft cannot adapt. Remove it.")
    experts = [] if exact else _expert_weights(model, options, saved)
    left_out = [] if exact else _left_out(model, options, saved)
    arguments: dict[str, Any] = extra | {
        "task_type": "CAUSAL_LM",
        "r": options.rank,
        "lora_alpha": options.alpha,
        "lora_dropout": options.dropout,
        "target_modules": options.target_modules if exact else options.target_modules or "all-linear",
        "target_parameters": [*as_list(extra.get("target_parameters")), *experts] or None,
        "exclude_modules": [*as_list(extra.get("exclude_modules")), *left_out] or None,
        "modules_to_save": whole or None,
        "trainable_token_indices": _token_rows(model, token_ids, [*whole, *targets]),
    }
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if _is_matrix_layer(module)}
    try:
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**arguments))
    except (ValueError, TypeError) as error:
        if "ParamWrapper" in str(error) and (key := not_for_experts(options)):
            raise experts_refuse(key) from error
        raise InputError(
            f"LoRA cannot be added to this model: {str(error).splitlines()[0]}\n"
            f"Choose lora.target_modules among [{','.join(sorted(names))}]{', check lora.options' * bool(extra)}, "
            "or use lora=none."
        ) from error
    assert isinstance(wrapped, peft.PeftModel)
    tuner: Any = wrapped.base_model
    adapted = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    only_fused = (UNFUSED.keys() & set(targets)) - {name.rpartition(".")[2] for name in adapted}
    if only_fused and (key := not_for_experts(options)) and any(expert_blocks(model)):
        raise experts_refuse(key)
    _refuse_unmatched("lora.target_modules", [name for name in targets if not (experts and name in UNFUSED)], adapted)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return wrapped


def is_named_by(name: str, targets: Collection[str]) -> bool:
    """Whether one of `targets` is the end of a module's dotted name, which is how peft matches them."""
    return any(f".{name}".endswith(f".{target}") for target in targets)


def as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _check_options(options: dict[str, Any], known: set[str]) -> None:
    for key, value in options.items():
        if key in _DEDICATED_KEYS:
            raise InputError(f"lora.options.{key} has a key of its own. Set {_DEDICATED_KEYS[key]}.")
        if key not in known:
            close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(key, known, n=1))
            raise InputError(f"lora.options.{key} is not an argument of peft's LoraConfig.{close}")
        if key in _NEED_MORE_THAN_WEIGHTS or (key == "init_lora_weights" and value not in _INITIALIZATIONS):
            raise InputError(
                f"lora.options.{key}={value} needs more than adapters on the unchanged base model, "
                "which is all that a checkpoint holds. Leave it out."
            )


# The fused weights that the layers of one expert are part of.
UNFUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}


def _expert_weights(model: PreTrainedModel, options: LoraConfig, saved: Collection[str] | None) -> list[str]:
    """The fused experts' weights to adapt. peft finds them only in families that store a layer for each expert."""
    blocks = {name: module for name, module in model.named_modules() if is_fused_experts(module)}
    # A run that began with no adapters on its experts goes on so. Those of frozen layers are never saved.
    owners = {text_only_name(plain_name(name)).partition(".lora_")[0] for name in saved or ()}
    if saved is not None and owners.isdisjoint(map(text_only_name, blocks)):
        return []
    if not_for_experts(options):
        return []
    wanted = {spelling for name in options.target_modules or () for spelling in (name, UNFUSED.get(name))}
    found = {
        f"{block.rpartition('.')[2]}.{name}"
        for block, module in blocks.items()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and weight.requires_grad and (name in wanted or not wanted)
    }
    return sorted(found)


def not_for_experts(options: LoraConfig) -> str | None:
    """The key of a setting that peft lacks for fused weights."""
    keys = ["lora.dropout"] * bool(options.dropout)
    keys += [f"lora.options.{key}" for key in ("use_dora", "lora_bias") if options.options.get(key)]
    keys += ["lora.options.layers_to_transform"] * (options.options.get("layers_to_transform") is not None)
    return next(iter(keys), None)


def experts_refuse(key: str) -> InputError:
    return InputError(
        f"peft cannot apply {key} to this model's fused experts. Leave it out, or name only the attention's layers "
        "in lora.target_modules, such as [q_proj,k_proj,v_proj,o_proj]."
    )


def _left_out(model: PreTrainedModel, options: LoraConfig, saved: Collection[str] | None) -> list[str]:
    names = _frozen_layers(model)
    if not options.target_modules:
        names += [name for name, module in model.named_modules() if _only_looks_linear(name, module)]
        names += _MAMBA_LAYERS if model.config.model_type in _MAMBA_TYPES else ()
        has_layer = any(name.endswith(_NEVER_CALLED) for name, _ in model.named_modules())
        names += [_NEVER_CALLED] * (has_layer and not any(_NEVER_CALLED in name for name in saved or ()))
    return names


def _only_looks_linear(name: str, module: torch.nn.Module) -> bool:
    """Whether it is a router that also returns its choice, or a grouped product. peft mistakes both for Linear."""
    if not isinstance(module, torch.nn.Linear) or type(module).forward is torch.nn.Linear.forward:
        return False
    return name.rpartition(".")[2] in ROUTER_NAMES or "Grouped" in type(module).__name__


def _token_rows(model: Any, token_ids: Sequence[int], trained: Sequence[str]) -> dict[str, list[int]] | None:
    """A new token starts untrained. Its rows are trained in the embeddings and the head, unless those are anyway."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = token_layers(model)
    names = {module: name for name, module in model.named_modules() if module in layers}
    left = [module for module, name in names.items() if not is_named_by(name, trained)]
    if head is not None and head.weight is embeddings.weight:  # peft gives a tied head the embeddings' rows
        tied = (head,) if head in left and embeddings in left else (head, embeddings)
        left = [module for module in left if module not in tied]
    return {names[module]: list(token_ids) for module in left} if token_ids and left else None


def _frozen_layers(model: PreTrainedModel) -> list[str]:
    """The names of the frozen layers, such as a vision tower's, to which text gives no gradient."""
    layers = ((name, module) for name, module in model.named_modules() if _is_matrix_layer(module))
    return [name for name, module in layers if not _is_trained(module)]


def _is_trained(module: torch.nn.Module) -> bool:
    return "nf4_shapes" in vars(module) or any(weight.requires_grad for weight in module.parameters())


def _is_matrix_layer(module: torch.nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False, remove_duplicate=False)).get("weight")
    return "nf4_shapes" in vars(module) if weight is None else weight.ndim == 2


def _refuse_unmatched(key: str, targets: Sequence[str], adapted: Sequence[str]) -> None:
    """peft is content when any one name matches, which would hide a misspelt one."""
    for target in targets:
        if not any(is_named_by(name, [target]) for name in adapted):
            raise InputError(f"{key} names {target}, which this model does not have. Remove it.")
