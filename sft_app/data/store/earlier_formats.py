"""A resumed run keeps the corpus format that it began with, since today's readers may give different samples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sft_app.console import ProgressCallback
from sft_app.data.chat.encoding import Encoder
from sft_app.data.notices import COMPUTED_CELLS, NUMBER_FORMATS, PARTIAL_LOSS
from sft_app.data.sources.files import Source
from sft_app.data.store.cache import cached_store, store_folder
from sft_app.data.store.format import FORMAT_VERSION, Store, is_valid
from sft_app.data.transform import Transform, output_name
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

# Entries of a run's identity. Format 1 has no MASKS, and formats 1 and 2 have no FORMAT.
FORMAT, MASKS, LENGTHS = "corpus format", "loss masks", "sample lengths"
_LISTED_IN_FORMAT_1 = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
# A run records its samples' lengths and, from format 2 on, their masks. These reader changes can alter a sample without
# altering either. Each is: a notice's kind, a pattern in its text, the format that brought the change, and the cause.
_UNRECORDED_CHANGES = (
    (PARTIAL_LOSS.kind, "", 2, "loss flags that were ignored"),
    ("encoding", "as (?!cp1252)", 2, "an encoding that was guessed differently"),
    ("encoding", "as (cp125[5-8]|cp874|cp950|big5)", 3, "an encoding that was guessed differently"),
    (NUMBER_FORMATS.kind, "", 3, "number formats that were ignored"),
    (COMPUTED_CELLS.kind, "", 3, "cells that its format took for text"),
)

Identity = Mapping[str, str]


class SourceStore(NamedTuple):
    source: Source
    store: Store
    output: str | None  # the hash of the transform's rows
    notices: tuple[Notice, ...] = ()


def source_key(name: str) -> str:
    return f"data of source '{name}'"


def format_of(identity: Identity) -> int:
    """The corpus format of the run with this identity. A new run has an empty identity."""
    if not identity:
        return FORMAT_VERSION
    return int(identity.get(FORMAT, 2 if MASKS in identity else 1))


def store_of_saved_run(
    source: Source, encoder: Encoder, transform: Transform, progress: ProgressCallback | None, saved_identity: Identity
) -> SourceStore:
    """Opens the store that the run began with. If it is gone, builds a new one for `require_same_samples` to check."""
    version, output = format_of(saved_identity), saved_identity.get(output_name(source.name))
    original = _as_listed_in_format_1(source, saved_identity) if version == 1 else source
    if is_valid(folder := store_folder(original, encoder, version, output)):
        store = Store(folder)
        change = "" if transform.refusal else _difference_in_new_run(source, store, encoder, transform, progress)
    else:
        try:
            store, output = cached_store(original, encoder, transform, progress)
        except InputError as error:
            if original.fingerprint != saved_identity.get(source_key(source.name)):
                raise
            raise _refusal(f"source '{source.name}' cannot be read as it was then:\n{error}\n") from error
        change = "" if original is source else f"read {len(source.files) - len(original.files)} more files"
    text = f"This run goes on with source '{source.name}' as an earlier version read it. A new run would {change}"
    return SourceStore(original, store, output, (warning("earlier_corpus", text),) if change else ())


def require_same_samples(stores: Sequence[SourceStore], now: Identity, saved_identity: Identity) -> None:
    """Refuses to resume if a rebuilt store may hold different samples. `now` is the identity of today's data."""
    version = format_of(saved_identity)
    read_again = [entry for entry in stores if entry.store.version != version]
    changed = {name for name, value in now.items() if saved_identity.get(name) != value}
    if not read_again or changed - {MASKS, LENGTHS}:  # a changed file or setting is the cause, and is reported later
        return
    for source, store, *_ in read_again:
        for kind, pattern, since, cause in _UNRECORDED_CHANGES:
            if version < since and any(n.kind == kind and re.search(pattern, n.text) for n in store.notices.counts):
                raise _refusal(f"source '{source.name}' now gives other samples: it has {cause}. ")
    if changed:
        raise _refusal(
            f"this version makes other samples of its files (their {' and '.join(sorted(changed))} differ). "
        )


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The corpus that this run began on is no longer in the cache, and {cause}"
        "To resume, restore data.cache_dir. Otherwise export a checkpoint, and start a new run."
    )


def _difference_in_new_run(
    source: Source, old: Store, encoder: Encoder, transform: Transform, progress: ProgressCallback | None
) -> str:
    try:
        new = cached_store(source, encoder, transform, progress)[0]
    except InputError as error:
        return f"stop: {error}"
    sizes = [
        f"{len(store):,} samples with {store.numbers('supervised').sum():,} supervised tokens" for store in (new, old)
    ]
    return "" if new.fingerprint == old.fingerprint else f"get other tokens or masks: {', not '.join(sizes)}"


def _as_listed_in_format_1(source: Source, identity: Identity) -> Source:
    """The source without the files that format 1 ignored in a folder, if that gives the run's fingerprint."""
    wanted, root = identity.get(source_key(source.name)), Path(source.options.path or "").expanduser()
    if source.fingerprint == wanted or not root.is_dir():
        return source

    def was_listed(path: Path) -> bool:
        is_linked = any((root / folder).is_symlink() for folder in path.relative_to(root).parents[:-1])
        return bool(_LISTED_IN_FORMAT_1.search(path.name)) and not is_linked

    files = {name: path for name, path in source.files.items() if was_listed(path)}
    stamps = tuple(stamp for name, stamp in zip(source.files, source.stamps, strict=True) if name in files)
    earlier = replace(source, files=files, stamps=stamps, hashes=None)
    return earlier if earlier.fingerprint == wanted else source
