"""Opening a file as people save it: compressed or not, and in any usual encoding."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import chardet
from xopen import xopen

from sft_app.errors import InputError
from sft_app.notices import Notice, warning

_BLOCK = 2**18
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030"),
)


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file, and its content once decompressed. It is opened without its name, since suffixes are often wrong."""
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as content:
        yield raw, content


def open_text(stream: BinaryIO, name: str, notices: list[Notice], encoding: str | None, key: str) -> io.TextIOWrapper:
    """Line ends are left as they are. Bytes that do not decode become lone surrogates, which fail their row."""
    if encoding is None:
        sample = _telling_block(stream)
        encoding = chardet.detect(sample, max_bytes=_BLOCK, include_encodings=_ENCODINGS, no_match_encoding="utf-8")[
            "encoding"
        ]
        if encoding is None:
            raise InputError(
                f"{name} is a binary file, such as an archive. Save it as JSONL, JSON, CSV, XLSX, Parquet or Arrow. "
                f"If it is text, set {key}.encoding."
            )
        if not encoding.lower().startswith(("utf", "ascii")):
            line = re.search(r".{0,40}[^\x00-\x7f].{0,60}", sample.decode(encoding, "replace"))
            text = f"not Unicode, so read as {encoding}, which is a guess. If this looks wrong, set {key}.encoding"
            notices.append(warning("encoding", text, line[0].strip() if line else ""))
    stream.seek(0)
    return io.TextIOWrapper(stream, _without_mark(encoding), "surrogateescape", newline="")


def _without_mark(encoding: str) -> str:
    return "utf-8-sig" if encoding.lower().replace("_", "-") in ("ascii", "utf-8", "utf8") else encoding


def _telling_block(stream: BinaryIO) -> bytes:
    """The first that is not all ASCII. An accent may come late."""
    first = block = stream.read(_BLOCK)
    while block and block.isascii():
        block = stream.read(_BLOCK)
    return block or first
