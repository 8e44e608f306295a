"""Writes a checkpoint's model a layer at a time, with its adapters merged, so that the whole never has to fit."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from sft_app.checkpoint.checkpoints import Checkpoint
from sft_app.checkpoint.tensor_files import load_some_tensors, require_places, saved_weights
from sft_app.config import Config
from sft_app.console import slow_progress
from sft_app.errors import RunError
from sft_app.model.parts import base_layer, decoder_layers, plain_name
from sft_app.model.weights import nf4
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.streaming import hollow, is_finite, is_hollow
from sft_app.model.weights.trainable import choose_trained

# A model up to this size is one file. A larger one has about 16, so that a file is a small part of it.
ONE_FILE_BYTES = 2**30
_FILES, _LARGEST_FILE = 16, 2**32
_WEIGHTS = "model.safetensors"
_OF_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_|original_module\.)")
_COPY, _MAGNITUDE = ".modules_to_save.default", ".lora_magnitude_vector.default.weight"


class TrainedWeights:
    """`model` is hollow. It gets the checkpoint's adapters at once, and its layers' matrices only in `write`."""

    def __init__(self, model: Any, config: Config, checkpoint: Checkpoint) -> None:
        self._model, self._config, self._checkpoint = model, config, checkpoint
        self._dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        self._ends = model.get_input_embeddings(), model.get_output_embeddings()
        self.adapted = choose_trained(model, config, checkpoint.new_token_ids, saved_weights(checkpoint.folder))
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        require_places(checkpoint.folder, list(trained))
        if not config.model.adapter:  # whose own values these have
            self._restore_frozen_adapters()
        self._load({name: weight for name, weight in trained.items() if not is_hollow(weight)})

    @torch.no_grad()
    def _restore_frozen_adapters(self) -> None:
        """DoRA's magnitudes and `modules_to_save` start from the base weights, which were hollow when they were made.

        A checkpoint holds them only where they are trained.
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
    def write(self, folder: Path, dtype: torch.dtype) -> None:
        model, layers = self._model, decoder_layers(self._model)
        names = {module: name for name, module in model.named_modules()}
        total = sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
        files, progress = _Files(model, folder, total), slow_progress()
        waiting = {
            layer: {
                plain_name(name): weight
                for name, weight in layer.named_parameters(names[layer])
                if is_hollow(weight) and not weight.requires_grad
            }
            for layer in layers
        }
        owners = {name: layer for layer, own in waiting.items() for name in own}

        def finish(layer: nn.Module) -> None:
            own = dict(layer.named_parameters(names[layer]))
            self._load({name: weight for name, weight in own.items() if is_hollow(weight) and weight.requires_grad})
            files.add(self._merged(list(layer.modules()), layer.state_dict(prefix=f"{names[layer]}.")))
            for weight in streamed.intersection(own.values()):
                weight.data = hollow(weight.shape, dtype)
            del waiting[layer]
            progress("Exporting", len(layers) - len(waiting), len(layers))

        def take(name: str, value: Tensor) -> None:
            if layer := owners.get(own := name.removesuffix(nf4.SUFFIX)):
                weight = waiting[layer].pop(own)
                # The adapters were trained against the quantized weights, and make up for their error.
                weight.data = value if own == name else nf4.dequantize(value, weight.shape, torch.float32)
                if not waiting[layer]:
                    finish(layer)

        streamed = set(filter(is_hollow, model.parameters()))
        for layer in [layer for layer, own in waiting.items() if not own]:
            finish(layer)
        if waiting:
            load_model(self._config.model, dtype=torch.float32, take=take)
        assert not waiting
        files.add(self._outside_layers(tuple(f"{names[layer]}." for layer in layers)))
        files.close()
        model.config.dtype = dtype
        model.config.save_pretrained(folder)

    def _load(self, weights: dict[str, nn.Parameter]) -> None:
        for weight in filter(is_hollow, weights.values()):
            weight.data = torch.empty(weight.shape, dtype=weight.dtype)
        if tensors := {f"model.{name}": weight.detach() for name, weight in weights.items()}:
            load_some_tensors(tensors, self._checkpoint.folder)
        for name, weight in weights.items():
            self._require_finite(name, weight)

    def _outside_layers(self, prefixes: tuple[str, ...]) -> dict[str, Tensor]:
        """An adapter on one of two tied layers unties them."""
        model, (embeddings, head) = self._model, self._ends
        is_tied = head is not None and head.weight is embeddings.weight
        if is_tied and self.adapted:
            head.weight = nn.Parameter(head.weight.clone())
        modules = [module for name, module in model.named_modules() if not f"{name}.".startswith(prefixes)]
        state = self._merged(modules, {k: v for k, v in model.state_dict().items() if not k.startswith(prefixes)})
        if is_tied:
            names = {base_layer(module): plain_name(name) for name, module in model.named_modules()}
            first, second = (f"{names[layer]}.weight" for layer in self._ends)
            if torch.equal(state[first], state[second]):
                del state[second]
            else:
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        return state

    def _merged(self, modules: list[nn.Module], state: dict[str, Tensor]) -> dict[str, Tensor]:
        """`state` under its plain names and in its final types, once the adapters among `modules` are merged."""
        adapters: list[Any] = [module for module in modules if "merged_adapters" in vars(module)]
        for adapter in adapters:
            adapter.float().merge()  # rounding comes once, after the sum
        current = dict(self._model.named_parameters(remove_duplicate=False)) if adapters else {}
        result = {}
        for name, tensor in state.items():
            if not _OF_ADAPTER.search(name):
                plain = plain_name(name).replace(_COPY, "")
                result[plain] = current.get(name, tensor).detach().to(self._dtypes[plain])
                self._require_finite(plain, result[plain])
        return result

    def _require_finite(self, name: str, weight: Tensor) -> None:
        if not is_finite(weight):
            fix = "If only fp16 overflows, set export.dtype=bfloat16. " * (weight.dtype == torch.float16)
            raise RunError(
                f"Nothing was exported: at step {self._checkpoint.state.step}, {name} holds a NaN or an infinity. "
                f"{fix}Export an earlier checkpoint, or train with a lower optimizer.lr."
            )


