"""Opening a file as people save it: compressed or not, and in any usual encoding."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import chardet
from xopen import xopen

from sft_app.errors import InputError
from sft_app.notices import Notice, warning

_BLOCK = 2**18
_WESTERN = "cp1252"
_WINDOWS = {*(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1259))), "gb18030", "big5hkscs"}
_CLOSE, _LEAST_CONFIDENCE = 0.85, 0.015  # chardet gives a right code page 0.02 to 0.8
_NOT_WESTERN = re.compile(rb"[\x81-\x84\x86-\x90\x98-\x9f]|[\x80-\xff]{3}")  # rare signs, or three accents in a row
_WINDOWS_SIGNS = "€£°…“”–—•\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}\xa0".encode(_WESTERN)
_LONG_ASCII = re.compile(rb"(?<=[\0-\x7f]{16})[\0-\x7f]+(?=[\0-\x7f]{16})")
_NOT_ASCII, UNDECODED = re.compile(r"[^\x00-\x7f]"), re.compile("[\udc80-\udcff]")


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file, and its content once decompressed. It is opened without its name, since suffixes are often wrong."""
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as content:
        yield raw, content


def open_text(stream: BinaryIO, name: str, notices: list[Notice], encoding: str | None, fix: str) -> io.TextIOWrapper:
    """Line ends are left as they are. Bytes that do not decode become lone surrogates, which fail their row.

    `fix` says what to do about a wrong or unknown encoding.
    """
    if encoding is None and (sample := _block_that_is_not_utf8(stream)):
        guesses = chardet.detect_all(sample, True, max_bytes=_BLOCK, prefer_superset=True, compat_names=False)
        if guesses[0]["encoding"] is None:
            raise InputError(
                f"{name} is a binary file, such as an archive. Save it as JSONL, JSON, CSV, XLSX, Parquet or Arrow. "
                f"If it is text, {fix}."
            )
        least = max(guesses[0]["confidence"] * _CLOSE, _LEAST_CONFIDENCE)
        likely = [str(guess["encoding"]) for guess in guesses if guess["confidence"] >= least]
        if likely and likely[0].startswith(("utf-16", "utf-32")):
            encoding = likely[0]
        elif line := _first_line_in_a_code_page(stream):
            encoding = _windows_page(likely, sample, f"{name}:{line[0]}", line[1], fix)
            text = f"not Unicode, so read as {encoding}. If this looks wrong, {fix}"
            notices.append(warning("encoding", text, _excerpt(line[1], encoding)))
    stream.seek(0)
    return io.TextIOWrapper(stream, _skipping_bom(encoding or "utf-8"), "surrogateescape", newline="")


def _skipping_bom(encoding: str) -> str:
    return "utf-8-sig" if encoding.lower().replace("_", "-") in ("ascii", "utf-8", "utf8") else encoding


def _block_that_is_not_utf8(stream: BinaryIO) -> bytes | None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for number, block in enumerate(iter(partial(stream.read, _BLOCK), b"")):
            if number == 0 and b"\0" in block:  # UTF-16 of plain English is valid UTF-8 too
                return block
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return _LONG_ASCII.sub(b" ", error.object)  # long ASCII runs would hide the words that show the code page
    return None


def _first_line_in_a_code_page(stream: BinaryIO) -> tuple[int, bytes] | None:
    """The first line that is not UTF-8. None if some line is mostly UTF-8, which a code page would silently garble."""
    stream.seek(0)
    first = None
    for number, line in enumerate(stream, 1):
        if not line.isascii():
            text = line.decode(errors="surrogateescape")
            if len(_NOT_ASCII.findall(text)) >= 2 * len(UNDECODED.findall(text)):
                return None
            first = first or (number, line)
    return first


def _windows_page(likely: list[str], sample: bytes, place: str, line: bytes, fix: str) -> str:
    pages = [page for page in likely if page in _WINDOWS]
    # Quotes, dashes and a lone accent do not identify a language.
    if sample.translate(None, _WINDOWS_SIGNS).isascii() or not (likely or _NOT_WESTERN.search(sample)):
        return _WESTERN
    if _WESTERN in pages and sample.decode(pages[0], "replace") == sample.decode(_WESTERN, "replace"):
        return _WESTERN
    if pages and _WESTERN not in pages:
        return pages[0]
    readings = "".join(f"\n  as {page}: {_excerpt(line, page)}" for page in (pages or likely)[:3])
    raise InputError(f"{place}: the text is not UTF-8, and its encoding is unclear. To go on, {fix}.{readings}")


def _excerpt(line: bytes, encoding: str) -> str:
    text = line.decode(encoding, "replace")
    start = found.start() if (found := _NOT_ASCII.search(text)) else 0
    return text[max(start - 40, 0) : start + 60].strip()
