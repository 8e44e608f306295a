"""Saved LoRA adapters: loading one to run it, or to train it further."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sft_app.config.compose.adapter import adapter_settings, lora_config, rewrites_base
from sft_app.config.model import LoraConfig
from sft_app.errors import InputError
from sft_app.model.parts import base_layer, plain_name, text_only_name
from sft_app.model.weights.bnb import import_bitsandbytes
from sft_app.model.weights.lora import add_lora
from sft_app.model.weights.pickles import require_plain_pickles
from sft_app.model.weights.streaming import is_placeholder

_PREFIX = "base_model.model."
# A weight's layer, and the rest of its name.
_NAME = re.compile(r"(.*?)((?:\.base_layer)*\.(?:lora_.*|token_adapter.*|trainable_tokens_.*|\w+))")
_WHOLE_TABLE = re.compile(r"\b(embed_\w+|\w*embeddings?|wte|lm_head)(\.base_layer)?\.weight$")


class SavedAdapter:
    def __init__(self, folder: str | Path) -> None:
        from peft import load_peft_weights  # slow to import

        self.folder, self._settings = Path(folder).expanduser(), adapter_settings(folder)
        require_plain_pickles(self.folder, "adapter_model.bin", "adapter_model.safetensors")
        try:
            weights = load_peft_weights(str(self.folder), device="cpu")
        except Exception as error:  # peft, safetensors and pickle share no narrower base
            raise InputError(f"The adapter's weights in {folder} cannot be read: {error}") from error
        self.weights: dict[str, Tensor] = {name.removeprefix(_PREFIX): weight for name, weight in weights.items()}
        rows = self._settings.get("trainable_token_indices") or []
        self.token_ids: list[int] = list(next(iter(rows.values())) if isinstance(rows, dict) else rows)
        tables = (weight for name, weight in self.weights.items() if _WHOLE_TABLE.search(name))
        self.whole_rows = max(map(len, tables), default=0)  # of the embeddings or the head, if it stores those
        self.vocabulary_size = max([self.whole_rows, *(token + 1 for token in self.token_ids)])

    def attach(self, model: Any, *, as_named: bool = False) -> None:
        """Adds the adapter in place, through peft. Unless `as_named`, a text-only class's fits the whole model too."""
        from peft import PeftModel, get_peft_model_state_dict

        import_bitsandbytes()
        if not as_named and (self._renamed(model) or {}).keys() - self.weights.keys():
            self.add_to(model, lora_config(self._settings), self.token_ids)
            return
        try:
            adapted = PeftModel.from_pretrained(model, str(self.folder), torch_device="cpu")
        except (RuntimeError, ValueError) as error:
            raise InputError(f"The adapter in {self.folder} does not fit its base model: {error}") from error
        if as_named:  # peft passes over a name that the model lacks
            wanted = {
                name.removeprefix(_PREFIX) for name in get_peft_model_state_dict(adapted, None, "default", False, False)
            }
            if odd := sorted(wanted ^ {name for name in self.weights if "lora_" in name or name in wanted}):
                raise self._unfit(odd[0])

    def add_to(self, model: Any, options: LoraConfig, token_ids: Sequence[int]) -> Any:
        """Adds it for training, on the layers that its weights name, and returns peft's wrapper."""
        from peft import set_peft_model_state_dict

        if (weights := self._renamed(model)) is None:
            modules = _module_names(model)
            raise self._unfit(next(name for name in self.weights if _layer(name) not in modules))
        frozen = {name for name, module in model.named_modules() if _is_frozen(module)}
        adapted = add_lora(model, self._targeting_its_layers(model, options, weights), token_ids, exact=True)
        for name, weight in model.named_parameters():
            if plain_name(name).partition(".lora_")[0].partition(".modules_to_save")[0] in frozen:
                weight.requires_grad_(False)  # in a tower, to which text gives no gradient
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError(f"The adapter in {self.folder} is not on the text model. Merge it, and name the result.")
        if any(weight.is_meta for weight in model.parameters()):
            return adapted
        if self.is_doubled(options):
            weights = self._minus_initial_adapter(model, weights)
        try:
            result: Any = set_peft_model_state_dict(adapted, {_PREFIX + name: value for name, value in weights.items()})
        except (RuntimeError, KeyError) as error:
            raise InputError(f"The adapter in {self.folder} does not fit its base model: {error}") from error
        if odd := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
            raise self._unfit(odd[0])
        return adapted

    def is_doubled(self, options: LoraConfig) -> bool:
        """Whether its rank was doubled, so that one half undoes what its initialization did to the base weights."""
        return rewrites_base(self._settings) and options.rank != self._settings["r"]

    def replaced_weights(self, model: Any) -> set[str]:
        """The names of the base weights that this adapter stores whole, as peft does with grown embeddings."""
        return set(map(plain_name, self._renamed(model) or ())) & set(model.state_dict())

    def _renamed(self, model: Any) -> dict[str, Tensor] | None:
        """The weights under the names of `model`. None if it lacks a layer."""
        modules = _module_names(model)
        if any(_layer(name) not in modules for name in self.weights):
            return None
        return {modules[_layer(name)] + name.removeprefix(_layer(name)): value for name, value in self.weights.items()}

    def _targeting_its_layers(self, model: Any, options: LoraConfig, weights: dict[str, Tensor]) -> LoraConfig:
        from peft.utils.other import get_pattern_key

        layers = {_layer(name) for name in weights if ".lora_" in name}
        patterns = [f".{text_only_name(pattern)}" for pattern in self._settings.get("target_parameters") or ()]
        parameters = [
            name
            for name, _ in model.named_parameters()
            if name.rpartition(".")[0] in layers and f".{text_only_name(name)}".endswith(tuple(patterns))
        ]
        modules, new_names = layers - {name.rpartition(".")[0] for name in parameters}, _module_names(model)
        extra: dict[str, Any] = options.options | {"target_parameters": parameters}
        # A pattern may spell out a name that the layer has only in the adapter.
        renamed = {old: new_names[old] for old in map(_layer, self.weights) if new_names[old] != old}
        for name in parameters:
            owner, _, leaf = name.rpartition(".")
            renamed |= {f"{old}.{leaf}": name for old, new in renamed.items() if new == owner}
        for key in extra.keys() & {"rank_pattern", "alpha_pattern"}:
            found = {new: get_pattern_key(extra[key], old) for old, new in renamed.items()}
            extra[key] = {new: extra[key][match] for new, match in found.items() if match in extra[key]} | extra[key]
        return replace(options, target_modules=sorted(modules), options=extra)

    @torch.no_grad()
    def _minus_initial_adapter(self, model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """PiSSA and OLoRA take B0·A0 out of a base weight. On the unchanged one, the adapter is B·A - B0·A0."""
        import peft

        weights = dict(weights)
        for name in {_layer(name) for name in weights if name.endswith(".lora_A.weight")}:
            layer, (a, b) = model.get_submodule(name), (f"{name}.lora_{part}.weight" for part in "AB")
            first = torch.zeros_like(weights[a]), torch.zeros_like(weights[b])
            base = base_layer(layer)
            if "nf4_shapes" in vars(base):
                raise InputError(f"The adapter in {self.folder} needs its unquantized base weights. Use lora=default.")
            if not is_placeholder(base.weight):  # as it is in an export, which gets these values from its checkpoint
                rank, weight = len(weights[a]), base.weight.T if layer.fan_in_fan_out else base.weight
                alone = nn.Sequential(nn.Linear(weight.shape[1], weight.shape[0], bias=False))
                alone[0].weight = nn.Parameter(weight.float().clone())
                scale = {"r": rank, "lora_alpha": layer.scaling["default"] * rank}
                start = self._settings["init_lora_weights"]
                peft.inject_adapter_in_model(
                    peft.LoraConfig(target_modules=["0"], init_lora_weights=start, **scale), alone
                )
                started: Any = alone[0]
                first = started.lora_A["default"].weight, started.lora_B["default"].weight
            weights[a], weights[b] = torch.cat([weights[a], first[0]]), torch.cat([weights[b], -first[1]], 1)
        return weights

    def _unfit(self, name: str) -> InputError:
        return InputError(f"The adapter in {self.folder} does not fit its base model at {name}. Merge it first.")


def _layer(name: str) -> str:
    match = _NAME.fullmatch(name)
    return match[1] if match else name


def _module_names(model: Any) -> dict[str, str]:
    """Each module's name, by the names that it has in the text-only class, and had in transformers 4."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    earlier = {name.removeprefix("model."): name for name in names} | {text_only_name(name): name for name in names}
    earlier |= {f"language_model.{text_only_name(name)}": name for name in names if "language_model." in name}
    return earlier | {name: name for name in names}


def _is_frozen(module: nn.Module) -> bool:
    weights = list(module.parameters())
    return bool(weights) and not any(weight.requires_grad for weight in weights) and "nf4_shapes" not in vars(module)
