"""Serves the plan. One Lightning batch is one optimizer step: this rank's micro-batches, built ahead of their use."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray

from sft_app.data.corpus import Corpus
from sft_app.model.batch import PackedBatch
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import LayoutOptions, StepLayout, lay_out
from sft_app.packing.plan import Step
from sft_app.packing.planning import validation_steps
from sft_app.training.runtime import Runtime

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class StepBatch:
    step: Step
    layout: StepLayout  # of all ranks
    # The rest is this rank's.
    micro_batches: list[PackedBatch]
    targets: NDArray[np.int64]  # supervised tokens of each sample, in the order of the micro-batches
    wait_seconds: float = 0.0


class StepLoader:
    """Yields `build(number)` for each number, from a background thread."""

    def __init__(self, numbers: Sequence[int], build: Callable[[int], StepBatch]) -> None:
        self._numbers, self._build = numbers, build

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[StepBatch]:
        pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="batches")
        try:
            ahead: deque[Future[StepBatch]] = deque(pool.submit(self._build, n) for n in self._numbers[:_STEPS_AHEAD])
            for index in range(len(self._numbers)):
                asked = time.perf_counter()
                batch = ahead.popleft().result()
                waited = time.perf_counter() - asked
                if index + _STEPS_AHEAD < len(self._numbers):
                    ahead.append(pool.submit(self._build, self._numbers[index + _STEPS_AHEAD]))
                yield replace(batch, wait_seconds=waited)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class PlanDataModule(LightningDataModule):
    def __init__(self, runtime: Runtime, options: LayoutOptions, *, completed_steps: int) -> None:
        super().__init__()
        self._runtime, self._options, self._completed_steps = runtime, options, completed_steps
        self._pad_id: int = runtime.data.tokenizer.pad_token_id

    def train_dataloader(self) -> StepLoader:
        """The whole run is one Lightning epoch, which starts after the last completed step."""
        plan, corpus = self._runtime.plan, self._runtime.data.train
        numbers = range(self._completed_steps + 1, plan.total_steps + 1)
        return StepLoader(numbers, lambda number: self._build(plan.step(number), corpus))

    def validation_loader(self) -> StepLoader:
        corpus = self._runtime.data.validation
        steps = validation_steps(self._runtime.config, corpus)
        return StepLoader(range(len(steps)), lambda index: self._build(steps[index], corpus))

    def transfer_batch_to_device(self, batch: StepBatch, device: torch.device, dataloader_idx: int) -> StepBatch:
        return replace(batch, micro_batches=[micro_batch.to(device) for micro_batch in batch.micro_batches])

    def _build(self, step: Step, corpus: Corpus) -> StepBatch:
        layout = lay_out(step, corpus, self._options)
        packs = [assemble(micro_batch, step, corpus, self._pad_id) for micro_batch in layout.ranks[self._runtime.rank]]
        micro_batches = [PackedBatch.from_arrays(pack) for pack in packs]
        if self._runtime.device.type == "cuda":
            # A new thread starts on GPU 0, where pinning would create a context for every rank.
            with torch.cuda.device(self._runtime.device):
                micro_batches = [micro_batch.pin_memory() for micro_batch in micro_batches]
        targets = np.concatenate([np.bincount(pack.target_samples, minlength=len(pack.sample_ids)) for pack in packs])
        return StepBatch(step, layout, micro_batches, targets)
