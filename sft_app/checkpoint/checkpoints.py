"""Checkpoint folders: committed once written, and checked before use. FORMAT.md has the format."""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from sft_app.checkpoint.run_folder import CHECKPOINTS, METRICS_FILE, read_record, refuse_newer
from sft_app.checkpoint.schedule import Schedule
from sft_app.checkpoint.state import TrainingState
from sft_app.checkpoint.tensor_files import save_tensors
from sft_app.console import slow_progress
from sft_app.distributed.ranks import Ranks
from sft_app.errors import CommandError, InputError, RunError
from sft_app.storage import discard, publish, read_lines, writing
from sft_app.storage.mirror import working_folder
from sft_app.storage.ownership import checksum, foreign_files, free_name
from sft_app.storage.urls import Location, Url

FORMAT = 1
STATE_FILE = "state.json"
TOKENIZER_FOLDER = "tokenizer"
_FACTS = ("identity", "settings", "stop_ids", "new_token_ids", "rows")
_STATE_CHECKSUM = "checksum"
_NAME = re.compile(r"step-(\d+)")


class CorruptCheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    identity: dict[str, str]  # a resume must match this
    settings: dict[str, Any]  # a resume may change these
    stop_ids: list[int]
    new_token_ids: list[int]
    state: TrainingState
    rows: dict[str, int] = field(default_factory=dict)  # how many were read, and how many each stage dropped
    checksums: dict[str, int] = field(default_factory=dict)  # by file, once it is saved


def folder_of_step(run_dir: Location, step: int) -> Location:
    return run_dir / CHECKPOINTS / f"step-{step:08d}"


def checkpoint_folders(run_dir: Location) -> dict[int, Location]:
    """The run's checkpoint folders by step, newest first. In a bucket, only the committed ones count."""
    root = run_dir / CHECKPOINTS
    if isinstance(root, Url):
        names = [file.parent.name for file in root.glob(f"step-*/{STATE_FILE}")]
    else:
        names = [path.name for path in root.glob("step-*")]
    steps = {int(match[1]): root / match[0] for match in map(_NAME.fullmatch, names) if match}
    return {step: steps[step] for step in sorted(steps, reverse=True)}


def has_begun(run_dir: Location) -> bool:
    """Whether the run has taken a step. Until it has, a command with other settings may take over its folder."""
    if (record := read_record(run_dir)) is None:
        return False
    has_logged_a_step = any(line["step"] for line in read_lines(run_dir / METRICS_FILE))
    return bool(record.finished_step or has_logged_a_step or checkpoint_folders(run_dir))


def save_checkpoint(
    checkpoint: Checkpoint,
    tensors: dict[str, Tensor],
    tokenizer: PreTrainedTokenizerBase,
    files: dict[str, bytes],
    ranks: Ranks,
) -> None:
    """Every rank writes its shard of the tensors. Rank 0 adds the tokenizer, `files` and the state, and commits."""
    folder = checkpoint.folder
    parent = working_folder(folder.parent.parent) / CHECKPOINTS if isinstance(folder, Url) else folder.parent
    temporary = parent / f".{folder.name}.partial"
    checksums: dict[str, int] = {}

    def write_shards() -> dict[str, int]:
        with writing(folder):
            save_tensors(tensors, temporary, ranks.host_group)
            written = {path.name: checksum(path) for path in temporary.glob(f"__{ranks.rank}_*")}
        if isinstance(folder, Url):
            for name in written:
                (folder / name).upload(temporary / name)
                (temporary / name).unlink()
        return written

    def commit() -> None:
        with writing(folder):
            if isinstance(folder, Path):
                _require_shared_disk(temporary, checksums)
            _save_tokenizer(tokenizer, temporary / TOKENIZER_FOLDER)
            for name, content in files.items():
                (temporary / name).write_bytes(content)
            for path in temporary.rglob("*"):
                if path.is_file() and (name := path.relative_to(temporary).as_posix()) not in checksums:
                    checksums[name] = checksum(path)
            facts = {name: getattr(checkpoint, name) for name in _FACTS}
            state = {"format": FORMAT, "facts": facts, "progress": asdict(checkpoint.state), "checksums": checksums}
            state[_STATE_CHECKSUM] = _checksum_of(json.loads(json.dumps(state)))
            (temporary / STATE_FILE).write_text(json.dumps(state) + "\n", encoding="utf-8")
            publish(temporary, folder, STATE_FILE)

    try:
        for of_rank in ranks.gather(ranks.share_errors(write_shards)):
            checksums.update(of_rank)
        ranks.on_rank_zero(commit)
    except CommandError:
        shutil.rmtree(temporary, ignore_errors=True)
        raise


def prune(run_dir: Location, *, keep: int, best_step: int | None) -> None:
    for step, folder in list(checkpoint_folders(run_dir).items())[keep:]:
        if step != best_step and _is_deletable(folder):
            discard(folder, STATE_FILE)


