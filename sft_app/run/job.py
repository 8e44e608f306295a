"""What surrounds a command that runs the model: its ranks, and running out of memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from sft_app.config import Config
from sft_app.config.fields import picked
from sft_app.distributed.local_ranks import default_environment
from sft_app.distributed.ranks import Ranks, join_ranks
from sft_app.errors import RunError


@contextmanager
def start_job(config: Config, argv: Sequence[str]) -> Iterator[Ranks]:
    """`argv` is the command as typed, which starts the other ranks. The caller's settings of torch are restored."""
    deterministic, was_deterministic = config.trainer.deterministic, torch.are_deterministic_algorithms_enabled()
    with default_environment({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if deterministic else {}):
        if deterministic:
            torch.use_deterministic_algorithms(True)
        try:
            with join_ranks(config.trainer, argv) as ranks, _explained_out_of_memory(config):
                yield ranks
        finally:
            if deterministic:
                torch.use_deterministic_algorithms(was_deterministic)


@contextmanager
def _explained_out_of_memory(config: Config) -> Iterator[None]:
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
    if config.trainer.memory_limit_gib or torch.cuda.is_initialized():
        yield "a lower trainer.memory_limit_gib, for the settings that are `auto`: the same steps"
    split = config.trainer.context_parallel
    is_known = config.data.max_length != "auto"
    budget, longest = (
        (config.tokens_per_micro_batch, -(-picked(config.data.max_length) // split)) if is_known else (0, 0)
    )
    if budget > longest:
        yield f"batch.tokens_per_micro_batch={max(longest, budget // 2)}: the same steps, in smaller pieces"
    elif not is_known:
        yield "a lower batch.tokens_per_micro_batch, down to the longest sample: the same steps, in smaller pieces"
    if config.model.gradient_checkpointing is not True:
        yield "model.gradient_checkpointing=true: the same steps, a little slower"
    if config.model.offload_activations is not True:
        yield "model.offload_activations=true: the same steps, with the layers' inputs on the host"
    if config.trainer.strategy != "fsdp":
        yield "trainer=fsdp, on several GPUs: the same steps, with weights and optimizer divided among them"
    yield f"trainer.context_parallel={2 * split}, on so many GPUs: the same steps, with samples divided among them"
    if not config.trainer.cpu_offload:
        yield "trainer.cpu_offload=true: the same steps, more slowly, with weights and optimizer on the host"
    if not config.lora.enabled:
        yield "lora=default: trains adapters only (a new run)"
    if not config.model.quantize:
        yield "lora=qlora: trains adapters on 4-bit weights (a new run)"
    if not is_known:
        yield "a data.max_length below the longest sample, which `profile` shows: loses the longer samples (a new run)"
        return
    shorter = max(2, min(longest, budget) // 2)
    whole = shorter * split
    yield f"data.max_length={whole} batch.tokens_per_micro_batch={shorter}: loses the longer samples (a new run)"
