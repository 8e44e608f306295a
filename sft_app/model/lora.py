"""LoRA, through peft."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from transformers import PreTrainedModel

from sft_app.config.model import LoraConfig
from sft_app.errors import InputError

if TYPE_CHECKING:
    from peft import PeftModel


def add_lora(model: PreTrainedModel, options: LoraConfig, new_token_ids: Sequence[int] = ()) -> "PeftModel":
    """Freeze `model` and inject fp32 adapters in place. The wrapper is needed only to save or merge them."""
    import peft  # slow to import, and most runs do without

    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.rank,
        lora_alpha=options.alpha,  # type: ignore[arg-type]
        lora_dropout=options.dropout,
        target_modules=options.target_modules or "all-linear",
        exclude_modules=_frozen_layers(model) or None,
        trainable_token_indices=_token_rows(model, new_token_ids),
    )
    try:
        wrapped = peft.get_peft_model(model, settings)
    except ValueError as error:
        names = {name.rpartition(".")[2] for name, module in model.named_modules() if _is_matrix_layer(module)}
        raise InputError(
            f"LoRA cannot be added to this model: {str(error).splitlines()[0]}\n"
            f"Choose lora.target_modules among [{','.join(sorted(names))}], or use lora=none."
        ) from error
    assert isinstance(wrapped, peft.PeftModel)
    _refuse_unmatched(options.target_modules or (), cast(list[str], wrapped.base_model.targeted_module_names))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return wrapped


def _token_rows(model: PreTrainedModel, token_ids: Sequence[int]) -> dict[str, list[int]] | None:
    """A new token starts untrained, and no adapter reaches its rows in the embeddings and the head."""
    if not token_ids:
        return None
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]
    return {name: list(token_ids) for name, module in model.named_modules() if module in layers}


def _frozen_layers(model: PreTrainedModel) -> list[str]:
    """Such as a vision tower, which text gives no gradient."""
    layers = ((name, module) for name, module in model.named_modules() if _is_matrix_layer(module))
    return [name for name, module in layers if not any(weight.requires_grad for weight in module.parameters())]


def _is_matrix_layer(module: torch.nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, torch.Tensor) and weight.ndim == 2


def _refuse_unmatched(targets: Sequence[str], adapted: Sequence[str]) -> None:
    """peft is content when any one name matches, which would hide a misspelt one."""
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in adapted):
            raise InputError(f"lora.target_modules names {target}, which this model does not have. Remove it.")
