"""Turns an allocator's error into the keys to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sft_app.config import Config
from sft_app.errors import RunError


@contextmanager
def explained_out_of_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        advice = "".join(f"\n  {line}" for line in _remedies(config))
        detail = ". ".join(str(error).split(". ")[:2]).partition("\n")[0]
        raise RunError(f"Out of memory ({detail or 'on the host'}). Change one of these:{advice}") from error


def _remedies(config: Config) -> Iterator[str]:
    budget, longest = config.tokens_per_micro_batch, config.data.max_length
    if budget > longest:
        yield f"batch.tokens_per_micro_batch={max(longest, budget // 2)}: the same steps, in smaller pieces"
    if not config.model.gradient_checkpointing:
        yield "model.gradient_checkpointing=true: the same steps, a little slower"
    if config.trainer.strategy != "fsdp":
        yield "trainer=fsdp, on several GPUs: the same steps, with weights and optimizer divided among them"
    if not config.lora.enabled:
        yield "lora=default: trains adapters only (a new run)"
    shorter = max(2, min(longest, budget) // 2)
    yield f"data.max_length={shorter} batch.tokens_per_micro_batch={shorter}: loses the longer samples (a new run)"
