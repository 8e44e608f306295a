"""The vision side of a model: its weights, and its inputs for a micro-batch."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from sft_app.data.images.files import ImageFile
from sft_app.data.images.processor import Processor
from sft_app.model.parts import text_model
from sft_app.packing.arrays import Ints, PackArrays


def other_modalities(model: Any) -> dict[str, nn.Parameter]:
    """The weights outside the text model, by name: towers and their projectors."""
    parts = (text_model(model), model.get_input_embeddings(), model.get_output_embeddings())
    text = {id(weight) for part in parts if part is not None for weight in part.parameters()}
    return {name: weight for name, weight in model.named_parameters() if id(weight) not in text}


def is_vision(name: str) -> bool:
    """Whether a weight or a config outside the text model serves images."""
    return "audio" not in name and "speech" not in name


def tower_layers(model: Any, *, trained: bool) -> list[nn.Module]:
    """The layers outside the text model that have a trained weight, or else those that have a frozen one."""
    weights = {weight for weight in other_modalities(model).values() if weight.requires_grad == trained}
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return [layer for layer in layers if not weights.isdisjoint(layer.parameters())]


class ImageInputs(NamedTuple):
    per_token: dict[str, Tensor]  # the last dimension is the tokens
    per_batch: dict[str, Tensor]


def image_inputs(model: Any, processor: Processor, ids: Ints, files: Sequence[ImageFile]) -> ImageInputs:
    """What the processor gives for these tokens and images, less any token types that the model has no use for."""
    found, taken = processor.inputs(ids, files), inspect.signature(model.forward).parameters
    per_token = {name: torch.from_numpy(types) for name, types in found.per_token.items() if name in taken}
    return ImageInputs(per_token, found.per_image)


class ImageEncoder:
    """Runs on the host, ahead of the step. The tower gets each image of a micro-batch once, in the tokens' order."""

    def __init__(self, model: Any, processor: Processor) -> None:
        self._model, self.processor = model, processor

    def encode(self, arrays: PackArrays, *, is_packed: bool) -> ImageInputs:
        inputs = image_inputs(self._model, self.processor, arrays.input_ids, [image.file for image in arrays.images])
        if is_packed and hasattr(self._model.base_model, "get_rope_index"):  # in rows, the model finds them itself
            inputs.per_token["position_ids"] = self._positions(arrays, inputs)
        return inputs

    def _positions(self, arrays: PackArrays, inputs: ImageInputs) -> Tensor:
        """(axes, tokens): for each sample, the positions that the model would give it alone."""
        rope_index = self._model.base_model.get_rope_index
        taken, starts = inspect.signature(rope_index).parameters, [image.start for image in arrays.images]
        ids, positions = torch.from_numpy(arrays.input_ids), None
        for sample in range(len(arrays.sample_ids)):
            places = torch.from_numpy(arrays.sample_positions(sample))
            if not len(images := np.flatnonzero(np.isin(starts, places.numpy()))):
                continue
            arguments = {name: values[places][None] for name, values in inputs.per_token.items()}
            arguments |= {name: values[images] for name, values in inputs.per_batch.items() if name in taken}
            found = rope_index(ids[places][None], **arguments)[0][:, 0]
            if positions is None:
                positions = torch.from_numpy(arrays.position_ids).to(found.dtype).repeat(len(found), 1)
            positions[:, places] = found
        assert positions is not None
        return positions
