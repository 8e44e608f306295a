"""The cache of tokenized sources. A store is built once, under a lock, and appears atomically."""

import hashlib
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from sft_app.config.data import DataConfig
from sft_app.console import ProgressCallback, warn
from sft_app.data.chat.encoding import Encoder
from sft_app.data.hashing import digest
from sft_app.data.readers.reading import Batch, read_batches
from sft_app.data.records.reader import RecordReader
from sft_app.data.sources.files import Source, cache_folder, file_stamp
from sft_app.data.store.format import EXAMPLES, FORMAT_VERSION, Chunk, Rejection, Store, is_valid, write_store
from sft_app.data.store.images import StoredImages
from sft_app.data.store.row_summary import SHOWN_REJECTIONS, bad_rows_error, check_rows
from sft_app.data.store.tokenizing import tokenize_batch
from sft_app.data.store.workers import Result, run_batches
from sft_app.data.transform import Transform, output_name
from sft_app.errors import InputError
from sft_app.notices import Notice
from sft_app.storage import sync


def store_folder(source: Source, encoder: Encoder, version: int, output: str | None) -> Path:
    """The folder of a source's store in the cache. `output` is the hash of the transformed rows, if there are any."""
    inputs = (source.fingerprint, encoder.chat.tokenizer_hash, encoder.chat.template_hash, encoder.mask_options)
    takes_images = version >= 3 and encoder.chat.processor.exists  # which changes how rows are read
    return cache_folder(encoder.options) / f"v{version}-{digest(*inputs, *filter(None, [output, takes_images]))}"


def _folder_with_images(folder: Path, source: Source, encoder: Encoder) -> Path:
    """Rows with images also depend on the processor, and on where their files are. Only reading them shows which."""
    return folder.with_name(f"{folder.name}-{digest(source.image_roots, encoder.chat.processor.fingerprint)[:16]}")


def _current(folder: Path, source: Source, encoder: Encoder) -> Path | None:
    """The store under either of its names, if it is whole and its images are as they were."""
    if is_valid(folder):
        return folder
    folder = _folder_with_images(folder, source, encoder)
    # A download that failed is tried again, unless its row is skipped: a resumed run needs the same rows.
    downloads = encoder.options.bad_rows == "error"
    return folder if is_valid(folder) and not any(StoredImages(folder).changed_files(downloads=downloads)) else None


def cached_store(
    source: Source, encoder: Encoder, transform: Transform, progress: ProgressCallback | None
) -> tuple[Store, str | None]:
    """The source's store, with rows that pass `data.bad_rows`, and the hash of the transform's output, if any."""
    options, output = encoder.options, None
    if transform:
        output = transform.recorded.get(output_name(source.name))
        if output is None or not _current(store_folder(source, encoder, FORMAT_VERSION, output), source, encoder):
            output = _output_hash(source, transform, progress)
    folder = store_folder(source, encoder, FORMAT_VERSION, output)

    def build() -> Path:
        partial, tokenized_rows = folder.with_suffix(".partial"), hashlib.sha256()
        shutil.rmtree(partial, ignore_errors=True)  # left by a job that was killed
        try:
            partial.mkdir()
            write_store(partial, _chunks(source, encoder, transform, tokenized_rows.update, progress))
            if _has_changed(source):
                raise InputError(f"{source.options.path} changed while it was read. Run the command again.")
            if output and output != tokenized_rows.hexdigest():
                raise InputError(
                    f"data.transform gave other rows on a second pass over source '{source.name}', so the run could "
                    "not be resumed or traced. Make its result depend on the row alone: keep nothing between calls, "
                    'and seed random choices from the row, as in random.Random(row["id"]).'
                )
            check_rows(source, built := Store(partial), options.bad_rows)  # a failed attempt is not worth keeping
            for path in partial.iterdir():
                sync(path)
            final = _folder_with_images(folder, source, encoder) if built.images_hash else folder
            shutil.rmtree(final, ignore_errors=True)  # a corrupt or outdated store
            return partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    # Checked first without the lock, so that a filled cache may be read-only.
    if not (found := _current(folder, source, encoder)):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not (found := _current(folder, source, encoder)):
                    _say_why_outdated(folder, _folder_with_images(folder, source, encoder))
                    found = build()
        except OSError as error:
            cause = error.strerror or error
            raise InputError(
                f"The cache in {folder.parent} cannot be written ({cause}). Set data.cache_dir."
            ) from error
    store = Store(found)
    check_rows(source, store, options.bad_rows)
    return store, output


