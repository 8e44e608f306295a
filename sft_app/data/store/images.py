"""A store's two tables of images: where each is in its sample, and the files that the rows named."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sft_app.data.images.files import ImageFile, PlacedImage
from sft_app.data.images.finding import SeenFile
from sft_app.storage.urls import is_url

IMAGE_FILES = ("images.arrow", "image_files.arrow")
_PLACED = pa.schema(
    {
        "sample": pa.int64(),
        "start": pa.int32(),
        "end": pa.int32(),
        "path": pa.string(),
        "hash": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "pixel_values": pa.int64(),
        "key": pa.uint64(),  # the start of `hash`
        "prefix": pa.uint64(),  # a hash of the image and of the tokens before it
    }
)
_SEEN = pa.schema(dict.fromkeys(SeenFile._fields, pa.string()))
ImageRow = tuple[Any, ...]


def image_row(sample: int, ids: list[int], image: PlacedImage) -> ImageRow:
    prefix = hashlib.blake2b(f"{ids[: image.start]}{image.file.hash}".encode(), digest_size=8).digest()
    return (
        sample,
        image.start,
        image.end,
        *image.file,
        image.pixel_values,
        int(image.file.hash[:16], 16),
        int.from_bytes(prefix),
    )


class ImageWriter:
    def __init__(self, folder: Path) -> None:
        schemas = zip(IMAGE_FILES, (_PLACED, _SEEN), strict=True)
        self._placed, self._seen = (pa.ipc.new_file(str(folder / name), schema) for name, schema in schemas)
        self.digest = hashlib.sha256()

    def write(self, rows: list[ImageRow], seen: list[SeenFile], first_sample: int) -> None:
        rows = [(first_sample + sample, *rest) for sample, *rest in rows]
        self.digest.update("".join(f"{row[:2]}{row[4]}" for row in rows).encode())
        for writer, schema, entries in ((self._placed, _PLACED, rows), (self._seen, _SEEN, seen)):
            if entries:
                writer.write_batch(pa.record_batch(list(zip(*entries, strict=True)), schema=schema))

    def close(self) -> None:
        self._placed.close()
        self._seen.close()


class StoredImages:
    """The tables of the store in `folder`. One with no images has none, and this is then empty."""

    def __init__(self, folder: Path) -> None:
        def read(name: str, schema: Any) -> Any:
            if not (folder / name).is_file():
                return schema.empty_table()
            with pa.memory_map(str(folder / name)) as file:
                return pa.ipc.open_file(file.read_buffer()).read_all()

        self._placed, self._seen = map(read, IMAGE_FILES, (_PLACED, _SEEN))
        self.samples = self.numbers("sample")

    def __len__(self) -> int:
        return len(self.samples)

    def numbers(self, column: str) -> NDArray[Any]:
        return np.asarray(self._placed[column].to_numpy())

    def of(self, sample: int) -> list[PlacedImage]:
        if not len(self):
            return []
        first, end = np.searchsorted(self.samples, [sample, sample + 1]).tolist()
        return [
            PlacedImage(
                row["start"], row["end"], ImageFile(*(row[name] for name in ImageFile._fields)), row["pixel_values"]
            )
            for row in self._placed.slice(first, end - first).to_pylist()
        ]

    def changed_files(self, *, downloads: bool = False) -> Iterator[str]:
        """The files that have changed, gone or appeared, and with `downloads` the URLs that failed."""
        for batch in self._seen.to_batches():
            files = (SeenFile(**row) for row in batch.to_pylist())
            yield from (file.path for file in files if (downloads if is_url(file.path) else file.has_changed()))
