"""The load-balancing loss of a mixture of experts."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from sft_app.model.attention.current import Pack
from sft_app.model.batch import PackedBatch


def load_balancing_loss(
    router_logits: Sequence[Tensor], experts_per_token: int, batch: PackedBatch, pack: Pack | None = None
) -> Tensor:
    """Each sample's loss, as if it ran alone, times its count of targets. No layout can change their sum."""
    count, device = len(batch.sample_ids), batch.input_ids.device
    layers = [layer.flatten(0, -2).softmax(-1) for layer in router_logits]
    choices = torch.cat([layer.detach().topk(experts_per_token).indices for layer in layers], 1)
    probabilities = reduce(torch.add, (layer.float() for layer in layers))  # a stack would copy every layer's
    chosen = torch.zeros_like(probabilities).scatter_add_(1, choices, probabilities.new_ones(choices.shape))

    def over_layers(total: Tensor) -> Tensor:
        mean = total / len(layers)
        return mean if pack is None else pack.shard.joined(mean) if pack.shard else pack.with_held(mean)

    probability, share = over_layers(probabilities), over_layers(chosen)
    if not count:  # a held prefix's backward pass has to reach the routers from here
        return probability[:0].sum()
    places = [batch.host.sample_positions(sample) for sample in range(count)]
    lengths = np.array([len(place) for place in places])
    index, owner, weights = (
        torch.from_numpy(values).to(device, non_blocking=True)
        for values in (
            np.concatenate(places),
            np.repeat(np.arange(count), lengths),
            (np.bincount(batch.host.target_samples, minlength=count) / lengths**2).astype(np.float32),
        )
    )

    def per_sample(mean: Tensor) -> Tensor:
        return mean.new_zeros(count, mean.shape[1]).index_add(0, owner, mean[index])

    return ((per_sample(probability) * per_sample(share)).sum(1) * weights).sum() * probability.shape[1]