def _say_why_outdated(*folders: Path) -> None:
    for folder in filter(Path.exists, folders):
        if is_valid(folder) and (changed := next(StoredImages(folder).changed_files(), None)):
            warn(f"The image {changed} is not as it was when the data was prepared, so the data is prepared again.")
        elif not is_valid(folder):
            warn(f"The cache entry {folder} is not as it was written, and is made again.")


def record_reader(source: Source, options: DataConfig, *, takes_images: bool = False) -> RecordReader:
    markers = options.special_tokens == "escape"
    given = source.options, source.system, source.key, source.fingerprint
    return RecordReader(*given, markers=markers, takes_images=takes_images)


def _has_changed(source: Source) -> bool:
    """Compares only sizes and modification times, since some mounts renumber their inodes."""
    pairs = zip(source.stamps, map(file_stamp, source.files.values()), strict=True)
    return any(not (old and new) or (old.size, old.modified_ns) != (new.size, new.modified_ns) for old, new in pairs)


def _output_hash(source: Source, transform: Transform, progress: ProgressCallback | None) -> str:
    _ = transform.function  # built before the fork, so that the workers share it
    output = hashlib.sha256()
    label = f"Transforming {source.name}"
    for hashes in batch_results(source, transform, lambda _, hashes: hashes, label, progress):
        output.update(hashes)
    return output.hexdigest()


def _chunks(
    source: Source,
    encoder: Encoder,
    transform: Transform,
    on_row_hashes: Callable[[bytes], None],
    progress: ProgressCallback | None,
) -> Iterator[Chunk]:
    names = source.file_names
    reader = record_reader(source, encoder.options, takes_images=encoder.chat.processor.exists)
    _ = encoder.backend  # built before the fork, so that the workers share it
    examples_left = iter(range(EXAMPLES, 0, -1))

    def tokenize(batch: Batch, hashes: bytes) -> tuple[Chunk, bytes]:
        return tokenize_batch(batch, source, reader, encoder, examples_left), hashes

    rejections: list[Rejection] = []
    about_files: list[tuple[int, Notice]] = []
    with closing(batch_results(source, transform, tokenize, f"Tokenizing {source.name}", progress)) as results:
        for chunk, hashes in results:
            if encoder.options.bad_rows == "error":
                rejections += chunk.rejections
                about_files += chunk.notices.about_files()
                if len(rejections) >= SHOWN_REJECTIONS:
                    break
            on_row_hashes(hashes)
            yield chunk
    if rejections:
        raise bad_rows_error(rejections, names, about_files)


def batch_results(
    source: Source,
    transform: Transform,
    finish: Callable[[Batch, bytes], Result],
    label: str,
    progress: ProgressCallback | None,
) -> Generator[Result, None, None]:
    """Reads the source once. The workers call `finish` with each transformed batch and the hashes of its rows."""
    names, total = source.file_names, sum(path.stat().st_size for path in source.files.values())

    def job(batch: Batch) -> Result:
        return finish(*transform.apply(batch, names)) if transform else finish(batch, b"")

    with closing(run_batches(job, read_batches(source, any_column=bool(transform)), total)) as results:
        for result, done in results:
            if progress and done < total:
                progress(label, done, total)
            yield result
    if progress:
        progress(label, total, total)
