"""The cache of tokenized sources. A store is built once, under a lock, and appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from sft_app.config.data import DataConfig
from sft_app.console import ProgressCallback
from sft_app.data.chat.encoding import Encoder
from sft_app.data.notices import SHOWN_REJECTIONS, bad_rows_error, check_rows
from sft_app.data.readers.reading import read_batches
from sft_app.data.records.reader import RecordReader
from sft_app.data.sources.files import Source, cache_folder, file_stamp
from sft_app.data.store.format import FORMAT_VERSION, Chunk, Rejection, Store, digest, is_valid, write_store
from sft_app.data.store.workers import Job, run_batches
from sft_app.errors import InputError


def cached_store(source: Source, encoder: Encoder, options: DataConfig, progress: ProgressCallback | None) -> Store:
    """The source's store, with rows that pass `data.bad_rows`."""
    key = digest(source.fingerprint, encoder.chat.tokenizer_hash, encoder.chat.template_hash, asdict(encoder.options))
    root = cache_folder(options)
    folder = root / f"v{FORMAT_VERSION}-{key}"

    def build() -> None:
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)  # left by a job that was killed
        try:
            partial.mkdir()
            write_store(partial, _chunks(source, encoder, options.bad_rows, progress))
            if _has_changed(source):
                raise InputError(f"{source.options.path} changed while it was read. Run the command again.")
            check_rows(source, Store(partial), options.bad_rows)  # a failed attempt is not worth keeping
            _publish(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    if not is_valid(folder):  # asked first without the lock, so that a full cache may be read-only
        try:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not is_valid(folder):
                    build()
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"The cache in {root} cannot be written ({cause}). Set data.cache_dir.") from error
    store = Store(folder)
    check_rows(source, store, options.bad_rows)
    return store


def _has_changed(source: Source) -> bool:
    """By size and time of modification alone: some mounts renumber their inodes."""
    pairs = zip(source.stamps, map(file_stamp, source.files.values()), strict=True)
    return any(not (old and new) or (old.size, old.modified_ns) != (new.size, new.modified_ns) for old, new in pairs)


def _chunks(source: Source, encoder: Encoder, bad_rows: str, progress: ProgressCallback | None) -> Iterator[Chunk]:
    job = Job(RecordReader(source.options, source.system, source.key), encoder, source.file_names)
    label, total = f"Tokenizing {source.name}", sum(path.stat().st_size for path in source.files.values())
    rejections: list[Rejection] = []
    with closing(run_batches(job, read_batches(source), total)) as results:
        for chunk, done in results:
            if bad_rows == "error":
                rejections += chunk.rejections
                if len(rejections) >= SHOWN_REJECTIONS:
                    break
            if progress and done < total:
                progress(label, done, total)
            yield chunk
    if rejections:
        raise bad_rows_error(rejections, source.file_names)
    if progress:
        progress(label, total, total)


def _publish(partial: Path, folder: Path) -> None:
    for path in partial.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    shutil.rmtree(folder, ignore_errors=True)  # a damaged store
    partial.rename(folder)
