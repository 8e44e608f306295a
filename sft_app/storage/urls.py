"""Files behind URLs such as s3:// and gs://, through fsspec. Every call is retried while the network is at fault."""

import errno
import io
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

from sft_app.console import warn
from sft_app.errors import CommandError, InputError, NetworkError
from sft_app.redaction import masked

T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60, 60, 120)
_READ_BYTES = 2**23
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOTDIR, errno.EISDIR)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Matches the names of authentication errors, since each protocol's library has different error classes.
_REFUSED = re.compile("Permission|Credentials|RefreshError|ProfileNotFound|SSO|TokenRetrieval|NonRetryable")


def is_url(text: object) -> bool:
    return isinstance(text, str) and re.match(r"[a-z][a-z0-9+]+://", text, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Url:
    """The part of `Path`'s interface that a run needs, for a URL. `str` masks any password in it.

    UPath would not do: it neither retries nor masks, and its `exists` can take an outage for a missing file.
    """

    address: str
    retries: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        return masked(self.address)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.address}/{name}")

    @property
    def name(self) -> str:
        return self.address.partition("?")[0].rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.address.rpartition("/")[0])

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def without_retries(self) -> "Url":
        return Url(self.address, retries=False)

    def resolve(self) -> "Url":
        return self

    def info(self) -> dict[str, Any]:
        """What the store knows about this file or folder. It is empty if there is none."""
        try:
            return dict(self._call(lambda fs, path: fs.info(path)))
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self.info())

    def is_file(self) -> bool:
        return self.info().get("type") == "file"

    def is_dir(self) -> bool:
        return self.info().get("type") == "directory"

    def files(self, pattern: str = "**") -> dict[str, dict[str, Any]]:
        """The files under this folder that match `pattern`: each relative name with its `info`."""

        def find(fs: Any, path: str) -> dict[str, dict[str, Any]]:
            found = fs.find(path, detail=True) if pattern == "**" else fs.glob(f"{path}/{pattern}", detail=True)
            inside = (name for name in found if name.startswith(f"{path}/") and not name.endswith("/"))
            return {name.removeprefix(f"{path}/"): found[name] for name in inside if found[name]["type"] == "file"}

        try:
            files = self._call(find)
        except FileNotFoundError:
            return {}
        # An object may have any name, and these become local paths.
        if odd := next((name for name in files if {"..", ""} & set(name.split("/"))), None):
            raise InputError(f"{self / odd} has a name that no file can have. Rename or remove it.")
        return files

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._call(lambda fs, path: fs.cat_file(path, start=start, end=end)))

    def glob(self, pattern: str) -> list["Url"]:
        return [self / name for name in self.files(pattern)]

    def open(self, mode: str) -> IO[bytes]:
        assert mode == "rb"
        return io.BufferedReader(_RangeReader(self, self._call(lambda fs, path: fs.size(path))), _READ_BYTES)

    def write_bytes(self, content: bytes) -> None:
        self._write(lambda fs, path: fs.pipe_file(path, content))

    def upload(self, file: Path) -> None:
        self._write(lambda fs, path: fs.put_file(str(file), path))

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda fs, path: fs.get_file(path, str(file)))

    def unlink(self) -> None:
        if self.is_file():
            with suppress(FileNotFoundError):  # another job was faster
                self._call(lambda fs, path: fs.rm_file(path), is_change=True)

    def remove_folder(self) -> None:
        for name in sorted(self.files(), reverse=True):  # the reverse of how a folder is published
            (self / name).unlink()

    def rename(self, folder: "Url") -> None:
        """Moves a folder by copying its files and then deleting them, so it is not atomic."""
        for name in self.files():
            (self / name)._copy(folder / name)
        self.remove_folder()

    def _copy(self, target: "Url") -> None:
        target._write(lambda fs, path: fs.cp_file(fs._strip_protocol(self.address), path))

    def _write(self, call: Callable[[Any, str], object]) -> None:
        try:
            self._call(call, is_change=True)
        except FileNotFoundError:
            raise InputError(f"{self} cannot be written, as there is no such bucket. Create it first.") from None

    def _call(self, call: Callable[[Any, str], T], *, is_change: bool = False) -> T:
        fs, waits = _file_system(*self.address.split("/")[:3:2], os.getpid()), list(RETRY_SECONDS) * self.retries
        while True:
            try:
                for folder, guard in list(WRITE_GUARDS.items()) if is_change else ():
                    if self.address.startswith(f"{folder.address}/"):
                        guard(self)
                return call(fs, fs._strip_protocol(self.address))
            except (FileNotFoundError, CommandError):
                raise
            except Exception as error:  # the protocols' libraries share no narrower base
                # Only the error's type is shown, since a server's message may quote the key.
                cause = type(error).__name__
                if _REFUSED.search(cause) or _status(error) in (401, 403):
                    raise InputError(
                        f"{self} cannot be accessed: the credentials are missing, wrong, or lack a permission "
                        f"({cause}). Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
                        "AWS_ENDPOINT_URL, or GOOGLE_APPLICATION_CREDENTIALS."
                    ) from None
                if isinstance(error, OSError) and error.errno in _LOCAL_FAULTS:
                    raise
                if isinstance(error, NotImplementedError | ValueError) or "ParamValidation" in cause:
                    raise InputError(f"{self} cannot be used ({cause}). Check the URL.") from None
                if not waits:
                    raise NetworkError(f"{self} stayed out of reach ({cause}). Run the same command again.") from None
                if len(waits) == len(RETRY_SECONDS):
                    warn(f"{self} is out of reach ({cause}). Trying again for {sum(waits):.0f} s.")
                time.sleep(waits.pop(0))


Location: TypeAlias = Path | Url

# For each guarded folder, a function that runs before every attempt to write or delete in it, and raises to forbid it.
WRITE_GUARDS: dict[Url, Callable[[Url], None]] = {}


def location(text: str | Location) -> Location:
    if isinstance(text, Url):
        return text
    return Url(str(text).rstrip("/")) if is_url(text) else Path(text).expanduser()


def spelled(place: Location) -> str:
    """The location as text for a config. Unlike `str`, it does not mask a password."""
    return place.address if isinstance(place, Url) else str(place)


@cache
def _file_system(scheme: str, host: str, _process: int) -> Any:
    import fsspec

    protocol = scheme.removesuffix(":")
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol in ("file", "local"):
        options["auto_mkdir"] = True
    try:
        return fsspec.url_to_fs(f"{scheme}//{host}/", **options)[0]
    except ImportError as error:
        fix = f"Install it with: pip install 'sft-app[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else str(error)
        raise InputError(f"{protocol}:// needs another package. {fix}") from None
    except Exception as error:  # some protocols log in at once
        raise InputError(
            f"{masked(f'{scheme}//{host}')} cannot be opened: {masked(str(error))}. Check the URL."
        ) from None


def _status(error: Exception) -> object:
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs keeps no status for a 403
        return 403
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None) or getattr(error, "code", None)


def forget_credentials() -> None:
    """Drops the cached connections, so that the next call reads the credentials from the environment again."""
    _file_system.cache_clear()


class _RangeReader(io.RawIOBase):
    """A seekable remote file. Each read is one range request, and is retried separately."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._position + 8 * _READ_BYTES, self._size)
        content = self._url.read_bytes(self._position, end) if end > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
