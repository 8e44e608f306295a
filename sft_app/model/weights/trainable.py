"""Which weights a run trains: all, adapters, or what `model.freeze` leaves."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers import PreTrainedModel

from sft_app.config import Config
from sft_app.config.compose.adapter import adapter_settings, rewrites_base
from sft_app.errors import InputError
from sft_app.model.parts import base_layer, plain_name, text_only_name, token_layers
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.lora import add_lora, is_named_by
from sft_app.model.weights.streaming import MatrixSink


@dataclass(frozen=True)
class Vocabulary:
    """What the run's tokenizer asks of the embeddings."""

    size: int = 0
    new_ids: Sequence[int] = ()  # their rows are trained under LoRA too
    pieces: Mapping[int, Sequence[int]] = field(default_factory=dict)  # the tokens that an added one was made of


def trainable_model(
    config: Config,
    vocabulary: Vocabulary,
    compute_dtype: torch.dtype,
    *,
    saved: Collection[str] | None = None,
    empty: bool = False,
    take: MatrixSink | None = None,
) -> PreTrainedModel:
    """Loads the model to train. Trained weights are fp32, and a frozen LoRA base is kept in `compute_dtype`."""

    def adapt(model: Any) -> None:
        if vocabulary.pieces and config.lora.enabled:
            _require_free_rows(model, config.lora.target_modules or ())
        start_added_tokens(model, vocabulary.pieces)
        choose_trained(model, config, vocabulary.new_ids, saved)

    dtype = compute_dtype if config.lora.enabled else torch.float32
    return load_model(config.model, dtype=dtype, vocab_size=vocabulary.size, empty=empty, take=take, adapt=adapt)


def _require_free_rows(model: Any, targets: Collection[str]) -> None:
    """peft cannot train rows of a layer that has an adapter, and rows that are not trained are not saved."""
    ends = token_layers(model)
    for name in (name for name, module in model.named_modules() if module in ends):
        if is_named_by(name, targets):
            raise InputError(
                f"lora.target_modules has {name}, so the rows of model.add_tokens could not be trained there. "
                "Take it out, or train that layer whole with lora.options.modules_to_save."
            )


def choose_trained(model: Any, config: Config, new_ids: Sequence[int], saved: Collection[str] | None) -> Any:
    """Returns peft's wrapper, under LoRA. `saved` names the weights of a checkpoint that has to fit the model."""
    torch.manual_seed(config.seed)
    if config.model.adapter:
        start = SavedAdapter(config.model.adapter)
        if config.model.freeze and start.is_doubled(config.lora):  # no checkpoint would hold the frozen part
            raise InputError(
                "model.freeze does not go with an adapter from PiSSA or OLoRA. Merge it, and name the result."
            )
        adapted = start.add_to(model, config.lora, new_ids)
    else:
        adapted = add_lora(model, config.lora, new_ids, saved) if config.lora.enabled else None
    if config.model.freeze:
        _freeze(model, config.model.freeze, saved or ())
        if new_ids and not all(any(row.requires_grad for row in layer.parameters()) for layer in token_layers(model)):
            raise InputError(
                "model.freeze covers the embeddings or the head, so the new tokens could not be learned. "
                "Leave those out of it."
            )
    return adapted


def reads_base_weights(model: PreTrainedModel, config: Config) -> bool:
    """Whether its trained weights start from the matrices of its layers, as DoRA's and `modules_to_save` do."""
    if config.model.adapter and rewrites_base(adapter_settings(config.model.adapter)):
        return True
    ends = {weight for layer in token_layers(model) for weight in layer.parameters()}
    return any(
        "lora_magnitude" in name or (".modules_to_save." in name and weight.ndim > 1 and weight not in ends)
        for name, weight in model.named_parameters()
    )


@torch.no_grad()
def start_added_tokens(model: Any, pieces: Mapping[int, Sequence[int]]) -> None:
    """Initializes each added token's rows to the mean of the tokens that it used to be split into."""
    for layer in token_layers(model):
        for rows in base_layer(layer).parameters():
            for token, parts in pieces.items():
                rows[token] = rows[list(parts)].float().mean(0)


def _freeze(model: PreTrainedModel, patterns: Sequence[str], saved: Collection[str]) -> None:
    """Freezes what matches `patterns`, except `saved` weights: a resumed run trains those that it began with."""
    # By the full names: the two adapters on a layer's experts have the same plain ones.
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        found = [name for name in named if _matches(plain_name(name), pattern)]
        if not found:
            names = list(map(plain_name, named))
            examples = ", ".join(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))
            raise InputError(f"model.freeze has {pattern}, which matches no weight. Their names are like: {examples}.")
        for name in found:
            if name not in saved and text_only_name(name) not in saved:
                named[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in named.values()):
        raise InputError("model.freeze leaves nothing to train. Take a pattern out of it.")


def _matches(name: str, pattern: str) -> bool:
    names = (name, text_only_name(name))
    return any(fnmatchcase(name, pattern) or fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
