"""A run that began on corpus format 1 goes on with it, though today's readers may make other samples of its files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sft_app.data.chat.encoding import Encoder
from sft_app.data.sources.files import Source
from sft_app.data.store.cache import store_folder
from sft_app.data.store.format import Store, is_valid
from sft_app.data.transform import output_name

MASKS = "loss masks"  # the entry of a run's identity that format 1 lacks
_LISTED_THEN = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(\.gz)?$", re.IGNORECASE)


def source_key(name: str) -> str:
    return f"data of source '{name}'"


def as_listed_then(source: Source, identity: Mapping[str, str]) -> Source:
    """Without the files of a folder that were passed over then, if that gives the run's own fingerprint."""
    wanted, root = identity.get(source_key(source.name)), Path(source.options.path or "").expanduser()
    if source.fingerprint == wanted or not root.is_dir():
        return source

    def was_listed(path: Path) -> bool:
        is_linked = any((root / folder).is_symlink() for folder in path.relative_to(root).parents[:-1])
        return bool(_LISTED_THEN.search(path.name)) and not is_linked

    files = {name: path for name, path in source.files.items() if was_listed(path)}
    stamps = tuple(stamp for name, stamp in zip(source.files, source.stamps, strict=True) if name in files)
    earlier = replace(source, files=files, stamps=stamps, hashes=None)
    return earlier if earlier.fingerprint == wanted else source


def first_store(source: Source, encoder: Encoder, identity: Mapping[str, str]) -> Store | None:
    output = identity.get(output_name(source.name))
    folder = store_folder(source, encoder, 1, *filter(None, [output]))
    return Store(folder) if is_valid(folder) else None


def hides_a_change(store: Store) -> str | None:
    """A run of format 1 recorded its samples' lengths. These change a sample, and may leave its length."""
    causes = {
        "newer_loss_flags": "loss flags that were passed over",
        "encoding": "an encoding that was guessed otherwise",
    }
    for notice in store.notices.counts:
        if notice.kind in causes and "1252" not in notice.text:
            return causes[notice.kind]
    return None
