"""What a checkpoint keeps so that its export can be checked without the data."""

import base64
import json
from collections import Counter
from typing import Any

import numpy as np
import torch

from sft_app.data.conversation import TURN_END
from sft_app.data.images.files import checked_bytes
from sft_app.data.prepare import PreparedData
from sft_app.data.spacing import evenly_spaced
from sft_app.export.check import CHECK_FILE
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.images import image_samples
from sft_app.model.checks.replay import rounding_nudged
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.assemble import pack_samples
from sft_app.redaction import masked_values
from sft_app.run.spec import RunSpec
from sft_app.run.step import evaluating

_SAMPLES, _TOKENS, _SURVEYED_SAMPLES = 3, 64, 200


class ReferenceLosses:
    """The trained model's loss at each token of the ends of a few samples, and how answers end."""

    def __init__(self, spec: RunSpec, model: PackedLM) -> None:
        """`model` has not been trained yet. All ranks have to call this."""
        self._spec, corpus = spec, spec.data.train
        self._samples = [
            corpus.text_tokens(index)[-_TOKENS:] for index in evenly_spaced(len(corpus), _SAMPLES).tolist()
        ]
        surveyed = evenly_spaced(len(corpus), _SURVEYED_SAMPLES).tolist()
        ends = Counter(end for n in surveyed for end in corpus.tokens(n)[corpus.flags(n) & TURN_END > 0].tolist())
        self._ending_ids = [end for end, _ in ends.most_common() if end in spec.data.stop_ids]
        self._with_images = _image_sample(spec.data, model)  # read now, so that a save needs no image file
        self._noise: float | None = None
        self._before = np.concatenate(self._losses(model)).tolist()

    @property
    def is_finite(self) -> bool:
        """Whether the losses were, before training."""
        return bool(np.isfinite(self._before).all())

    def files(self, model: PackedLM) -> dict[str, bytes]:
        """As files of the checkpoint. All ranks have to call this."""
        losses, spec = self._losses(model), self._spec
        if self._noise is None and model.dtype != torch.float32:
            with rounding_nudged(model):
                self._noise = float(np.std(np.concatenate(self._losses(model)) - np.concatenate(losses)))
        chats = [self._as_sent(chat) for chat in spec.data.chat_examples]
        content = {
            "samples": [{"ids": ids.tolist(), "losses": each} for ids, each in zip(self._samples, losses, strict=True)],
            "dtype": str(model.dtype).removeprefix("torch."),
            "noise": self._noise or 0.0,
            "ending_ids": self._ending_ids,
            "losses_before": self._before,
            "vocabulary": spec.vocabulary.size,
            "arguments": {},  # the template has its own
            "chats": [chat for chat in chats if masked_values(chat) == chat],
        }
        if self._with_images:
            batch, sample = self._with_images
            with evaluating(spec, model):
                content["with_images"] = sample | {"losses": model(batch.to(spec.ranks.device)).token_losses.tolist()}
        return {CHECK_FILE: json.dumps(content).encode()}

    def _as_sent(self, chat: dict[str, Any]) -> dict[str, Any]:
        """By a client that leaves the system prompt to the export."""
        system, first = self._spec.data.system, chat["messages"][0]
        is_default = (
            system and first["role"] == "system" and first["content"] in (system, [{"type": "text", "text": system}])
        )
        return chat | {"messages": chat["messages"][1:]} if is_default and len(chat["messages"]) > 1 else chat

    def _losses(self, model: PackedLM) -> list[list[float]]:
        packs = (pack_samples([("", ids, np.ones(len(ids), bool))]) for ids in self._samples)
        with evaluating(self._spec, model):
            return [model(model.encode(pack).to(self._spec.ranks.device)).token_losses.tolist() for pack in packs]


def _image_sample(data: PreparedData, model: PackedLM) -> tuple[PackedBatch, dict[str, Any]] | None:
    """The smallest sample with an image: as a micro-batch, and as the export's check needs it."""
    if not (data.processor and data.train.has_images):
        return None
    sample = image_samples(data.train)[0]
    files = [image.file for image in sample.images]
    return model.encode(pack_samples([sample])), {
        "mark": data.processor.mark,
        "images": [base64.b64encode(checked_bytes(file)).decode() for file in files],
        "image_ids": [data.processor.expansion(file).ids for file in files],
        "ids": sample.tokens.tolist(),
    }
