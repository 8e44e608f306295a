"""A model's tensors and those on disk have other names and shapes in many families. transformers knows the rules."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from sft_app.internals.transformers import weight_conversions


class StoredNames:
    """Maps between both names. `model` has no adapters yet, and `from_pretrained` read it from the tensors `stored`."""

    def __init__(self, model: Any, stored: Iterable[str]) -> None:
        self._model, state, prefix = model, model.state_dict(), model.base_model_prefix
        rules = weight_conversions(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        targets = {pattern: rule.target_patterns for rule in converters for pattern in rule.source_patterns}
        # For each stored tensor, the model's tensors that come from it: none for a draft layer.
        self.loaded_into: dict[str, set[str]] = {}
        self._renamed: dict[str, str] = {}  # by the model's name, where only the name differs
        for key in stored:
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state:
                name, pattern = rename_source_key(key, [], [], prefix, state)
            names = [name.replace(targets[pattern][0], target) for target in targets[pattern]] if pattern else [name]
            self.loaded_into[key] = state.keys() & names
            if name in state and not pattern:
                self._renamed[name] = key

    def as_stored(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Converts `state` to the stored form. Tensors that are stored as one, as q, k and v may be, come together."""
        result = {self._renamed[name]: tensor for name, tensor in state.items() if name in self._renamed}
        others = {name: tensor for name, tensor in state.items() if name not in self._renamed}
        prefix = f"{self._model.base_model_prefix}."
        for key, tensor in revert_weight_conversion(self._model, others).items():
            spellings = (key, key.removeprefix(prefix), prefix + key)
            result[next(filter(self.loaded_into.__contains__, spellings), key)] = tensor
        return result
