"""The stages that drop whole rows once they are tokenized, and the count of what every stage dropped."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import DataConfig
from sft_app.console import ProgressCallback
from sft_app.data.contamination import HeldOutTexts
from sft_app.data.corpus import Corpus
from sft_app.data.sources.files import VALIDATION_SOURCE, Source
from sft_app.data.store.format import Store
from sft_app.errors import InputError
from sft_app.notices import Notice

Mask = NDArray[np.bool_]
READ = "read"
_SKIPS = {
    "dropped_by_transform": "data.transform",
    "hidden_row": "hidden_rows",
    "filtered": "filter",
    "rejected_answer": "a false label",
    "zero_weight": "a weight of 0",
    "no_answer": "no answer",
}


class Selection:
    """Deduplicates, decontaminates and subsamples whole rows. `rows` counts those read, and each stage's drops."""

    def __init__(self, options: DataConfig, tokenizer: Any, progress: ProgressCallback | None) -> None:
        self._options, self._tokenizer, self._progress = options, tokenizer, progress
        self._held_out = HeldOutTexts(options) if options.decontaminate else None
        self._seen: set[bytes] = set()
        self.rows: Counter[str] = Counter()
        self.identity = {"data.dedupe": "true"} if options.dedupe else {}
        if self._held_out:
            self.identity["data.decontaminate"] = self._held_out.fingerprint

    @property
    def notices(self) -> list[Notice]:
        return self._held_out.notices if self._held_out else []

    def apply(self, corpus: Corpus, sources: Sequence[Source]) -> Corpus:
        masks = [self._kept(source, stored.store) for source, stored in zip(sources, corpus.stored, strict=True)]
        keep = np.concatenate(masks)
        return corpus if keep.all() else corpus.where(keep)

    def count_too_long(self, before: Corpus, after: Corpus) -> None:
        def rows(corpus: Corpus) -> int:
            records = corpus.numbers("record")
            return int(np.count_nonzero(np.diff(records, prepend=-1) | np.diff(corpus.source_ids, prepend=-1)))

        if lost := rows(before) - rows(after):
            self.rows["data.max_length"] = lost

    def _kept(self, source: Source, store: Store) -> Mask:
        options, firsts = source.options, np.flatnonzero(store.parts <= 1)
        skipped = Counter({"bad rows": store.rejected_count})
        for notice, count in store.notices.counts.items():
            if notice.kind in _SKIPS:
                skipped[_SKIPS[notice.kind]] += count
        self.rows[READ] += len(firsts) + skipped.total()
        self.rows.update(+skipped)
        stages: dict[str, Callable[[Mask], Mask]] = {}
        is_validation = self._options.val_path is not None and source.name == VALIDATION_SOURCE
        if self._options.dedupe and not is_validation:
            stages["data.dedupe"] = lambda _: self._first_copies(store, firsts)
        if (held_out := self._held_out) and not is_validation:
            stages["data.decontaminate"] = lambda _: (
                ~np.logical_or.reduceat(held_out.found_in(store, self._tokenizer, self._progress), firsts)
            )
        if fraction := options.fraction:
            stages["fraction"] = lambda keep: _subsample(
                store.records[firsts], keep, max(1, round(fraction * keep.sum()))
            )
        if most := options.max_rows:
            stages["max_rows"] = lambda keep: _subsample(store.records[firsts], keep, most)
        if options.fraction or options.max_rows:
            self.identity[f"rows of source '{source.name}'"] = (
                f"fraction {options.fraction}, at most {options.max_rows}"
            )
        keep = np.ones(len(firsts), bool)
        for name, stage in stages.items():
            left = keep & stage(keep)
            self.rows[name] += int(keep.sum() - left.sum())
            if not (keep := left).any():
                raise InputError(f"{name} leaves no row of source '{source.name}'. Remove that source, or the setting.")
        return np.repeat(keep, np.diff(firsts, append=len(store)))

    def _first_copies(self, store: Store, firsts: NDArray[np.int64]) -> Mask:
        starts = store.offsets[firsts].tolist()
        keep = np.zeros(len(starts), bool)
        samples = [*firsts.tolist(), len(store)]
        for row, (start, end) in enumerate(zip(starts, [*starts[1:], len(store.tokens)], strict=True)):
            content = hashlib.blake2b(store.tokens[start:end].data, digest_size=16)
            content.update(store.flags[start:end].data)
            for sample in range(samples[row], samples[row + 1]) if len(store.images) else ():
                content.update("".join(image.file.hash for image in store.images.of(sample)).encode())
            keep[row] = (key := content.digest()) not in self._seen
            self._seen.add(key)
        return keep


def _subsample(records: NDArray[np.int64], keep: Mask, count: int) -> Mask:
    """Picks `count` rows by a hash of their numbers (SplitMix64), so a larger subset always contains a smaller one."""
    candidates = np.flatnonzero(keep)
    order = records[candidates].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        order = (order ^ (order >> np.uint64(shift))) * np.uint64(factor)
    chosen = np.zeros_like(keep)
    chosen[candidates[np.argsort(order, kind="stable")[:count]]] = True
    return chosen


def describe_stages(rows: dict[str, int]) -> str:
    dropped = {stage: count for stage, count in rows.items() if stage != READ}
    by_stage = "".join(f", {count:,} dropped for {stage}" for stage, count in dropped.items())
    return f"{rows[READ]:,} read{by_stage}, {rows[READ] - sum(dropped.values()):,} kept"
