"""From what a row says of an image (a path, a URL or its bytes) to a local file that is known to decode."""

import base64
import binascii
import re
import string
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote, unquote
from urllib.request import Request, urlopen

from sft_app.data.images.files import (
    MAX_BYTES,
    TOO_LARGE,
    BadImage,
    ImageFile,
    content_hash,
    decode,
    keep_copy,
    read_file,
)
from sft_app.errors import InputError
from sft_app.redaction import masked
from sft_app.storage.urls import Url, is_url

ImageSource = str | bytes
_THREADS, _TIMEOUT_SECONDS, _RETRY_SECONDS = 8, 30, (0.5, 2.0)
# fsspec's other protocols open archives, shells and local files. A row may name none of them.
_DOWNLOADED = re.compile(r"(https?|s3|gs|hf)://(?!.*::)", re.IGNORECASE)
_BASE64 = re.compile(r"data:[^,]{0,100};base64,|(?=(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[^.]{60})")


class SeenFile(NamedTuple):
    """A file that a row named, as it was then. A missing one has neither stamp nor hash."""

    path: str
    stamp: str
    hash: str

    def has_changed(self) -> bool:
        """It is read only if its size or its times differ."""
        if _stamp(Path(self.path)) == self.stamp:
            return False
        try:
            return content_hash(read_file(Path(self.path))) != self.hash
        except BadImage:
            return bool(self.hash)


class ImageFinder:
    """Relative paths start at `root`, a folder or a URL. `key` is where the source's settings are, for messages."""

    def __init__(self, root: str, cache: Path, key: str = "") -> None:
        self._root, self._key, self._cache = root, key, cache
        self.seen: list[SeenFile] = []

    def find_all(self, sources: list[ImageSource]) -> dict[ImageSource, ImageFile | BadImage]:
        def attempt(source: ImageSource) -> ImageFile | BadImage:
            try:
                return self.find(source)
            except BadImage as error:
                return error.with_traceback(None)

        distinct = list(dict.fromkeys(sources))
        with ThreadPoolExecutor(_THREADS) as pool:  # decoding and downloading release the interpreter's lock
            return dict(zip(distinct, pool.map(attempt, distinct), strict=True))

    def find(self, source: ImageSource) -> ImageFile:
        name = "in the row"
        try:
            if isinstance(source, bytes):
                return self._copied(source)
            if encoded := _BASE64.match(source):
                return self._copied(_from_base64(source[encoded.end() :]))
            place = unquote(source[len("file://") :]) if source.startswith("file://") else source
            is_relative = not (is_url(place) or place.startswith("/"))
            place = f"{self._root}/{place}" if is_relative else place
            name = masked(place)[:300]
            try:
                return self._copied(_download(place)) if is_url(place) else self._local(Path(place))
            except BadImage as error:
                if is_url(place):
                    self.seen.append(SeenFile(ascii(name)[1:-1], "", ""))
                if is_relative and self._key and str(error) == "does not exist":
                    fixes = f"{self._key}.image_root, or {self._key}.columns.images= if this is no image"
                    raise BadImage(f"{error}. If relative paths start elsewhere, set {fixes}") from None
                raise
        except BadImage as error:
            raise BadImage(f"the image {name} {error}") from None

    def _local(self, path: Path) -> ImageFile:
        stamp, digest = _stamp(path), ""
        try:
            digest = content_hash(content := read_file(path))
            return ImageFile(str(path), digest, *decode(content).size)
        finally:
            self.seen.append(SeenFile(str(path).encode(errors="replace").decode(), stamp, digest))

    def _copied(self, content: bytes) -> ImageFile:
        if len(content) > MAX_BYTES:
            raise BadImage(TOO_LARGE)
        size = decode(content).size  # first, so that nothing but an image is kept
        path = keep_copy(content, self._cache)
        self.seen.append(SeenFile(str(path), _stamp(path), path.name))
        return ImageFile(str(path), path.name, *size)


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars="-_")
    except (binascii.Error, ValueError):
        raise BadImage("is not valid base64") from None


def _download(address: str) -> bytes:
    if not _DOWNLOADED.match(address):
        raise BadImage("has a URL that is not http, https, s3, gs or hf")
    if address.lower().startswith("http"):
        return _get(address, _RETRY_SECONDS)
    try:
        return Url(address).read_bytes(0, MAX_BYTES + 1)
    except FileNotFoundError:
        raise BadImage("does not exist") from None
    except InputError as error:
        raise BadImage(f"cannot be downloaded: {error}") from None


def _get(address: str, waits: tuple[float, ...]) -> bytes:
    """Not through fsspec, which takes every failure for a missing file."""
    try:
        request = Request(quote(address, safe=string.punctuation), headers={"User-Agent": "sft-app"})
        with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(MAX_BYTES + 1))
    except (OSError, ValueError, HTTPException) as error:
        status = error.code if isinstance(error, HTTPError) else None
        if not waits or isinstance(error, ValueError) or (status and status < 500 and status != 429):
            raise BadImage(f"cannot be downloaded ({f'HTTP {status}' if status else type(error).__name__})") from None
    time.sleep(waits[0])
    return _get(address, waits[1:])
