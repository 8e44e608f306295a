"""Checkpoint folders: renamed into place once written, and checked before use. docs/checkpoints.md has the format."""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from sft_app.checkpoint.callback_states import CALLBACKS_FILE
from sft_app.checkpoint.run_folder import CHECKPOINTS
from sft_app.checkpoint.state import TrainingState
from sft_app.distributed.ranks import Ranks
from sft_app.errors import CommandError, InputError, RunError
from sft_app.storage import discard, publish, writing

FORMAT = 1
STATE_FILE = "state.json"
TOKENIZER_FOLDER = "tokenizer"
_FACTS = ("identity", "settings", "stop_ids", "new_token_ids")
_NAME = re.compile(r"step-(\d+)")


class CorruptCheckpointError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    identity: dict[str, str]  # a resume must match this
    settings: dict[str, Any]  # a resume may change these
    stop_ids: list[int]
    new_token_ids: list[int]
    state: TrainingState
    checksums: dict[str, int] = field(default_factory=dict)  # by file, once it is saved


def folder_of_step(run_dir: Path, step: int) -> Path:
    return run_dir / CHECKPOINTS / f"step-{step:08d}"


def checkpoint_folders(run_dir: Path) -> dict[int, Path]:
    """By step, newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in (run_dir / CHECKPOINTS).glob("step-*"))
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def save_checkpoint(
    checkpoint: Checkpoint,
    save_tensors: Callable[[Path], None],
    tokenizer: PreTrainedTokenizerBase,
    callback_states: bytes | None,
    ranks: Ranks,
) -> None:
    """Every rank writes its share of the tensors. Rank 0 adds the rest, and gives the folder its name."""
    folder = checkpoint.folder
    temporary = folder.with_name(f".{folder.name}.partial")

    def write_shards() -> dict[str, int]:
        with writing(folder):
            save_tensors(temporary)
            return {path.name: _checksum(path) for path in temporary.glob(f"__{ranks.rank}_*")}

    def complete() -> None:
        with writing(folder):
            _require_shared_disk(temporary, checksums)
            _save_tokenizer(tokenizer, temporary / TOKENIZER_FOLDER)
            if callback_states:
                (temporary / CALLBACKS_FILE).write_bytes(callback_states)
            for path in temporary.rglob("*"):
                if path.is_file() and (name := path.relative_to(temporary).as_posix()) not in checksums:
                    checksums[name] = _checksum(path)
            facts = {name: getattr(checkpoint, name) for name in _FACTS}
            state = {"format": FORMAT, "facts": facts, "progress": asdict(checkpoint.state), "checksums": checksums}
            (temporary / STATE_FILE).write_text(json.dumps(state) + "\n", encoding="utf-8")
            publish(temporary, folder)

    try:
        checksums = {
            name: value for share in ranks.gather(ranks.on_all_ranks(write_shards)) for name, value in share.items()
        }
        ranks.on_rank_zero(complete)
    except CommandError:
        shutil.rmtree(temporary, ignore_errors=True)
        raise


def prune(run_dir: Path, *, keep: int, best_step: int | None) -> None:
    for step, folder in list(checkpoint_folders(run_dir).items())[keep:]:
        if step != best_step:
            discard(folder)


def read_checkpoint(folder: Path) -> Checkpoint:
    """Reads the description only. `corruption` checks the rest."""
    try:
        state = json.loads((folder / STATE_FILE).read_text(encoding="utf-8"))
        if state["format"] > FORMAT:
            raise InputError(
                f"{folder} has checkpoint format {state['format']}, and this version reads up to {FORMAT}. "
                "Upgrade sft-app."
            )
        progress = TrainingState.from_json(state["progress"])
        return Checkpoint(folder, **state["facts"], state=progress, checksums=state["checksums"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(f"{STATE_FILE} is missing or unreadable") from error
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from error


def corruption(checkpoint: Checkpoint, *, rank: int = 0, world_size: int = 1) -> str | None:
    """What is wrong with this rank's share of the files, if anything."""
    for name in sorted(checkpoint.checksums)[rank::world_size]:
        try:
            if _checksum(checkpoint.folder / name) != checkpoint.checksums[name]:
                return f"{name} is not as it was written"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            raise InputError(f"{checkpoint.folder / name} cannot be read: {error.strerror}.") from error
    return None


def valid_checkpoint(folder: Path, ranks: Ranks | None = None) -> Checkpoint:
    """Raises CorruptCheckpointError, on all ranks alike. They share the reading."""
    if ranks is None:
        checkpoint = read_checkpoint(folder)
        problems = [corruption(checkpoint)]
    else:
        checkpoint = ranks.on_all_ranks(lambda: read_checkpoint(folder))
        problems = ranks.gather(
            ranks.on_all_ranks(lambda: corruption(checkpoint, rank=ranks.rank, world_size=ranks.world_size))
        )
    for problem in filter(None, problems):
        raise CorruptCheckpointError(problem)
    return checkpoint


def newest_valid(
    folders: dict[int, Path], on_corruption: Callable[[Path, str], None], ranks: Ranks | None = None
) -> Checkpoint | None:
    for folder in folders.values():
        try:
            return valid_checkpoint(folder, ranks)
        except CorruptCheckpointError as error:
            on_corruption(folder, f"Skipping {folder}, which is corrupt: {error}.")
    return None


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def _require_shared_disk(folder: Path, checksums: dict[str, int]) -> None:
    if not checksums.keys() <= {path.name for path in folder.iterdir()}:
        raise RunError(f"Rank 0 cannot see what other ranks wrote to {folder}. Put run_dir on a disk that all share.")


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # `tokenizers` reports a failed write as a bare Exception
        raise OSError(str(error)) from error
