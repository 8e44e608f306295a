"""Opening text as people save it: compressed or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import gzip
import io
import re
from typing import BinaryIO, cast

from sft_app.errors import InputError
from sft_app.notices import Notice

_BLOCK = 2**20
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # begins with UTF-16's mark, so it is tried first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_UTF8_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has accents and typographic signs one or two at a time. Other alphabets come in runs.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]")


def open_text(raw: BinaryIO, name: str, notices: list[Notice]) -> io.TextIOWrapper:
    """Line ends are left as they are. Bytes that do not decode become lone surrogates, which fail their row."""
    stream = raw
    if _head(raw, 2) == b"\x1f\x8b":
        stream = cast(BinaryIO, gzip.GzipFile(fileobj=raw, mode="rb"))
    encoding = _encoding(stream, name)
    if encoding == "cp1252":
        notices.append(Notice("encoding", "not UTF-8, so read as Windows-1252"))
    stream.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    return io.TextIOWrapper(stream, encoding, errors, newline="")


def _head(stream: BinaryIO, size: int) -> bytes:
    head = stream.read(size)
    stream.seek(0)
    return head


def _encoding(stream: BinaryIO, name: str) -> str:
    head = _head(stream, 4096)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 4 + len(head) // 32:
        return "utf-16-be" if even > odd else "utf-16-le"
    if len(_CONTROL_BYTE.findall(head)) > 8 + len(head) // 32 or head.startswith(
        (b"PK\x03\x04", b"BZh9", b"\x28\xb5\x2f\xfd", b"%PDF")
    ):
        raise InputError(
            f"{name} is a binary file, such as a workbook or an archive. "
            "Save it as JSONL, JSON, CSV, Parquet or Arrow; of the compressed formats, gzip is read."
        )

    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    any_wide = foreign = False
    while block := stream.read(_BLOCK):
        if not block.isascii() and _UTF8_CHARACTER.search(decoder.decode(block)):
            return "utf-8"
        any_wide |= not block.isascii()
        foreign = foreign or (any_wide and bool(_NOT_WESTERN.search(block)))
    if foreign:
        raise InputError(f"{name} is not UTF-8, and does not look like Windows-1252 either. Save it as UTF-8.")
    return "cp1252" if any_wide else "utf-8"
