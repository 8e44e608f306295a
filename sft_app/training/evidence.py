"""What a checkpoint keeps so that its export can be checked without the data."""

import json
from collections import Counter

import numpy as np
import torch

from sft_app.data.store.format import TURN_END
from sft_app.distributed.parallel import reshard
from sft_app.export.check import CHECK_FILE
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.replay import rounding_nudged
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.assemble import pack_samples
from sft_app.redaction import masked_values
from sft_app.training.spec import RunSpec

_SAMPLES, _TOKENS, _SURVEYED_SAMPLES = 3, 64, 200


class Evidence:
    """The trained model's loss at each token of the ends of a few samples, and how answers end."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec, corpus = spec, spec.data.train
        self._samples = [corpus.tokens(index)[-_TOKENS:] for index in _spread(len(corpus), _SAMPLES)]
        surveyed = _spread(len(corpus), _SURVEYED_SAMPLES)
        ends = Counter(end for own in surveyed for end in corpus.tokens(own)[corpus.flags(own) & TURN_END > 0].tolist())
        self._ending_ids = [end for end, _ in ends.most_common() if end in spec.data.stop_ids]
        self._noise: float | None = None

    def of(self, model: PackedLM) -> dict[str, bytes]:
        """As files of the checkpoint. All ranks have to call this."""
        was_training = model.training
        try:
            losses = self._losses(model.eval())
            if self._noise is None and model.dtype != torch.float32:
                with rounding_nudged(model):
                    self._noise = float(np.std(np.concatenate(self._losses(model)) - np.concatenate(losses)))
        finally:
            reshard(model.train(was_training))
        content = {
            "samples": [{"ids": ids.tolist(), "losses": own} for ids, own in zip(self._samples, losses, strict=True)],
            "dtype": str(model.dtype).removeprefix("torch."),
            "noise": self._noise or 0.0,
            "ending_ids": self._ending_ids,
            "chats": [chat for chat in self._spec.data.chat_examples if masked_values(chat) == chat],
        }
        return {CHECK_FILE: json.dumps(content).encode()}

    @torch.no_grad()
    def _losses(self, model: PackedLM) -> list[list[float]]:
        packs = (pack_samples([("", ids, np.ones(len(ids), bool))]) for ids in self._samples)
        with model.same_weights():
            return [
                model(PackedBatch.from_arrays(own).to(self._spec.ranks.device)).token_losses.tolist() for own in packs
            ]


def _spread(count: int, most: int) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, most).astype(int).tolist()))
