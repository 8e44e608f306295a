"""Turns a batch of records into a chunk of a store."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from sft_app.data.chat.encoding import Encoder, supervised_count
from sft_app.data.chat.template import USE_CHATML
from sft_app.data.conversation import IMAGE, BadRow, Conversation, SkippedRow
from sft_app.data.images.files import BadImage, ImageFile
from sft_app.data.images.finding import ImageFinder, ImageSource
from sft_app.data.notices import HAS_COLUMN
from sft_app.data.readers.reading import Batch
from sft_app.data.records.reader import Record, RecordReader
from sft_app.data.sources.files import Source, cache_folder
from sft_app.data.store.format import Chunk, Rejection, RowNotices
from sft_app.data.store.images import image_row
from sft_app.errors import InputError
from sft_app.notices import Notice

_KEPT_IF_SKIPPED = (HAS_COLUMN, "unused_key", "unused_column")  # they may explain why a row was skipped


def tokenize_batch(
    batch: Batch, source: Source, reader: RecordReader, encoder: Encoder, examples_left: Iterator[int]
) -> Chunk:
    """Tokenizes the rows. Until `examples_left` is exhausted, it also makes examples for the export's check."""
    chunk, tokens, flags = Chunk(b"", b"", [], [], RowNotices()), array("i"), bytearray()
    for notice in batch.notices:
        chunk.notices.add(notice, batch.file, 0)
    records, processor = [_read(reader, row.value) for row in batch.rows], encoder.chat.processor
    files: Mapping[ImageSource, ImageFile | BadImage] = {}
    if wanted := [image for record, _ in records if (chat := _with_images(record)) for image in chat.images]:
        finder = ImageFinder(source.image_roots[batch.file], cache_folder(encoder.options), source.key)
        files, chunk.seen_files = finder.find_all(wanted if processor.loaded else []), finder.seen

    for number, ((line, *_), (record, found)) in enumerate(zip(batch.rows, records, strict=True), batch.first_record):
        weights: list[float] = []
        try:
            if isinstance(record, Exception):
                raise record
            if chat := _with_images(record):
                if not processor.loaded:
                    raise BadRow(
                        f"the row has an image, and {encoder.chat.model_name} takes none. Set model.name to a "
                        f"vision-language model, or {source.key}.columns.images= if the text stands without it"
                    )
                _use_files(chat, files)
            encoded = encoder.encode(record.example, found, weights)
        except BadRow as error:
            chunk.rejections.append(Rejection(number, batch.file, line, _worded(error, record)))
            encoded, found = [], [notice for notice in found if notice.kind == HAS_COLUMN]
        except SkippedRow as skipped:
            encoded, found = [], [skipped.notice, *(notice for notice in found if notice.kind in _KEPT_IF_SKIPPED)]
        except InputError as error:
            raise InputError(f"{source.file_names[batch.file]}:{line}: {_worded(error, record)}") from None
        for notice in dict.fromkeys(found):
            chunk.notices.add(notice, batch.file, line)
        if not encoded or isinstance(record, Exception):
            continue
        if next(examples_left, 0) > 0 and (example := encoder.example(record.example, encoded, found)):
            chunk.examples.append(example)
        for part, (ids, sample_flags) in enumerate(encoded, int(len(encoded) > 1)):
            for image in encoder.place_images(chat, (ids, sample_flags)) if chat else ():
                chunk.images.append(image_row(len(chunk.samples), ids, image))
            tokens.fromlist(ids)
            flags += sample_flags
            sizes = (len(ids), supervised_count(sample_flags))
            labels = (record.group, record.domain, record.user_id, record.extras)
            weight = record.weight * weights[max(part - 1, 0)]
            chunk.samples.append(
                (number, part, batch.file, line, *sizes, *labels, weight, record.openings, record.chat)
            )
    chunk.tokens, chunk.flags = tokens.tobytes(), bytes(flags)
    return chunk


def _read(reader: RecordReader, value: Any) -> tuple[Record | Exception, list[Notice]]:
    """All rows are read before any is tokenized, so that their images can be fetched side by side."""
    found: list[Notice] = []
    try:
        return reader.read(value, found), found
    except (BadRow, SkippedRow, InputError) as error:
        return error, found


def _with_images(record: Record | Exception) -> Conversation | None:
    chat = None if isinstance(record, Exception) else record.example
    return chat if isinstance(chat, Conversation) and chat.images else None


def _worded(error: Exception, record: Record | Exception) -> str:
    """The bundled template has no place for an image, so it is no way out for such a row."""
    return str(error).replace(USE_CHATML, "model.chat_template=FILE") if _with_images(record) else str(error)


def _use_files(chat: Conversation, files: Mapping[ImageSource, ImageFile | BadImage]) -> None:
    for message in chat.messages:
        message.images = tuple(files[source] for source in message.images)
        if fault := next((file for file in message.images if isinstance(file, BadImage)), None):
            raise BadRow(str(fault))
        if message.images and message.content.count(IMAGE) != len(message.images):
            raise BadRow("the text beside an image has the noncharacter U+FDD3; remove it")
