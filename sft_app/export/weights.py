"""Writes the base model with its trained tensors replaced, a layer at a time, so that it need not fit in memory."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sft_app.checkpoint.checkpoints import Checkpoint
from sft_app.checkpoint.tensor_files import load_some_tensors, require_all_weights_used, saved_weights
from sft_app.config import Config
from sft_app.console import slow_progress
from sft_app.errors import RunError
from sft_app.export.tensor_check import Written, sampled
from sft_app.export.weight_files import WeightFiles
from sft_app.model.parts import base_layer, decoder_layers, plain_name, token_layers
from sft_app.model.traits import setting
from sft_app.model.weights import nf4
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.configs import base_dtype, load_model_config
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.lora import as_list
from sft_app.model.weights.quantized import PlainTensors
from sft_app.model.weights.stored_names import StoredNames
from sft_app.model.weights.streaming import is_finite, is_placeholder, placeholder
from sft_app.model.weights.trainable import choose_trained

_ADAPTER_TENSOR = re.compile(r"\.(lora_|trainable_tokens_|original_module\.)")
_LAYER = re.compile(r"(?!mtp)\D*\.(\d+)\.")
_COPY, _MAGNITUDE = ".modules_to_save.default", ".lora_magnitude_vector.default.weight"


class TrainedWeights:
    """Loads a checkpoint into a `model` whose matrices are placeholders: adapters at once, the rest in `write`."""

    def __init__(self, model: Any, config: Config, checkpoint: Checkpoint) -> None:
        self._model, self._config, self._checkpoint = model, config, checkpoint
        self._base = PlainTensors(config.model, load_model_config(config.model))
        self._names = StoredNames(model, self._base)
        self._base.leave_out(self._cut_layers())
        self._ends = model.get_input_embeddings(), model.get_output_embeddings()  # the embeddings and the head
        from_adapter = SavedAdapter(config.model.adapter).replaced_weights(model) if config.model.adapter else set()
        saved_modules = [f".{name}." for name in as_list(config.lora.options.get("modules_to_save"))]
        self.adapter_brings_weights = any(
            name.endswith(".weight") and not any(part in f".{name}" for part in saved_modules) for name in from_adapter
        )
        self._changed = from_adapter | self._changed_before_training()
        self.adapted = choose_trained(model, config, checkpoint.new_token_ids, saved_weights(checkpoint.folder))
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        require_all_weights_used(checkpoint.folder, list(trained))
        if self.adapted:
            if not config.model.adapter:  # a saved adapter has already supplied them
                self._restore_frozen_adapters()
            self._load({name: weight for name, weight in trained.items() if not is_placeholder(weight)})

    def _cut_layers(self) -> list[str]:
        """The base's tensors in the layers that `model.config` removes. A server would refuse them."""
        configs = (self._model.config, load_model_config(replace(self._config.model, config={})))
        cut = range(*(setting(config.get_text_config(), "num_hidden_layers", default=0) for config in configs))
        unused = (key for key, names in self._names.loaded_into.items() if not names)
        return [key for key in unused if (number := _LAYER.match(key)) and int(number[1]) in cut]

    def _changed_before_training(self) -> set[str]:
        """The names of grown embeddings, and of the weights that QLoRA quantized."""
        model, options = self._model, self._config.model
        rows = load_model_config(options).get_text_config().vocab_size
        grown = {weight for layer in token_layers(model) for weight in layer.parameters() if len(weight) > rows}
        names = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight in grown}
        if options.quantize:
            codes = load_model(options, dtype=torch.float32, empty=True).state_dict()
            names |= {name.removesuffix(nf4.SUFFIX) for name in codes if name.endswith(nf4.SUFFIX)}
        return names

    @torch.no_grad()
    def _restore_frozen_adapters(self) -> None:
        """Initializes frozen DoRA magnitudes and `modules_to_save` copies, which a checkpoint does not hold.

        peft derives them from the base weights, which were placeholders when it created them.
        """
        frozen = {name: weight for name, weight in self._model.named_parameters() if not weight.requires_grad}
        copies = {name.replace(_COPY, ""): weight for name, weight in frozen.items() if _COPY in name}
        layers = [name.removesuffix(_MAGNITUDE) for name in frozen if name.endswith(_MAGNITUDE)]
        doras = {f"{plain_name(name)}.weight": self._model.get_submodule(name) for name in layers}

        def take(name: str, value: Tensor) -> None:
            if name in copies:
                copies[name].data = value
            if dora := doras.get(plain := name.removesuffix(nf4.SUFFIX)):
                shape = base_layer(dora).weight.shape
                _start_magnitude(dora, value if plain == name else nf4.dequantize(value, shape, torch.float32))

        if copies or doras:
            load_model(self._config.model, dtype=torch.float32, take=take)

    @torch.no_grad()
    def write(self, folder: Path, dtype: torch.dtype | None, *, in_fp32: bool = False) -> Written:
        """Writes the weights. Each keeps its dtype, unless `dtype` is given or `in_fp32` widens the trained ones."""
        base, touched = self._base, self._possibly_changed()
        main_dtype = dtype or base_dtype(load_model_config(self._config.model))
        written = Written(base, dtype, main_dtype, coarsest=main_dtype if dtype or base.dequantized else torch.float32)
        replaced = {key for key, names in self._names.loaded_into.items() if names & touched}
        needed = touched.union(*(self._names.loaded_into[key] for key in replaced))
        width = 4 if in_fp32 else main_dtype.itemsize
        files = WeightFiles(folder, sum(weight.numel() for weight in self._model.parameters()) * width)

        def add(state: dict[str, Tensor]) -> None:
            for key, tensor in self._names.as_stored({k: v for k, v in state.items() if k in needed}).items():
                if key in replaced or key not in base:
                    before = written.untrained(key) if key in base else tensor.new_empty(0, dtype=main_dtype)
                    written.trained[key] = sampled(tensor, before.numel())
                    self._require_finite(key, tensor := tensor.to(torch.float32 if in_fp32 else before.dtype))
                    written.coarsest = max(written.coarsest, tensor.dtype, key=lambda kind: torch.finfo(kind).eps)
                    files.add(key, tensor)

        self._write_layers(add)
        self._write_outside_layers(add)
        if lost := sorted(replaced - written.trained.keys()):
            raise RunError(
                f"Nothing was exported: transformers cannot store this model's {lost[0]} as its base has it."
            )
        for key in base:
            if key not in replaced:
                files.add(key, written.untrained(key))
        files.close()
        return written

    def _possibly_changed(self) -> set[str]:
        """The model's tensors that may differ from the base's, by their names without adapters."""
        named = self._model.named_parameters(remove_duplicate=False)
        names = {name for name, weight in named if weight.requires_grad or _COPY in name}
        names = {plain_name(name).replace(_COPY, "") for name in names if not _ADAPTER_TENSOR.search(name)}
        for name, module in self._model.named_modules():
            if "merged_adapters" in vars(module):
                has_bias = any(getattr(module, "lora_bias", {}).values())
                leaves = [getattr(module, "parameter_name", "weight"), *["bias"] * has_bias]
                names |= {f"{plain_name(name)}.{leaf}" for leaf in leaves}
        names |= self._changed
        # Either of two tied layers may be the one that is stored.
        ends = {f"{plain_name(name)}.weight" for name, module in self._model.named_modules() if module in self._ends}
        is_tied = self._ends[1] is not None and self._ends[0].weight is self._ends[1].weight
        return names | ends if is_tied and names & ends else names

    def _write_layers(self, add: Callable[[dict[str, Tensor]], None]) -> None:
        model, layers, progress = self._model, decoder_layers(self._model), slow_progress()
        names = {module: name for name, module in model.named_modules()}
        waiting = {
            layer: {
                plain_name(name): weight
                for name, weight in layer.named_parameters(names[layer])
                if is_placeholder(weight) and not weight.requires_grad
            }
            for layer in layers
        }
        owners = {name: layer for layer, weights in waiting.items() for name in weights}

        def finish(layer: nn.Module) -> None:
            weights = dict(layer.named_parameters(names[layer]))
            trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
            self._load({name: weight for name, weight in trained.items() if is_placeholder(weight) or not self.adapted})
            add(self._merged(list(layer.modules()), layer.state_dict(prefix=f"{names[layer]}.")))
            for weight in streamed.intersection(weights.values()):
                weight.data = placeholder(weight.shape, weight.dtype)
            del waiting[layer]
            progress("Exporting", len(layers) - len(waiting), len(layers))

        def take(name: str, value: Tensor) -> None:
            if layer := owners.get(plain := name.removesuffix(nf4.SUFFIX)):
                weight = waiting[layer].pop(plain)
                # The adapters were trained against the quantized weights, and make up for their error.
                weight.data = value if plain == name else nf4.dequantize(value, weight.shape, torch.float32)
                if not waiting[layer]:
                    finish(layer)

        streamed = set(filter(is_placeholder, model.parameters()))
        for layer in [layer for layer, weights in waiting.items() if not weights]:
            finish(layer)
        if waiting:
            load_model(self._config.model, dtype=torch.float32, take=take)
        assert not waiting

    def _write_outside_layers(self, add: Callable[[dict[str, Tensor]], None]) -> None:
        """Writes the embeddings, the head and the other non-layer weights. An adapter may untie the first two."""
        model, (embeddings, head), layers = self._model, self._ends, decoder_layers(self._model)
        prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
        is_tied = head is not None and head.weight is embeddings.weight
        if is_tied and self.adapted:
            head.weight = nn.Parameter(head.weight.clone())
        elif not self.adapted:
            outside = ((name, weight) for name, weight in model.named_parameters() if not name.startswith(prefixes))
            self._load({name: weight for name, weight in outside if weight.requires_grad})
        modules = [module for name, module in model.named_modules() if not f"{name}.".startswith(prefixes)]
        state = self._merged(modules, {k: v for k, v in model.state_dict().items() if not k.startswith(prefixes)})
        stored = set[str]().union(*self._names.loaded_into.values())
        names = {base_layer(module): plain_name(name) for name, module in model.named_modules()}
        ends = [f"{names[layer]}.weight" for layer in self._ends if is_tied]
        if is_tied and not torch.equal(state[ends[0]].float(), state[ends[1]].float()):
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            stored |= {*ends}
        add({name: tensor for name, tensor in state.items() if name in stored})

    def _load(self, weights: dict[str, nn.Parameter]) -> None:
        """Loads these weights from the checkpoint in fp32, as they were trained."""
        for weight in weights.values():
            weight.data = torch.empty(weight.shape, dtype=torch.float32)
        if tensors := {f"model.{name}": weight.detach() for name, weight in weights.items()}:
            load_some_tensors(tensors, self._checkpoint.folder)
        for name, weight in weights.items():
            self._require_finite(name, weight)

    def _merged(self, modules: list[nn.Module], state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Merges the adapters among `modules`, and returns `state` under the base model's names."""
        adapters: list[Any] = [module for module in modules if "merged_adapters" in vars(module)]
        for adapter in adapters:
            adapter.float().merge()  # rounding comes once, after the sum
        current = dict(self._model.named_parameters(remove_duplicate=False)) if adapters else {}
        return {
            plain_name(name).replace(_COPY, ""): current.get(name, tensor).detach()
            for name, tensor in state.items()
            if not _ADAPTER_TENSOR.search(name)
        }

    def _require_finite(self, name: str, weight: Tensor) -> None:
        if not is_finite(weight):
            fix = "If only fp16 overflows, set export.dtype=bfloat16. " * (weight.dtype == torch.float16)
            raise RunError(
                f"Nothing was exported: at step {self._checkpoint.state.step}, {name} holds a NaN or an infinity. "
                f"{fix}Export an earlier checkpoint, or train with a lower optimizer.lr."
            )


def _start_magnitude(dora: Any, weight: Tensor) -> None:
    """Initializes DoRA's magnitude as peft does. The adapter must still have its initial values."""
    magnitude = dora.lora_magnitude_vector["default"]
    update = dora.lora_B["default"].weight.float() @ dora.lora_A["default"].weight.float()
    magnitude.weight.data = magnitude.get_weight_norm(weight, update, dora.scaling["default"])
