"""Which samples share a long run of words (an n-gram) with test files. Case, spacing and punctuation do not count."""

import hashlib
import re
import unicodedata
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import ALL_SHEETS, DataConfig, SourceConfig
from sft_app.console import ProgressCallback, warn
from sft_app.data.conversation import BadRow
from sft_app.data.hashing import digest
from sft_app.data.readers.reading import read_batches
from sft_app.data.records.messages import is_written_messages
from sft_app.data.sources.files import find_source
from sft_app.data.spacing import evenly_spaced
from sft_app.data.store.format import Store
from sft_app.data.values import as_record, normal_name, structured
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

KEY = "data.decontaminate"
RUN_WORDS = 13
FEWEST_WORDS = 8  # a shorter text than RUN_WORDS has to occur whole
_CJK = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each character is a word
_WORD = re.compile(f"[{_CJK}]|[^\\W_{_CJK}]+")
_NO_TEST_TEXT = re.compile(r"system.*|instructions|preamble|tools|functions|toolconfig|chat_template_kwargs")
_BATCH_TOKENS, _SURVEYED_ROWS = 2**18, 1000
_FACTOR = np.uint64(0x9E3779B97F4A7C15)

Hashes = NDArray[np.uint64]


class HeldOutTexts:
    def __init__(self, options: DataConfig) -> None:
        self._sources = []
        for path in options.decontaminate:
            try:
                self._sources.append(find_source(KEY, "data", SourceConfig(path=path), options, None, validation=True))
            except InputError as error:
                raise InputError(str(error).replace("data.val_path=", f"{KEY}=")) from None
        self.fingerprint = digest(sorted(source.fingerprint for source in self._sources))

    @property
    def notices(self) -> list[Notice]:
        return self._index[1]

    def found_in(self, store: Store, tokenizer: Any, progress: ProgressCallback | None) -> NDArray[np.bool_]:
        """For each sample, whether it overlaps a test text. The result is cached beside the store."""
        path = store.folder.with_name(f"{store.folder.name}.overlap-{digest(store.fingerprint, self.fingerprint)}")
        with suppress(OSError):
            content = path.read_bytes()
            if content == _with_checksum(path.name, known := content[: len(store)]):
                return np.frombuffer(known, np.bool_)
            warn(f"The cache entry {path} is not as it was written, and is made again.")
        runs, found = self._without_common(store, tokenizer), np.zeros(len(store), bool)
        for rows in np.split(np.arange(len(store)), np.flatnonzero(np.diff(store.offsets // _BATCH_TOKENS)) + 1):
            for _, owners, _ in _matches(_decoded(store, rows, tokenizer), runs):
                found[rows[owners]] = True
            if progress:
                progress("Decontaminating", int(rows[-1]) + 1, len(store))
        with suppress(OSError):  # a filled cache may be read-only
            (partial := path.with_name(f".{uuid.uuid4().hex}")).write_bytes(_with_checksum(path.name, found.tobytes()))
            partial.replace(path)
        return found

    @cached_property
    def _index(self) -> tuple[dict[int, Hashes], list[Notice]]:
        """The sorted n-gram hashes, by n. One in over a tenth of the test rows is boilerplate, and is left out."""
        counts: dict[int, Counter[int]] = {}
        rows = too_short = 0
        for source in self._sources:
            whole = replace(source, options=replace(source.options, sheet=ALL_SHEETS, hidden_rows="keep"))
            for batch in read_batches(whole, any_column=True):
                for row in batch.rows:
                    try:
                        hashed = [_word_hashes(text) for text in _texts(as_record(row.value))]
                    except BadRow as error:
                        raise InputError(f"{KEY}: {source.file_names[batch.file]}:{row.line}: {error}") from None
                    texts = [words for words in hashed if len(words) >= FEWEST_WORDS]
                    rows, too_short = rows + 1, too_short + (not texts)
                    for length in {min(len(words), RUN_WORDS) for words in texts}:
                        runs = (_ngrams(words, length) for words in texts if min(len(words), RUN_WORDS) == length)
                        counts.setdefault(length, Counter()).update({int(run) for hashes in runs for run in hashes})
        if too_short == rows:
            raise InputError(f"{KEY} has no text of {FEWEST_WORDS} words or more, so nothing could be found. Check it.")
        most = max(5, rows // 10)
        index = {
            length: np.sort(np.array([run for run, count in counter.items() if count <= most], np.uint64))
            for length, counter in counts.items()
        }
        text = f"{too_short:,} of the {rows:,} rows of {KEY} have under {FEWEST_WORDS} words, and are not looked for."
        return index, [warning("short_test_rows", text)] * bool(too_short)

    def _without_common(self, store: Store, tokenizer: Any) -> dict[int, Hashes]:
        """The index without n-grams that most of the store's rows have, since those come from a system prompt."""
        runs = dict(self._index[0])
        rows = evenly_spaced(len(store), _SURVEYED_ROWS)
        counts: Counter[tuple[int, int]] = Counter()
        for part in np.array_split(rows, -(-len(rows) // 50)):
            for length, owners, hashes in _matches(_decoded(store, part, tokenizer), runs):
                counts.update((length, run) for _, run in set(zip(owners.tolist(), hashes.tolist(), strict=True)))
        common = [key for key, count in counts.items() if count > max(5, len(rows) // 2)]
        return {n: np.setdiff1d(runs[n], np.array([run for k, run in common if k == n], np.uint64)) for n in runs}


def _with_checksum(name: str, content: bytes) -> bytes:
    return content + hashlib.sha256(name.encode() + content).digest()


def _texts(value: Any) -> Iterator[str]:
    """Yields the texts of all columns but system prompts and tools, so that a benchmark needs no column mapping."""
    if is_written_messages(value):
        value = structured(value, "a list of messages")
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, dict):
        columns = {normal_name(key): item for key, item in value.items()}
        if normal_name(str(columns.get("role") or columns.get("from"))) not in ("system", "developer"):
            yield from _texts([item for key, item in columns.items() if not _NO_TEST_TEXT.fullmatch(key)])


def _decoded(store: Store, rows: NDArray[np.int64], tokenizer: Any) -> list[str]:
    samples = [store.tokens[store.offsets[row] :][: store.lengths[row]].tolist() for row in rows]
    return list(tokenizer.backend_tokenizer.decode_batch(samples, skip_special_tokens=False))


def _word_hashes(text: str) -> Hashes:
    """A hash for each word. Python salts them, so they are valid only in this process."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).upper().casefold())
    return np.fromiter(map(hash, words), np.int64, len(words)).view(np.uint64)


def _ngrams(words: Hashes, length: int) -> Hashes:
    runs = np.zeros(max(0, len(words) - length + 1), np.uint64)
    for offset in range(length):
        runs = runs * _FACTOR + words[offset : offset + len(runs)]
    return runs


def _matches(texts: Sequence[str], wanted: dict[int, Hashes]) -> Iterator[tuple[int, NDArray[np.int64], Hashes]]:
    """Yields, for each n: n, the index of the text that each matching n-gram is in, and those n-grams' hashes."""
    each = [_word_hashes(text) for text in texts]
    words, owners = np.concatenate(each), np.repeat(np.arange(len(each)), list(map(len, each)))
    for length, known in wanted.items():
        if len(known):
            runs = _ngrams(words, length)
            found = known[np.searchsorted(known, runs).clip(max=len(known) - 1)] == runs
            found &= owners[: len(runs)] == owners[length - 1 :]
            yield length, owners[: len(runs)][found], runs[found]
