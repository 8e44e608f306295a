"""One source, tokenized, as a folder of memory-mapped files. FORMAT.md describes the format."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sft_app.data.hashing import digest
from sft_app.data.images.finding import SeenFile
from sft_app.data.store.images import IMAGE_FILES, ImageRow, ImageWriter, StoredImages
from sft_app.notices import Notice
from sft_app.storage.ownership import checksum

# Raise this whenever the files change, or the same input would give other tokens or masks.
FORMAT_VERSION = 3

EXAMPLES = 4  # chats that a store keeps for checking an export

_SCHEMA = pa.schema(
    {
        "record": pa.int64(),
        "part": pa.int32(),  # 0 where the record gave one sample
        "file": pa.int32(),
        "line": pa.int64(),
        "length": pa.int32(),
        "supervised": pa.int32(),
        "group": pa.uint64(),
        "domain": pa.string(),
        "user_id": pa.string(),
        "extras": pa.string(),  # the row's other short values, as JSON
        "weight": pa.float32(),  # the factor of the sample's loss; not in format 1
        # These two exist from format 3 on. `Record` describes them.
        "openings": pa.large_list(pa.uint64()),
        "chat": pa.uint64(),
    }
)
_FILES = ("tokens.bin", "flags.bin", "samples.arrow", "rejected.jsonl")
# Format 1 stores only the text of a notice. Its start gives the kind, and whether it is a warning.
_FORMAT_1_KINDS = {
    "read from ": ("columns", False),
    "skipped for a false label": ("rejected_answer", False),
    "with a preference": ("preferred_only", False),
    "with a system prompt in the row": ("two_system_prompts", False),
    "opening with an assistant's turn": ("opening_answer", False),
    "made into several samples": ("several_samples", False),
    "the header is on line": ("lines_above_header", False),
    "not UTF-8": ("encoding", False),
    "left out, as too large": ("unparsed_file", False),
    "skipped, with no answer": ("no_answer", True),
    "with no value in the column": ("missing_column", True),
    "with a special token spelled out": ("escaped_token", True),
    "with an answer that the template writes": ("unmet_prompt", True),
    "with a list of messages spelled out": ("messages_as_text", True),
    "with an assistant's turn that has neither": ("empty_answer", True),
}


@dataclass(frozen=True)
class Rejection:
    record: int
    file: int
    line: int
    cause: str


@dataclass
class RowNotices:
    """Notices about rows, each with the number of rows that it applies to and the (file, line) of the first."""

    counts: Counter[Notice] = field(default_factory=Counter)
    first: dict[Notice, tuple[int, int]] = field(default_factory=dict)

    def add(self, notice: Notice, file: int, line: int, count: int = 1) -> None:
        self.counts[notice] += count
        self.first.setdefault(notice, (file, line))

    def about_files(self) -> list[tuple[int, Notice]]:
        """The notices that are about a whole file, each with its first file."""
        return [(file, notice) for notice, (file, line) in self.first.items() if not line]


@dataclass
class Chunk:
    """The tokens, samples, rejections and notices of one batch of records."""

    tokens: bytes
    flags: bytes
    samples: list[tuple[Any, ...]]  # rows of _SCHEMA
    rejections: list[Rejection]
    notices: RowNotices
    examples: list[dict[str, Any]] = field(default_factory=list)  # see `Encoder.example`
    images: list[ImageRow] = field(default_factory=list)  # each with the index of its sample in `samples`
    seen_files: list[SeenFile] | None = None  # None if no row names an image


def write_store(folder: Path, chunks: Iterable[Chunk]) -> None:
    notices, rejected_count, examples = RowNotices(), 0, list[dict[str, Any]]()
    token_digest, flag_digest = hashlib.sha256(), hashlib.sha256()
    images, sample_count = None, 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "flags.bin").open("wb") as flags,
        (folder / "rejected.jsonl").open("w", encoding="utf-8") as rejected,
        pa.ipc.new_file(str(folder / "samples.arrow"), _SCHEMA) as samples,
        ExitStack() as stack,
    ):
        for chunk in chunks:
            tokens.write(chunk.tokens)
            flags.write(chunk.flags)
            token_digest.update(chunk.tokens)
            flag_digest.update(chunk.flags)
            if chunk.seen_files is not None:
                images = images or stack.enter_context(closing(ImageWriter(folder)))
                images.write(chunk.images, chunk.seen_files, sample_count)
            sample_count += len(chunk.samples)
            if chunk.samples:
                samples.write_batch(pa.record_batch(list(zip(*chunk.samples, strict=True)), schema=_SCHEMA))
            rejected.writelines(json.dumps(asdict(rejection)) + "\n" for rejection in chunk.rejections)
            examples += chunk.examples[: EXAMPLES - len(examples)]
            rejected_count += len(chunk.rejections)
            for notice, count in chunk.notices.counts.items():
                notices.add(notice, *chunk.notices.first[notice], count)
    names, of_images = (_FILES + IMAGE_FILES, [images.digest.hexdigest()]) if images else (_FILES, [])
    summary = {
        "version": FORMAT_VERSION,
        "fingerprint": digest(token_digest.hexdigest(), flag_digest.hexdigest(), *of_images),
        "images": digest(of_images) if images else "",
        "sizes": {name: (folder / name).stat().st_size for name in names},
        "checksums": {name: checksum(folder / name) for name in names},
        "masks": flag_digest.hexdigest()[:32],
        "chats": examples,
        "examples": {notice.text: notice.example for notice in notices.counts if notice.example},
        "rejected": rejected_count,
        "remarks": [[notice.text, *notices.first[notice], count] for notice, count in notices.counts.items()],
        "kinds": {notice.text: [notice.kind, notice.is_warning] for notice in notices.counts},
    }
    (folder / "store.json").write_text(json.dumps(summary, default=str), encoding="utf-8")


def is_valid(folder: Path) -> bool:
    """Verifies a store's sizes and checksums, which takes about a second for 500 million tokens."""
    try:
        summary = json.loads((folder / "store.json").read_text(encoding="utf-8"))
        names = _FILES + IMAGE_FILES if summary.get("images") else _FILES
        if summary["sizes"] != {name: (folder / name).stat().st_size for name in names}:
            return False
        if summary["version"] == 1:
            hashes = (hashlib.sha256(_mapped(folder / name)).hexdigest() for name in _FILES[:2])
            return bool(summary["fingerprint"] == digest(*hashes))
        return bool(summary["checksums"] == {name: checksum(folder / name) for name in names})
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _mapped(path: Path) -> Any:
    """Arrow's mapping outlives its file descriptor. NumPy's keeps one open, and many sources would use them up."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


class Store:
    """The store in `folder`. `tokens` and `flags` are [tokens]; `records`, `parts`, `lengths`, `offsets` [samples]."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "store.json").read_text(encoding="utf-8"))
        self.folder = folder
        self.fingerprint: str = summary["fingerprint"]
        self.version: int = summary["version"]
        self.examples: list[dict[str, Any]] = summary.get("chats", [])
        self.masks: str = summary.get("masks", "")
        self.images_hash: str = summary.get("images", "")  # empty if no row names an image
        self.images = StoredImages(folder)
        self.rejected_count: int = summary["rejected"]
        self.notices = RowNotices()
        for text, *place_and_count in summary["remarks"]:
            kind, is_warning = summary["kinds"][text] if "kinds" in summary else _format_1_kind(text)
            example = summary.get("examples", {}).get(text, "")
            self.notices.add(Notice(kind, text, is_warning, example), *place_and_count)
        self.tokens: NDArray[np.int32] = np.frombuffer(_mapped(folder / "tokens.bin"), np.int32)
        self.flags: NDArray[np.uint8] = np.frombuffer(_mapped(folder / "flags.bin"), np.uint8)
        self.table = pa.ipc.open_file(_mapped(folder / "samples.arrow")).read_all()
        self.records, self.parts = self.numbers("record"), self.numbers("part")
        self.lengths = self.numbers("length")
        self.offsets = np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        # Another process maps the files again, instead of receiving a copy of them.
        return Store, (self.folder,)

    def numbers(self, column: str) -> NDArray[Any]:
        if column == "weight" and self.version == 1:
            return np.ones(len(self), np.float32)
        return np.asarray(self.table[column].to_numpy())

    def cell(self, column: str, row: int) -> Any:
        return self.table[column][row].as_py()

    def rejections(self) -> Iterator[Rejection]:
        with (self.folder / "rejected.jsonl").open(encoding="utf-8") as lines:
            yield from (Rejection(**json.loads(line)) for line in lines)


def _format_1_kind(text: str) -> tuple[str, bool]:
    return next((kind for start, kind in _FORMAT_1_KINDS.items() if text.startswith(start)), ("rows", False))
