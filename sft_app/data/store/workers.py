"""Runs a job on each batch of records, on every core."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from sft_app.data.readers.reading import BATCH_CHARS, Batch
from sft_app.errors import RunError

_MAX_WORKERS = 32
Result = TypeVar("Result")


def run_batches(
    job: Callable[[Batch], Result], batches: Iterator[Batch], source_bytes: int
) -> Generator[tuple[Result, int], None, None]:
    """Each batch's result and `bytes_done`, in order. Only a few batches are in memory at a time."""
    workers = _worker_count(source_bytes)
    if workers < 2:
        yield from ((job(batch), batch.bytes_done) for batch in batches)
        return
    # Forked workers inherit the job, even a notebook's function. Spawned ones would also spend seconds on imports.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (job, os.getpid()))
    pending: deque[tuple[Future[Result], int]] = deque()
    try:
        for batch in batches:
            pending.append((pool.submit(_run_in_worker, batch), batch.bytes_done))
            if len(pending) > 4 * workers:
                future, done = pending.popleft()
                yield future.result(), done
        yield from ((future.result(), done) for future, done in pending)
    except BrokenProcessPool as error:
        raise RunError("A process that prepares the data was killed, most likely for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _worker_count(source_bytes: int) -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS, source_bytes // (2 * BATCH_CHARS))


_job: Callable[[Batch], Any]


def _start_worker(job: Callable[[Batch], Any], parent: int) -> None:
    global _job
    _job = job
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    if torch := sys.modules.get("torch"):  # an image processor uses it, and its threads do not survive a fork
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """An orphan would wait for work forever, and keep the locks it inherited."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _run_in_worker(batch: Batch) -> Any:
    return _job(batch)
