"""Hub data sets as local files. `datasets` says which files make a split, and the answer is kept in the cache."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sft_app.config.data import SourceConfig
from sft_app.data.hashing import digest
from sft_app.errors import CommandError, InputError, NetworkError
from sft_app.hub.calls import is_commit, is_offline, one_line, with_retries
from sft_app.notices import Notice, warning

# `datasets` would retype the cells of these: 007 to 7, NA to null, dates to timestamps.
_TEXT_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".jsonl.gz", ".json.gz", ".csv.gz", ".tsv.gz")
_DOWNLOAD_THREADS = 8


@dataclass(frozen=True)
class Resolution:
    """The files of one split. It holds no absolute path, since a container mounts the caches elsewhere."""

    commit: str | None  # None for what `datasets` had in its cache, offline
    in_repository: bool  # otherwise the files are in the cache of `datasets`
    files: dict[str, str]  # by the name to show


@dataclass(frozen=True)
class HubSplit:
    """Fetches the first of `splits` that a Hub data set has."""

    options: SourceConfig
    splits: tuple[str, ...]
    key: str  # where the options are in the config, for messages
    cache: Path

    def fetch(self, known: Resolution | None, notices: list[Notice]) -> tuple[Resolution, dict[str, Path]]:
        """`known` is rank 0's resolution. A commit that is resolved and downloaded costs no call to the Hub."""
        try:
            revision = known.commit if known else self._current_revision(notices)
            resolution = known or self._recorded(revision)
            if resolution is None or (files := self._files(resolution)) is None:
                commit = resolution.commit if resolution else revision
                resolution = with_retries(lambda: self._resolve(commit), self.name)
                files = self._files(resolution) or {}
        except CommandError:
            raise
        except Exception as error:  # the Hub client, fsspec and `datasets` share no narrower base
            raise self._explained(error) from error
        if known is None and resolution.commit:
            self._record(resolution)
        return resolution, files

    @property
    def name(self) -> str:
        return str(self.options.path)

    def _current_revision(self, notices: list[Notice]) -> str | None:
        from huggingface_hub import HfApi

        asked = self.options.revision
        if is_commit(asked) or is_offline():
            return asked
        try:
            return with_retries(lambda: HfApi().dataset_info(self.name, revision=asked, timeout=30).sha, self.name)
        except NetworkError:
            if (earlier := self._recorded(asked)) is None:
                raise
            text = f"The Hub cannot be reached, so {self.name} is read as last fetched, at {earlier.commit}."
            notices.append(warning("hub_unreachable", text))
            return earlier.commit

    def _resolve(self, commit: str | None) -> Resolution:
        import datasets

        datasets.disable_progress_bars()
        builder = datasets.load_dataset_builder(self.name, self.options.config, revision=commit)
        # When a call fails, `datasets` turns to whichever revision it converted last.
        if type(builder).__name__ == "Cache" and commit not in (None, builder.hash):
            raise ConnectionError("the cache of `datasets` holds another revision")
        remote = builder.config.data_files or {}
        split = self._choose([str(name) for name in remote or builder.info.splits or ()])
        urls = [str(url) for url in remote.get(split, ())]
        plain = urls and all(url.endswith((*_TEXT_SUFFIXES, ".parquet")) for url in urls)
        if plain and not getattr(builder.config, "field", None):
            prefix = f"hf://datasets/{self.name}@{commit}/"
            if all(url.startswith(prefix) for url in urls):
                return Resolution(commit, True, {url: url.removeprefix(prefix) for url in urls})
            paths = datasets.DownloadManager().download(urls)
        else:
            builder.download_and_prepare()
            urls = paths = [entry["filename"] for entry in builder.as_dataset(split).cache_files]
        relative = [os.path.relpath(path, _datasets_cache()) for path in paths]
        return Resolution(commit, False, dict(zip(urls, relative, strict=True)))

    def _choose(self, available: list[str]) -> str:
        for name in self.splits:
            if name in available:
                return name
        raise InputError(
            f"{self.name} has no split '{self.splits[0]}'. Set {self.key}.split to one of: {', '.join(available)}."
        )

    def _files(self, resolution: Resolution) -> dict[str, Path] | None:
        """The local files of a resolution, or None if `datasets` has to make them again."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

        if not resolution.in_repository:
            root = _datasets_cache()
            files = {name: Path(os.path.normpath(root / file)) for name, file in resolution.files.items()}
            return files if all(path.is_file() for path in files.values()) else None

        def download(file: str) -> Path:
            place: dict[str, Any] = {"repo_type": "dataset", "revision": resolution.commit}
            return Path(with_retries(lambda: hf_hub_download(self.name, file, **place), self.name))

        with disable_progress_bars(), ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
            return dict(zip(resolution.files, pool.map(download, resolution.files.values()), strict=True))

    def _record_path(self, revision: str | None) -> Path:
        return self.cache / "hub" / f"{digest(self.name, self.options.config, self.splits, revision or 'main')}.json"

    def _recorded(self, revision: str | None) -> Resolution | None:
        try:
            return Resolution(**json.loads(self._record_path(revision).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def _record(self, resolution: Resolution) -> None:
        for revision in {self.options.revision, resolution.commit}:
            if self._recorded(revision) != resolution:
                path = self._record_path(revision)
                temporary = path.with_suffix(f".{uuid.uuid4().hex}.partial")
                with suppress(OSError):  # a filled cache may be read-only
                    path.parent.mkdir(parents=True, exist_ok=True)
                    temporary.write_text(json.dumps(asdict(resolution)), encoding="utf-8")
                    temporary.replace(path)

    def _explained(self, error: Exception) -> InputError:
        if is_offline():
            return InputError(
                f"{self.name} is not a file or folder, HF_HUB_OFFLINE is set, and no such data set has been fetched. "
                "Run `sft-app prepare` without it first, with the same overrides, data.cache_dir and HF_HOME."
            )
        keys = f"{self.key}.path, {self.key}.config and {self.key}.revision"
        return InputError(
            f"{self.name} is not a file or folder, and could not be loaded as a Hub data set: {one_line(error)}\n"
            f"Check {keys if len(self.splits) == 1 else 'data.val_path and data.val_revision'}. "
            "A private or gated data set needs `hf auth login`."
        )


def _datasets_cache() -> Path:
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE).expanduser()
