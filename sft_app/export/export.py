"""Which checkpoint is exported, and the files of its export."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from sft_app.checkpoint.checkpoints import (
    TOKENIZER_FOLDER,
    Checkpoint,
    CorruptCheckpointError,
    checkpoint_folders,
    newest_valid,
    save_checkpoint,
    valid_checkpoint,
)
from sft_app.checkpoint.identity import MODEL_KEYS, changeable_settings, differences, model_identity, run_identity
from sft_app.checkpoint.run_folder import CHECKPOINTS, EXPORT
from sft_app.checkpoint.state import TrainingState
from sft_app.checkpoint.tensor_files import model_tensors
from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError
from sft_app.export.model_card import model_card
from sft_app.export.weights import TrainedWeights
from sft_app.hub.models import cached_arguments
from sft_app.model.weights.configs import base_dtype, load_model_config
from sft_app.model.weights.loading import load_hollow_model, no_progress_bars
from sft_app.packing.plan import Plan
from sft_app.storage import discard, publish, writing
from sft_app.storage.mirror import on_disk
from sft_app.storage.urls import Location, Url, location

MARKER = "tokenizer_config.json"  # in a bucket it comes last, and no server starts without it
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def is_export(folder: Location) -> bool:
    return (folder / MARKER).is_file()


def choose_checkpoint(run_dir: Location, choice: str | None, warn: Callable[[str], None]) -> Checkpoint:
    """`choice` is a value of `export.checkpoint`."""
    folders = checkpoint_folders(run_dir)
    if choice in (None, "best"):
        newest = newest_valid(folders, lambda _, warning: warn(warning))
        if newest is None:
            raise InputError(f"{run_dir} holds no valid checkpoint. Set run_dir to the folder of a run that saved one.")
        if choice is None or newest.state.best_step == newest.state.step:
            return newest
        if newest.state.best_step not in folders:
            raise InputError(
                f"{run_dir} kept no best checkpoint: that needs validation and checkpoint.keep_best=true. "
                "Leave out export.checkpoint to export the newest."
            )
        folder = folders[newest.state.best_step]
    else:
        by_name = run_dir / CHECKPOINTS / choice
        folder = by_name if by_name.is_dir() else location(choice)
    try:
        return valid_checkpoint(folder)
    except CorruptCheckpointError as error:
        names = ", ".join(path.name for path in folders.values()) or "none"
        raise InputError(f"{folder} is not a valid checkpoint: {error}. The run has: {names}.") from error


def export_checkpoint(config: Config, checkpoint: Checkpoint) -> Location:
    if Path(config.model.name).is_absolute() and not Path(config.model.name).is_dir():
        raise InputError(
            f"The base model's folder {config.model.name} is missing, and a checkpoint holds only what was trained. "
            "Put it back, or set model.name to where it is now."
        )
    identity = model_identity(config)
    if changed := differences({key: own for key, own in checkpoint.identity.items() if key in MODEL_KEYS}, identity):
        raise InputError(
            f"{checkpoint.folder} was not trained from this model ({'; '.join(changed)}). "
            "Set run_dir to the checkpoint's own run, and model.name to its base model if that has moved."
        )
    folder, temporary = location(config.run_dir) / EXPORT, config.run_folder / f".{EXPORT}.partial"
    # Not the run's lock: `export` may run beside the job that trains.
    own = on_disk(checkpoint.folder / TOKENIZER_FOLDER)
    with writing(folder), FileLock(temporary.with_suffix(".lock")):
        tokenizer = AutoTokenizer.from_pretrained(own, trust_remote_code=config.model.trust_remote_code)
        shutil.rmtree(temporary, ignore_errors=True)
        try:
            _save_model(config, checkpoint, tokenizer, temporary)
            shutil.copytree(own, temporary, dirs_exist_ok=True)
            (temporary / "README.md").write_text(model_card(config, checkpoint), encoding="utf-8")
            if isinstance(folder, Url):
                discard(folder, MARKER)
            publish(temporary, folder, MARKER)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    return folder


def export_weights(
    config: Config, data: PreparedData, plan: Plan, state: TrainingState, model: nn.Module, ranks: Ranks, folder: Path
) -> None:
    """For a run with no folder of its own, by way of a checkpoint that is thrown away. All ranks have to call this."""

    def make_room() -> Path:
        if folder.exists():
            raise InputError(f"{folder} exists. Export into a new folder.")
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))

    run_dir = ranks.on_rank_zero(make_room)
    try:
        facts = run_identity(config, data, plan), changeable_settings(config, plan)
        checkpoint = Checkpoint(run_dir / "weights", *facts, list(data.stop_ids), list(data.new_token_ids), state)
        save_checkpoint(checkpoint, model_tensors(model), data.tokenizer, {}, ranks)
        ranks.on_rank_zero(lambda: export_checkpoint(replace(config, run_dir=str(run_dir)), checkpoint))
        ranks.on_rank_zero(lambda: (run_dir / EXPORT).rename(folder))
    finally:
        if ranks.rank == 0:
            shutil.rmtree(run_dir, ignore_errors=True)


@no_progress_bars()
def _save_model(config: Config, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    base_config = load_model_config(config.model)
    dtype = getattr(torch, config.export.dtype) if config.export.dtype else base_dtype(base_config)
    options = replace(config.model, dropout=None)  # a setting of this training, which the export must not inherit
    model = load_hollow_model(options, dtype=dtype, vocab_size=len(tokenizer))
    weights = TrainedWeights(model, replace(config, model=options), checkpoint)
    adapted = weights.adapted
    model.generation_config = _generation_config(model, checkpoint.stop_ids, tokenizer.pad_token_id)

    if adapted is not None and not config.export.merge_lora:
        adapted.peft_config["default"].revision = config.model.revision
        adapted.save_pretrained(str(folder), save_embedding_layers=False)
        model.generation_config.save_pretrained(folder)
        return
    if stop_ids := checkpoint.stop_ids:
        # Some servers read only config.json, where not every architecture takes a list.
        text_config = model.config.get_text_config()
        own = getattr(text_config, "eos_token_id", None)
        text_config.eos_token_id = model.generation_config.eos_token_id if isinstance(own, list) else stop_ids[0]
    weights.write(folder, dtype)
    if base_config.get_text_config() is not base_config:
        _copy_processor_settings(config, folder)


def _copy_processor_settings(config: Config, folder: Path) -> None:
    """A server cannot load a multimodal model without them."""
    cached = cached_arguments(config.model)
    for name in _PROCESSOR_FILES:
        try:
            found = cached_file(config.model.name, name, **cached)
        except OSError:  # few models have them all
            continue
        if found:
            shutil.copyfile(found, folder / name)


def _generation_config(model: PreTrainedModel, stop_ids: list[int], pad_id: int | None) -> GenerationConfig:
    """The base model's own, with every id that ends a turn in the training data."""
    generation = model.generation_config
    own = generation.eos_token_id
    own_ids = [] if own is None else [own] if isinstance(own, int) else own
    generation.eos_token_id = list(dict.fromkeys([*stop_ids, *own_ids])) or None
    if pad_id is not None:
        generation.pad_token_id = pad_id
    generation._from_model_config = False
    try:
        generation.validate(strict=True)
    except ValueError:
        # Many models ship sampling settings without do_sample. They load, but transformers refuses to save them.
        ids = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        return GenerationConfig(**ids)
    return generation