def _is_deletable(folder: Location) -> bool:
    """A checkpoint is kept if it is corrupt, is a link, or has files that the user put there."""
    try:
        listed = [STATE_FILE, *read_checkpoint(folder).checksums]
    except CorruptCheckpointError:
        return False
    is_link = isinstance(folder, Path) and folder.is_symlink()
    return not is_link and not foreign_files(folder, dict.fromkeys(listed))


def remove_uncommitted(run_dir: Location) -> None:
    """Deletes the partial checkpoints that a killed job left behind."""
    if isinstance(root := run_dir / CHECKPOINTS, Url):
        files = root.files()
        for name in {name.partition("/")[0] for name in files}:
            if _NAME.fullmatch(name) and f"{name}/{STATE_FILE}" not in files:
                (root / name).remove_folder()
    else:
        for temporary in root.glob(".*step-*.partial"):
            shutil.rmtree(temporary, ignore_errors=True)


def set_aside(folder: Location) -> None:
    """Renames a corrupt checkpoint, so that it is kept and no resume finds it."""
    kept = folder.with_name(f"damaged-{folder.name}")
    folder.rename(free_name(kept) if kept.exists() else kept)  # type: ignore[arg-type]


def read_checkpoint(folder: Location) -> Checkpoint:
    """Reads and checks `state.json` only. `valid_checkpoint` also checks the other files."""
    try:
        state = json.loads((folder / STATE_FILE).read_bytes())
        saved = state.pop(_STATE_CHECKSUM, None)  # older checkpoints have none; their step is checked below
        is_intact = saved in (None, _checksum_of(state))
        if is_intact and state["format"] > FORMAT:
            raise InputError(
                f"{folder} was written by a newer version of sft-app: it has checkpoint format {state['format']}, "
                f"and this version reads up to {FORMAT}. Upgrade sft-app. Nothing was changed."
            )
        refuse_newer(folder, _unknown_fields(state, is_intact))
        if not is_intact:
            raise CorruptCheckpointError(f"{STATE_FILE} is not as it was written")
        progress = TrainingState.from_json(state["progress"])
        if (named := _NAME.fullmatch(folder.name)) and int(named[1]) != progress.step:
            raise CorruptCheckpointError(f"{STATE_FILE} is that of step {progress.step}")
        return Checkpoint(folder, **state["facts"], state=progress, checksums=state["checksums"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptCheckpointError(f"{STATE_FILE} is missing or unreadable") from error
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from error


def _unknown_fields(state: dict[str, Any], is_intact: bool) -> set[str]:
    """The fields that a newer version added. A field that damage has misspelled leaves a known one missing."""
    parts = [
        (state, {"format", "facts", "progress", "checksums"}),
        (state["facts"], set(_FACTS)),
        (state["progress"], {spec.name for spec in fields(TrainingState)}),
        (state["progress"]["schedule"], {spec.name for spec in fields(Schedule)}),
    ]
    return {name for part, known in parts if is_intact or known <= part.keys() for name in part.keys() - known}


def _find_corruption(checkpoint: Checkpoint, rank: int = 0, world_size: int = 1) -> str | None:
    """Describes the first missing or changed file among those that this rank checks."""
    names, progress = sorted(checkpoint.checksums)[rank::world_size], slow_progress(rank == 0)
    for number, name in enumerate(names):
        progress("Checking the checkpoint", number, len(names))
        try:
            if checksum(checkpoint.folder / name) != checkpoint.checksums[name]:
                return f"{name} is not as it was written"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            raise InputError(f"{checkpoint.folder / name} cannot be read: {error.strerror}.") from error
    return None


def valid_checkpoint(folder: Location, ranks: Ranks | None = None) -> Checkpoint:
    """Reads a checkpoint and checks its files, which the ranks split. All raise the same CorruptCheckpointError."""
    if ranks is None:
        checkpoint = read_checkpoint(folder)
        problems = [_find_corruption(checkpoint)]
    else:
        checkpoint = ranks.share_errors(lambda: read_checkpoint(folder))
        problems = ranks.gather(ranks.share_errors(lambda: _find_corruption(checkpoint, ranks.rank, ranks.world_size)))
    for problem in filter(None, problems):
        raise CorruptCheckpointError(problem)
    return checkpoint


def newest_valid(
    folders: dict[int, Location], on_corruption: Callable[[Location, str], None], ranks: Ranks | None = None
) -> Checkpoint | None:
    for folder in folders.values():
        try:
            return valid_checkpoint(folder, ranks)
        except CorruptCheckpointError as error:
            on_corruption(folder, f"Skipping {folder}, which is corrupt: {error}.")
    return None


def _checksum_of(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _require_shared_disk(folder: Path, checksums: dict[str, int]) -> None:
    if not checksums.keys() <= {path.name for path in folder.iterdir()}:
        raise RunError(f"Rank 0 cannot see what other ranks wrote to {folder}. Put run_dir on a disk that all share.")


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # `tokenizers` reports a failed write as a bare Exception
        raise OSError(str(error)) from error
