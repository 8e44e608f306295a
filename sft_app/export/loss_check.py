"""Checks that an export gives the trained model's losses, as closely as rounding allows."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from sft_app.export.tensor_check import MaybeRounding
from sft_app.model.parts import decoder_layers

# The tolerance for the RMS difference of token losses: this multiple of the rounding noise, but at least the minimum.
_NOISE_FACTOR, _LEAST_TOLERANCE = 4, 1e-3
_SMALLEST_CHANGE = 1e-5  # the smallest change in a token's loss that fp32 can show


def check_losses(
    model: Any, stored_as: torch.dtype, saved_losses: dict[str, Any], watched: list[int], **inputs: Any
) -> str:
    """Returns a summary, or raises MaybeRounding. The few `watched` tokens matter most, so they are checked apart.

    `inputs` are further arguments of the model, for a batch that has the samples twice. A sample's losses are those of
    its last tokens.
    """
    samples = [sample["ids"] for sample in saved_losses["samples"]]
    counts = [len(sample["losses"]) for sample in saved_losses["samples"]]
    spacing = max(torch.finfo(dtype).eps for dtype in (stored_as, getattr(torch, saved_losses["dtype"])))
    with _nudged_copies(model, len(samples), spacing):
        rows = zip(token_losses(model, samples * 2, **inputs), counts * 2, strict=True)
        found, nudged = np.split(np.concatenate([row[len(row) - count :] for row, count in rows]), 2)
    wanted = np.concatenate([sample["losses"] for sample in saved_losses["samples"]])

    def distance(one: NDArray[Any], other: NDArray[Any]) -> float:
        """The RMS difference. Half precision drops the worst 5%, as rounding may reroute tokens to another expert."""
        count = len(one) - len(one) // 20 * (spacing > torch.finfo(torch.float32).eps)
        return float(np.sqrt(np.mean(np.sort(np.abs(one - other))[:count] ** 2)))

    error, noise = distance(found, wanted), max(saved_losses["noise"], distance(found, nudged))
    tolerance = max(_LEAST_TOLERANCE, _NOISE_FACTOR * noise)
    if not (error <= tolerance and abs(found.mean() - wanted.mean()) <= tolerance / 2):
        raise MaybeRounding(
            f"its loss on a few samples is {found.mean():.4f}, and the trained model's {wanted.mean():.4f} "
            f"(token losses differ by {error:.1e}, and {tolerance:.1e} is allowed)"
        )
    # However little training changed, the export must not be much closer to the untrained model than to the trained.
    before = saved_losses.get("losses_before")
    if before and distance(found, np.array(before)) < (error - _SMALLEST_CHANGE) / 2:
        raise MaybeRounding("its losses on a few samples are those from before the training")
    is_watched = np.isin(
        np.concatenate([ids[len(ids) - count :] for ids, count in zip(samples, counts, strict=True)]), watched
    )
    if is_watched.any() and (rise := (found - wanted)[is_watched].mean()) > _NOISE_FACTOR * tolerance:
        raise MaybeRounding(f"its loss on the stop tokens and new tokens is {rise:.2f} above the trained model's")
    return f"(to within {error:.2g}, where {tolerance:.2g} is allowed)"


@torch.no_grad()
def token_losses(model: Any, samples: Sequence[list[int]], **inputs: Any) -> list[list[float]]:
    """Each sample's token losses. One right-padded batch is used, since a pass may read every layer from disk."""
    ids = torch.tensor([[*sample, *sample[-1:] * (max(map(len, samples)) - len(sample))] for sample in samples])
    logits = model.eval()(input_ids=ids, use_cache=False, **inputs).logits
    ends = [sample[ids.shape[1] - logits.shape[1] :] for sample in samples]  # `inputs` may ask for the last logits only
    return [
        functional.cross_entropy(rows[: len(end) - 1].float(), torch.tensor(end[1:]), reduction="none").tolist()
        for rows, end in zip(logits, ends, strict=True)
    ]


@contextmanager
def _nudged_copies(model: nn.Module, count: int, spacing: float) -> Iterator[None]:
    """Adds noise like that of rounding to `spacing` to each layer's output, in the batch rows from `count` on.

    That shows what rounding does to this model, whose attention may magnify it a hundredfold.
    """
    generator = torch.Generator().manual_seed(0)

    def nudge(_module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim > 2 and len(output) == 2 * count:
            copies = output[count:]
            copies.copy_(copies * (1 + torch.randn(copies.shape, generator=generator) * spacing / 4))

    products = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding | Conv1D)]
    # Routers and fused experts get their noise through the norms, since their outputs have no batch dimension.
    norms = [module for module in model.modules() if type(module).__name__.endswith("Norm")]
    with ExitStack() as stack:
        for module in (*products, *norms, *decoder_layers(model)):
            stack.enter_context(module.register_forward_hook(nudge))
        yield
