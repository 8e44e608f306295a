"""From a path in the config to a list of files. Quick, so that a wrong path is reported before any heavy work."""

import glob
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sft_app.config.data import ColumnsConfig, DataConfig, SourceConfig
from sft_app.data.hashing import digest
from sft_app.data.sources.downloads import download
from sft_app.data.sources.folders import (
    VALIDATION_SPLITS,
    find_python_files,
    folder_files,
    format_suffix,
    standard_library,
    without_results,
)
from sft_app.data.sources.hub import HubSplit, Resolution
from sft_app.data.sources.text_files import UNDECODED, open_text
from sft_app.errors import InputError
from sft_app.notices import Notice
from sft_app.storage.urls import is_url

DEFAULT_SOURCE = "data"
VALIDATION_SOURCE = "validation"


class FileStamp(NamedTuple):
    """Identifies a file, also across nodes on a shared disk. A copy has another `inode` and `changed_ns`."""

    size: int
    modified_ns: int
    inode: int
    changed_ns: int


def file_stamp(path: Path) -> FileStamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return FileStamp(stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns)


@dataclass(frozen=True)
class Source:
    name: str
    key: str  # where its options are in the config, for messages
    options: SourceConfig
    files: dict[str, Path]  # by the name to show
    domain: str
    system: str | None = None
    resolution: Resolution | None = None  # of a Hub data set
    notices: tuple[Notice, ...] = ()
    stamps: tuple[FileStamp | None, ...] = ()  # of the files, from before they were hashed or read
    hashes: tuple[str, ...] | None = None  # of the files, if some rank has already computed them

    @property
    def revision(self) -> str | None:
        return self.resolution.commit if self.resolution else None

    @cached_property
    def file_names(self) -> tuple[str, ...]:
        return tuple(self.files)

    @cached_property
    def image_roots(self) -> tuple[str, ...]:
        """For each file, the folder or URL at which its relative image paths start."""

        def root(name: str, path: Path) -> str:
            if (given := self.options.image_root) is not None:
                return given.rstrip("/") if is_url(given) else str(Path(given).expanduser().absolute())
            return name.partition("?")[0].rpartition("/")[0] if is_url(name) else str(path.absolute().parent)

        return tuple(root(name, path) for name, path in self.files.items())

    def relative_name(self, path: Path) -> str:
        root = Path(self.options.path).expanduser() if self.options.path else standard_library()
        return path.relative_to(root).as_posix() if path != root else path.name

    def hash_files(self) -> tuple[str, ...]:
        contents = []
        for name, path in self.files.items():
            try:
                with path.open("rb") as file:
                    contents.append(hashlib.file_digest(file, "sha256").hexdigest())
            except OSError as error:
                raise InputError(f"{name} cannot be read ({error.strerror}). Check its permissions.") from error
        return tuple(contents)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' content, and of the options that say how to read it."""
        contents = self.hashes or self.hash_files()
        names = [self.relative_name(path) for path in self.files.values() if self.options.kind == "python"]
        options, columns = self.options, asdict(self.options.columns)
        # Options that came after the first release count only when set, so that its runs keep their fingerprints.
        later = {role: columns.pop(role) for role in ("weight", "documents", "images")}
        later |= {name: getattr(options, name) for name in ("encoding", "filter", "sheet", "hidden_rows")}
        later = {name: value for name, value in (later | asdict(options.format)).items() if value is not None}
        return digest(contents, names, options.kind, columns, options.raw, self.system, *([later] if later else []))


def find_sources(data: DataConfig, resolutions: Mapping[str, Resolution] | None = None) -> list[Source]:
    """The training sources, then the one of `data.val_path`, if that is set. `resolutions` are rank 0's, by source."""

    def find(name: str, key: str, options: SourceConfig, *, validation: bool = False) -> Source:
        return find_source(name, key, options, data, (resolutions or {}).get(name), validation=validation)

    if data.has_default_source:
        sources = [find(DEFAULT_SOURCE, "data", data.default_source())]
    elif data.sources:
        sources = [find(name, f"data.sources.{name}", options) for name, options in data.sources.items()]
    else:
        raise InputError("There is no data. Set data.path=FILE, or try +experiment=code_sft.")
    if data.val_path is None:
        return sources
    if VALIDATION_SOURCE in (source.name for source in sources):
        raise InputError(f"The name '{VALIDATION_SOURCE}' is taken by data.val_path. Rename that source.")
    # Beside a single source, validation data is read in the same way and belongs to the same domain.
    if len(sources) == 1:
        key, options = sources[0].key, replace(sources[0].options, domain=sources[0].domain)
    else:
        key, options = "data", data.default_source()
    if options.path == data.val_path:
        options = replace(options, revision=sources[0].revision)
    elif options.path is not None:
        options = replace(options, config=None, revision=None)
    options = replace(options, path=data.val_path, split=None, weight=None, fraction=None, max_rows=None)
    options = replace(options, columns=replace(options.columns, weight=None))
    options = replace(options, revision=data.val_revision or options.revision)
    return [*sources, find(VALIDATION_SOURCE, key, options, validation=True)]


