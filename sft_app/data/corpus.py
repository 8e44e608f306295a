"""Tokenized samples, as the planner and the trainer see them: a selection of rows from the sources' stores."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_app.data.conversation import LOSS
from sft_app.data.hashing import digest
from sft_app.data.images.files import PlacedImage
from sft_app.data.store.format import Store

_ARRAYS = ("source_ids", "rows", "domain_ids", "lengths", "supervised")


@dataclass(frozen=True)
class Origin:
    id: str
    user_id: str | None
    source: str
    file: str
    line: int  # for Parquet and Arrow, the row
    domain: str


@dataclass(frozen=True, eq=False)
class StoredSource:
    """A source's store, with the source's name, domain and file names, which are not in the cache key."""

    name: str
    domain: str  # for rows that name none
    files: tuple[str, ...]
    store: Store
    groups: NDArray[np.uint64] | None = None  # from `chat_groups`; replaces the store's "group" column

    def numbers(self, column: str) -> NDArray[Any]:
        return self.groups if column == "group" and self.groups is not None else self.store.numbers(column)


@dataclass(frozen=True, eq=False)
class Corpus:
    """Samples in file order. A length below the stored one means that the sample is cut there."""

    stored: tuple[StoredSource, ...]
    domains: tuple[str, ...]
    source_ids: NDArray[np.int32]  # [samples] index into `stored`
    rows: NDArray[np.int64]  # [samples] each sample's row in its source's store
    domain_ids: NDArray[np.int32]  # [samples] index into `domains`
    lengths: NDArray[np.int32]  # [samples] in tokens
    supervised: NDArray[np.int32]  # [samples] tokens that carry loss

    @classmethod
    def of(cls, stored: Sequence[StoredSource]) -> "Corpus":
        """Every sample of the sources, whole."""
        domains: dict[str, int] = {}
        domain_ids = []
        for source in stored:
            encoded = source.store.table["domain"].fill_null(source.domain).combine_chunks().dictionary_encode()
            ids = [domains.setdefault(name, len(domains)) for name in encoded.dictionary.to_pylist()]
            domain_ids.append(np.array(ids, np.int32)[encoded.indices.to_numpy()])
        stores = [source.store for source in stored]
        return cls(
            stored=tuple(stored),
            domains=tuple(domains),
            source_ids=np.repeat(np.arange(len(stores), dtype=np.int32), [len(store) for store in stores]),
            rows=np.concatenate([np.arange(len(store), dtype=np.int64) for store in stores]),
            domain_ids=np.concatenate(domain_ids),
            lengths=np.concatenate([store.lengths for store in stores]),
            supervised=np.concatenate([store.numbers("supervised") for store in stores]),
        )

    def where(self, keep: NDArray[np.bool_]) -> "Corpus":
        """The chosen samples. `sources` and `domains` stay as they are, so some may have no sample."""
        return replace(self, **{name: getattr(self, name)[keep] for name in _ARRAYS})

    def joined(self, other: "Corpus") -> "Corpus":
        """With the sources and samples of `other` at the end."""
        domains = tuple(dict.fromkeys([*self.domains, *other.domains]))
        domain_ids = np.array([domains.index(name) for name in other.domains], np.int32)[other.domain_ids]
        more = replace(other, source_ids=other.source_ids + len(self.stored), domain_ids=domain_ids)
        arrays: dict[str, Any] = {name: np.append(getattr(self, name), getattr(more, name)) for name in _ARRAYS}
        return Corpus(self.stored + other.stored, domains, **arrays)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(source.name for source in self.stored)

    def tokens(self, index: int) -> NDArray[np.int32]:
        store, span = self._span(index)
        return store.tokens[span]

    def token_blocks(self, indices: NDArray[Any], start: int, size: int) -> NDArray[np.int32]:
        """[indices, size]: the tokens from `start` on, of samples that are long enough."""
        blocks, source_ids = np.empty((len(indices), size), np.int32), self.source_ids[indices]
        for source_id in np.unique(source_ids):
            store, chosen = self.stored[source_id].store, source_ids == source_id
            windows = np.lib.stride_tricks.sliding_window_view(store.tokens, size)
            blocks[chosen] = windows[store.offsets[self.rows[indices[chosen]]] + start]
        return blocks

    def flags(self, index: int) -> NDArray[np.uint8]:
        store, span = self._span(index)
        return store.flags[span]

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        """True where the token is a target. Not shifted."""
        return (self.flags(index) & LOSS).astype(np.bool_)

    def images(self, index: int) -> list[PlacedImage]:
        source, row = self._row(index)
        return [image for image in source.store.images.of(row) if image.end <= self.lengths[index]]

    def text_tokens(self, index: int) -> NDArray[np.int32]:
        """The sample without its images, which makes it a valid input with no pixel values."""
        spans = [np.arange(image.start, image.end) for image in self.images(index)]
        return np.delete(self.tokens(index), np.concatenate(spans)) if spans else self.tokens(index)

    def content_hash(self, index: int, end: int | None = None) -> bytes:
        """Equal for samples with the same images, and the same tokens up to `end`."""
        content = hashlib.blake2b(self.tokens(index)[:end].data, digest_size=16)
        content.update("".join(image.file.hash for image in self.images(index)).encode())
        return content.digest()

    @cached_property
    def has_images(self) -> bool:
        return any(len(source.store.images) for source in self.stored) and bool(self.image_tokens.any())

    @cached_property
    def image_tokens(self) -> NDArray[np.int64]:
        """[samples]"""
        return self.image_totals("end") - self.image_totals("start")

    def image_totals(self, column: str | None) -> NDArray[np.int64]:
        """For each sample, the sum over its images of a numeric column of theirs. With None, their count."""
        totals = []
        for number, (source, rows) in enumerate(self._rows_by_source()):
            images, lengths = source.store.images, np.zeros(len(source.store), np.int32)
            lengths[rows] = self.lengths[self.source_ids == number]
            values = (images.numbers(column) if column else 1) * (images.numbers("end") <= lengths[images.samples])
            totals.append(np.bincount(images.samples, values, len(lengths))[rows])
        return np.concatenate(totals).astype(np.int64)

    def image_prefixes(self) -> NDArray[np.uint64]:
        """For each sample, a hash of its start up to the end of its first image, or 0 if it has none."""
        prefixes = []
        for source, rows in self._rows_by_source():
            images, by_row = source.store.images, np.zeros(len(source.store), np.uint64)
            with_images, firsts = np.unique(images.samples, return_index=True)
            by_row[with_images] = images.numbers("prefix")[firsts]
            prefixes.append(by_row[rows])
        return np.concatenate(prefixes)

    def sample_id(self, index: int) -> str:
        source, row = self._row(index)
        record, part = source.store.records[row], source.store.parts[row]
        return f"{source.name}:{record}.{part}" if part else f"{source.name}:{record}"

    def origin(self, index: int) -> Origin:
        source, row = self._row(index)
        return Origin(
            id=self.sample_id(index),
            user_id=source.store.cell("user_id", row),
            source=source.name,
            file=source.files[source.store.cell("file", row)],
            line=source.store.cell("line", row),
            domain=self.domains[self.domain_ids[index]],
        )

    def index_of(self, sample_id: str) -> int | None:
        match = re.fullmatch(r"(.+):([0-9]{1,18})(?:\.([0-9]{1,9}))?", sample_id)
        if match is None or match[1] not in self.sources:
            return None
        source_id = self.sources.index(match[1])
        row = np.searchsorted(self.stored[source_id].store.records, int(match[2])) + max(int(match[3] or 0) - 1, 0)
        start, end = np.searchsorted(self.source_ids, np.array([source_id, source_id + 1], np.int32))
        index = int(start + np.searchsorted(self.rows[start:end], row))
        return index if index < end and self.sample_id(index) == sample_id else None

    def numbers(self, column: str) -> NDArray[Any]:
        """A numeric column of the stores, for these samples."""
        return np.concatenate([source.numbers(column)[rows] for source, rows in self._rows_by_source()])

    def column(self, name: str) -> list[str]:
        """Each sample's value in a short column of the user's data, or "" where the row has none."""
        key = name.strip().lower()
        return [
            json.loads(extras).get(key, "") if extras else ""
            for source, rows in self._rows_by_source()
            for extras in source.store.table["extras"].take(rows).to_pylist()
        ]

    @cached_property
    def weights(self) -> NDArray[np.float32] | None:
        """The loss weight of each sample, or None if all are 1."""
        weights = self.numbers("weight")
        return weights if (weights != 1).any() else None

    @property
    def lengths_hash(self) -> str:
        return hashlib.sha256(self.lengths.astype("<i4").tobytes()).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        selection = hashlib.sha256()
        sources, renumbered = np.unique(self.source_ids, return_inverse=True)  # sources that are not used do not count
        for array in (renumbered, self.rows, self.lengths):
            selection.update(array.tobytes())
        used = [self.stored[source_id].store.fingerprint for source_id in sources]
        return digest(used, selection.hexdigest())

    def _rows_by_source(self) -> list[tuple[StoredSource, NDArray[np.int64]]]:
        return [(source, self.rows[self.source_ids == number]) for number, source in enumerate(self.stored)]

    def _row(self, index: int) -> tuple[StoredSource, int]:
        return self.stored[self.source_ids[index]], int(self.rows[index])

    def _span(self, index: int) -> tuple[Store, slice]:
        source, row = self._row(index)
        start = int(source.store.offsets[row])
        return source.store, slice(start, start + int(self.lengths[index]))
