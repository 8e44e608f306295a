"""The batch of one optimizer step: this rank's micro-batches, built ahead of their use."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from sft_app.distributed.ranks import Ranks
from sft_app.model.batch import PackedBatch
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import LayoutOptions, StepLayout, lay_out
from sft_app.packing.step import Samples, Step

_STEPS_AHEAD, _ENCODING_THREADS = 2, 4


@dataclass(frozen=True)
class StepBatch:
    step: Step
    layout: StepLayout  # of all ranks
    # The rest is this rank's.
    micro_batches: list[PackedBatch]
    targets: NDArray[np.int64]  # (samples,): the supervised tokens of each, in the order of the micro-batches
    wait_seconds: float = 0.0
    val_set: str | None = None  # its name, if the step is from one of `data.val_sets`

    def to(self, device: torch.device) -> "StepBatch":
        return replace(self, micro_batches=[micro_batch.to(device) for micro_batch in self.micro_batches])


def build_batch(step: Step, samples: Samples, options: LayoutOptions, model: PackedLM, ranks: Ranks) -> StepBatch:
    layout = lay_out(step, samples, options)
    index = ranks.rank * len(layout.ranks) // ranks.world_size  # neighbours may share their micro-batches
    packs = [assemble(micro_batch, step, samples) for micro_batch in layout.ranks[index]]
    with ThreadPoolExecutor(_ENCODING_THREADS) as pool:  # decoding and resizing release the interpreter's lock
        micro_batches = list((pool.map if model.image_encoder else map)(model.encode, packs))
    if ranks.device.type == "cuda":
        # A new thread starts on GPU 0, where pinning would create a context for every rank.
        with torch.cuda.device(ranks.device):
            micro_batches = [micro_batch.pin_memory() for micro_batch in micro_batches]
    targets = np.concatenate([np.bincount(pack.target_samples, minlength=len(pack.sample_ids)) for pack in packs])
    return StepBatch(step, layout, micro_batches, targets)


class StepLoader:
    """Yields `build(index)` for each index from `first()` up to `count`, from a background thread."""

    def __init__(self, count: int, build: Callable[[int], StepBatch], first: Callable[[], int] = lambda: 0) -> None:
        self._count, self._build, self._first = count, build, first

    def __len__(self) -> int:
        """With the steps before `first()`, which Lightning counts as done."""
        return self._count

    def __iter__(self) -> Iterator[StepBatch]:
        indices = range(self._first(), self._count)
        pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="batches")
        try:
            ahead: deque[Future[StepBatch]] = deque(pool.submit(self._build, index) for index in indices[:_STEPS_AHEAD])
            for index in indices:
                asked = time.perf_counter()
                batch = ahead.popleft().result()
                waited = time.perf_counter() - asked
                if index + _STEPS_AHEAD < self._count:
                    ahead.append(pool.submit(self._build, index + _STEPS_AHEAD))
                yield replace(batch, wait_seconds=waited)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
