"""Which files of a folder are data. The files that are left out are reported."""

import json
import os
import re
import sysconfig
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from sft_app.errors import InputError
from sft_app.notices import Notice, warning

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow|txt|xlsx)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
_UNREAD_DATA = re.compile(r"\.(xls|xlsm|xlsb|ods|numbers|feather|avro|orc)$", re.IGNORECASE)
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements|~\$).*", re.IGNORECASE)
_RESULT_FILES = re.compile(r"(preview|rejected)\.jsonl|(profile|verify|evaluation|compare|trace-.*)\.json")
_RUN_ENTRIES = {
    *("run.json", "metrics.jsonl", "samples.jsonl", "spikes.jsonl", "changes.jsonl"),
    *("checkpoints", "export", "wandb", "csv", "tensorboard"),
}
_THIRD_PARTY_FOLDERS = {"site-packages", "dist-packages", "node_modules", "__pycache__"}
_STANDARD_LIBRARY_TESTS = {"test", "tests", "idle_test"}
_SHOWN_FILES = 10


def format_suffix(name: str) -> str | None:
    return match[1].lower() if (match := _DATA_FILE.search(name)) else None


def folder_files(
    folder: Path, splits: tuple[str, ...], key: str, notices: list[Notice], *, strict: bool, excluded: set[Path]
) -> list[Path]:
    """The data files of the first of `splits` that the folder has. With `strict`, it must have one of them.

    `excluded` are the cache, and files that the config names for another purpose.
    """
    if saved_splits := _json_list(folder / "dataset_dict.json", "splits"):
        split = next((name for name in splits if name in saved_splits), None)
        if split is None:
            raise InputError(f"{folder} has no split '{splits[0]}'. Set {key}.split to one of: {saved_splits}.")
        folder /= split
    if shards := _json_list(folder / "state.json", "_data_files"):
        if strict and splits[0] not in ("train", folder.name):
            raise InputError(f"{folder} is one saved data set, with no split '{splits[0]}'. Leave {key}.split out.")
        return [folder / shard["filename"] for shard in shards]

    found = without_results(sorted(_walk(folder, notices)), folder, excluded, notices)
    readable = [file for file in found if format_suffix(file.name) and not _ABOUT_THE_DATA.fullmatch(file.name)]
    _report(sorted({*found} - {*readable}), "of other kinds", notices)
    if tables := [file for file in found if _UNREAD_DATA.search(file.name) and not _ABOUT_THE_DATA.match(file.name)]:
        text = f"{tables[0]} may hold rows, and such a file cannot be read. Save it as XLSX, CSV or Parquet"
        notices.append(warning("unread_data", f"{text}; or name only the other files, with a glob in {key}.path."))
    words = {file: _words(file.relative_to(folder).as_posix()) for file in readable}
    # Held-out files often lie beside the training files, and must not be trained on by accident.
    if splits == ("train",):
        chosen = [file for file in words if "train" in words[file] or words[file].isdisjoint(VALIDATION_SPLITS)]
    else:
        by_split = ([file for file in words if words[file] >= _words(split)] for split in splits)
        chosen = next(filter(None, by_split), [] if strict else list(words))
    if words and not chosen:
        raise InputError(f"{folder} has no files of the split '{splits[0]}'. Set {key}.split, or name the files.")
    if left_out := sorted(words.keys() - set(chosen)):
        text = f"{len(left_out)} files of other splits, such as {left_out[0]}, are left out. A glob takes all."
        notices.append(Notice("other_splits", text))
    return chosen


def standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def find_python_files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    left_out = _THIRD_PARTY_FOLDERS | (_STANDARD_LIBRARY_TESTS if root == standard_library() else set())
    files: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in left_out and not name.startswith(".")]
        files += (Path(folder, name) for name in names if name.endswith(".py"))
    return sorted(file for file in files if file.is_file())


def without_results(paths: list[Path], root: Path, excluded: set[Path], notices: list[Notice]) -> list[Path]:
    """The files among `paths`, less run folders, caches and previews, which hold held-out rows too."""

    @cache
    def is_excluded(folder: Path) -> bool:
        if folder in (root, folder.parent):
            return False
        is_store = (folder / "store.json").is_file() and (folder / "tokens.bin").is_file()
        in_run = is_run(folder) or (folder.name in _RUN_ENTRIES and is_run(folder.parent))
        return is_store or in_run or folder.resolve() in excluded or is_excluded(folder.parent)

    @cache
    def is_run(folder: Path) -> bool:
        return (folder / "run.json").is_file() and (folder / "config.yaml").is_file()

    files, names = [path for path in paths if path.is_file()], {path.name for path in excluded}
    _report([path for path in paths if path.is_symlink() and not path.exists()], "whose links lead nowhere", notices)
    if lost := [path for path in paths if format_suffix(path.name) and path.is_symlink() and not path.exists()]:
        notices.append(warning("unread_data", f"The link {lost[0]} leads nowhere. Restore its file, or remove it."))
    results = {
        file
        for file in files
        if is_excluded(file.parent)
        or _RESULT_FILES.fullmatch(file.name)
        or (file.name in _RUN_ENTRIES and is_run(file.parent))
        or (file.name in names and file.resolve() in excluded)
    }
    _report(sorted(results), "that are results, caches or settings of sft-app", notices, is_warning=False)
    return [file for file in files if file not in results]


def _walk(root: Path, notices: list[Notice]) -> Iterator[Path]:
    """Yields the files under `root`, except hidden ones. It follows links, and visits each folder once."""
    seen = set()

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}). Check its permissions.")

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            notices.append(Notice("left_out", f"{folder} is left out, as it is a folder that is read already."))
            subfolders.clear()
            continue
        seen.add(real)
        shown = (name for name in subfolders if not name.startswith((".", "__MACOSX")))
        subfolders[:] = sorted(shown, key=lambda name: (Path(folder, name).is_symlink(), name))
        yield from (Path(folder, name) for name in names if name[0] != "." and name not in _METADATA_FILES)


def _report(files: list[Path], what: str, notices: list[Notice], *, is_warning: bool = True) -> None:
    if files:
        examples = (
            list({file.suffix: file for file in reversed(files)}.values()) if len(files) > _SHOWN_FILES else files
        )
        listing = ", ".join(map(str, examples)) + ", …" * (len(examples) < len(files))
        is_warning &= not all(_ABOUT_THE_DATA.fullmatch(file.name) for file in files)
        notices.append(Notice("left_out", f"{len(files):,} file(s) {what} are left out: {listing}", is_warning))


def _words(name: str) -> set[str]:
    """The words and numbers in a name. A number also joins the word before it, so shard 1 cannot match `fold_1`."""
    parts = re.findall(r"[^\W\d_]+|\d+", name.lower())
    return {*parts, *(word + number for word, number in pairwise(parts) if number.isdecimal())}


def _json_list(path: Path, key: str) -> list[Any]:
    """A list from one of the files that `save_to_disk` writes; empty if this is no such file."""
    try:
        return list(json.loads(path.read_text(encoding="utf-8"))[key])
    except (OSError, ValueError, KeyError, TypeError):
        return []