def _start_magnitude(dora: Any, weight: Tensor) -> None:
    """As peft does, while the adapter still has its first values."""
    magnitude = dora.lora_magnitude_vector["default"]
    update = dora.lora_B["default"].weight.float() @ dora.lora_A["default"].weight.float()
    magnitude.weight.data = magnitude.get_weight_norm(weight, update, dora.scaling["default"])


class _Files:
    """transformers writes each file, since it knows the names and shapes that a family has on disk."""

    def __init__(self, model: Any, folder: Path, total_bytes: int) -> None:
        self._model, self._folder = model, folder
        self._limit = min(total_bytes // _FILES, _LARGEST_FILE) if total_bytes > ONE_FILE_BYTES else 4 * ONE_FILE_BYTES
        self._pending: dict[str, Tensor] = {}
        self._written: list[Path] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        self._pending |= tensors
        if sum(tensor.nbytes for tensor in self._pending.values()) >= self._limit:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            scratch, pending, self._pending = self._folder / ".part", self._pending, {}
            self._model.save_pretrained(scratch, state_dict=pending, max_shard_size=2**62)
            self._written.append((scratch / _WEIGHTS).rename(self._folder / f"{len(self._written)}.part"))
            shutil.copytree(scratch, self._folder, dirs_exist_ok=True)
            shutil.rmtree(scratch)

    def close(self) -> None:
        self._flush()
        count, places = len(self._written), dict[str, str]()
        size = sum(path.stat().st_size for path in self._written)
        for number, path in enumerate(self._written, 1):
            name = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else _WEIGHTS
            with safe_open(path.rename(self._folder / name), "pt") as file:
                places |= dict.fromkeys(file.keys(), name)
        if count > 1:
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (self._folder / f"{_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
