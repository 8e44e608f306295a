"""Turning batches of records into chunks of a store, on every core."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from sft_app.data.chat.encoding import Encoder, supervised_count
from sft_app.data.conversation import BadRow, SkippedRow
from sft_app.data.notices import HAS_COLUMN
from sft_app.data.readers.reading import BATCH_CHARS, Batch
from sft_app.data.records.reader import RecordReader
from sft_app.data.store.format import Chunk, Rejection, RowNotices
from sft_app.errors import InputError, RunError
from sft_app.notices import Notice

_MAX_WORKERS = 32
_KEPT_IF_SKIPPED = (HAS_COLUMN, "unused_key", "unused_column")  # they may explain why a row was skipped
Result = TypeVar("Result")


def tokenize_batch(
    batch: Batch, reader: RecordReader, encoder: Encoder, file_names: Sequence[str], examples_left: Iterator[int]
) -> Chunk:
    """Tokenizes the rows. Until `examples_left` is exhausted, it also makes examples for the export's check."""
    tokens, flags = array("i"), bytearray()
    samples, rejections, notices = [], [], RowNotices()
    examples = []
    for notice in batch.notices:
        notices.add(notice, batch.file, 0)
    for number, (line, value, _) in enumerate(batch.rows, batch.first_record):
        found: list[Notice] = []
        weights: list[float] = []
        try:
            record = reader.read(value, found)
            encoded = encoder.encode(record.example, found, weights)
        except BadRow as error:
            rejections.append(Rejection(number, batch.file, line, str(error)))
            encoded, found = [], [notice for notice in found if notice.kind == HAS_COLUMN]
        except SkippedRow as skipped:
            encoded, found = [], [skipped.notice, *(notice for notice in found if notice.kind in _KEPT_IF_SKIPPED)]
        except InputError as error:
            raise InputError(f"{file_names[batch.file]}:{line}: {error}") from None
        for notice in dict.fromkeys(found):
            notices.add(notice, batch.file, line)
        if encoded and next(examples_left, 0) > 0 and (example := encoder.example(record.example, encoded, found)):
            examples.append(example)
        for part, (ids, sample_flags) in enumerate(encoded, int(len(encoded) > 1)):
            tokens.fromlist(ids)
            flags += sample_flags
            sizes = (len(ids), supervised_count(sample_flags))
            labels = (record.group, record.domain, record.user_id, record.extras)
            weight = record.weight * weights[max(part - 1, 0)]
            samples.append((number, part, batch.file, line, *sizes, *labels, weight, record.openings, record.chat))
    return Chunk(tokens.tobytes(), bytes(flags), samples, rejections, notices, examples)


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
