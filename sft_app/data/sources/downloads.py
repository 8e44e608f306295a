"""Data behind a URL. It is downloaded into the cache, and again only once the server reports a change."""

import filecmp
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock

from sft_app.data.hashing import digest
from sft_app.errors import InputError
from sft_app.storage.urls import Url

_THREADS = 8
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "Last-Modified", "blob_id")


def download(address: str, cache: Path, setting: str) -> tuple[Path, Url, Path]:
    """Downloads a file, folder or glob. Returns the local path to read, the remote folder, and its local copy."""
    url = Url(address.rstrip("/"))
    wildcard = None if address.startswith("http") else re.search(r"/([^/]*[*?\[].*)", url.address)
    if wildcard:
        root = Url(url.address[: wildcard.start()])
        files = root.files(wildcard[1])
        sources = {name: root / name for name in files}
    elif (info := url.info()).get("type") == "file":
        root, files, sources = url.parent, {url.name: info}, {url.name: url}
    else:
        root, files = url, url.files()
        # The files in a run's folder are never data.
        runs = tuple(name.removesuffix("run.json") for name in files if f"/{name}".endswith("/run.json"))
        sources = {name: root / name for name in files if not name.startswith(runs)}
    if not sources:
        raise InputError(f"{setting} does not exist, or has no files. Check the URL, and the credentials.")
    folder = cache / "downloads" / digest(str(url))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            _update(folder, sources, {name: _version(files[name]) for name in sources})
    except OSError as error:
        raise InputError(f"{url} cannot be saved in {cache} ({error.strerror or error}). Set data.cache_dir.") from None
    is_file = not wildcard and sources == {url.name: url}
    return folder / url.name if is_file else folder / "**" if wildcard else folder, root, folder


def _version(info: dict[str, Any]) -> str | None:
    known = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    return digest(info.get("size"), known) if known else None


def _update(folder: Path, sources: dict[str, Url], versions: dict[str, str | None]) -> None:
    index = folder.with_suffix(".json")
    try:
        before = json.loads(index.read_bytes())
    except (OSError, ValueError):
        before = {}

    def fetch(name: str) -> None:
        path, partial = folder / name, folder.with_suffix(f".{digest(name)}.partial")
        if versions[name] and before.get(name) == versions[name] and path.is_file():
            return
        sources[name].download(partial)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and filecmp.cmp(partial, path, shallow=False):
            partial.unlink()  # another rank may be reading the old one
        else:
            partial.replace(path)

    index.unlink(missing_ok=True)
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.relative_to(folder).as_posix() not in sources:
            path.unlink()
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fetch, sources))
    index.write_text(json.dumps(versions), encoding="utf-8")