def find_source(
    name: str, key: str, options: SourceConfig, data: DataConfig, known: Resolution | None, *, validation: bool
) -> Source:
    held_out = [data.val_path, *data.decontaminate, *(one.path for one in data.val_sets.values() if one != options)]
    cache, others = cache_folder(data), [options.system, *([] if validation else held_out)]
    excluded = {cache.resolve(), *(Path(path).resolve() for path in others if path and _exists(Path(path)))}
    source = _source(name, key, options, cache, known, excluded, validation=validation)
    return replace(source, stamps=tuple(map(file_stamp, source.files.values())))


def cache_folder(options: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sft_app"
    return Path(options.cache_dir or default).expanduser().absolute()


def _source(
    name: str,
    key: str,
    options: SourceConfig,
    cache: Path,
    known: Resolution | None,
    excluded: set[Path],
    *,
    validation: bool,
) -> Source:
    is_val_path = validation and not key.startswith("data.val_sets.")
    setting = f"data.val_path={options.path}" if is_val_path else f"{key}.path={options.path}"
    if options.path is not None and not options.path.strip():
        raise InputError(f"{setting} is empty. Name a file, folder, glob or Hub id.")
    if options.path and is_url(options.path):
        local, root, folder = download(options.path, cache, setting)
        found = _source(name, key, replace(options, path=str(local)), cache, known, set(), validation=validation)
        named = {str(root / path.relative_to(folder).as_posix()): path for path in found.files.values()}
        renamed = (replace(notice, text=notice.text.replace(str(folder), str(root))) for notice in found.notices)
        return replace(found, files=named, notices=tuple(renamed))
    notices: list[Notice] = []
    source = Source(name, key, options, {}, options.domain or name, system_prompt(options, key, notices))
    splits = VALIDATION_SPLITS if validation else (options.split or "train",)
    path = Path(options.path).expanduser() if options.path else standard_library()

    if options.kind == "python":
        files = find_python_files(path)
        columns = ColumnsConfig(domain=None if options.domain else "task", group="file")
        source = replace(source, options=replace(options, columns=columns))
    elif _exists(path) and not path.is_dir():
        if not path.is_file():
            raise InputError(f"{setting} is a pipe or a device, and data is read twice. Save it to a file first.")
        files = [path]
    elif _exists(path):
        files = folder_files(path, splits, key, notices, strict=options.split is not None, excluded=excluded)
    elif re.search(r"[*?\[]", str(path)):
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path.glob wants a base)
        files = without_results(matches, _before_wildcard(path), {cache.resolve()}, notices)
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(options.path)) and not format_suffix(path.name):
        if path.parent.is_dir() and options.revision is None:
            revision = "data.val_revision" if is_val_path else f"{key}.revision"
            raise InputError(f"{setting} does not exist. Check the path; for a Hub data set, add {revision}=main.")
        resolution, named = HubSplit(options, splits, key, cache).fetch(known, notices)
        return replace(source, files=named, resolution=resolution, notices=tuple(notices))
    else:
        raise InputError(f"{setting} does not exist. Name a file, folder, glob or Hub id (owner/name).")

    # Each of these asks for a part of the data, so ignoring it would train on too much.
    if options.config is not None:
        raise InputError(
            f"{key}.config is for Hub data sets, and {setting} is local. Name the files, and leave it out."
        )
    if options.split not in (None, "train") and (options.kind == "python" or not path.is_dir()):
        raise InputError(
            f"{key}.split chooses within a folder or a Hub data set, which {setting} is not. Leave it out."
        )
    if not files:
        wanted = ".py" if options.kind == "python" else "JSONL, JSON, CSV, TSV, XLSX, Parquet, Arrow or text"
        raise InputError(" ".join([f"{setting} has no {wanted} files. Check the path.", *(n.text for n in notices)]))
    return replace(source, files={str(file): file for file in files}, notices=tuple(notices))


def _before_wildcard(pattern: Path) -> Path:
    return next(folder for folder in pattern.parents if not re.search(r"[*?\[]", str(folder)))


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # such as a name that is too long
        return False


def system_prompt(options: SourceConfig, key: str, notices: list[Notice]) -> str | None:
    if not (value := options.system):
        return None
    path = Path(value).expanduser() if value.startswith("~/") else Path(value)
    if _exists(path) and path.is_file():
        guesses: list[Notice] = []
        try:
            with path.open("rb") as raw:
                text = open_text(raw, value, guesses, None, "save it as UTF-8").read()
            text = text.replace("\r\n", "\n").rstrip("\n")
            notices += (replace(guess, text=f"{value} is {guess.text}: {guess.example}") for guess in guesses)
            if stray := UNDECODED.search(text):
                raise UnicodeError(f"line {len(text[: stray.end()].splitlines())} has bytes that are not UTF-8")
        except (OSError, UnicodeError) as error:
            raise InputError(f"{key}.system={value} cannot be read ({error}). Save it as UTF-8 text.") from error
        if not text.strip():
            raise InputError(f"{key}.system={value} is an empty file. Write the prompt into it, or leave the key out.")
        return text
    if re.fullmatch(r"(\S+|[./~].*)\.(txt|md|prompt|jinja|json)|\.{0,2}/\S+/\S+", value):
        raise InputError(f"{key}.system={value} looks like a file, but there is none. Check the path.")
    return value
