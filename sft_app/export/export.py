"""Writes an export into a temporary folder, checks it, and then moves it into place."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM

from sft_app.checkpoint.checkpoints import TOKENIZER_FOLDER, Checkpoint
from sft_app.checkpoint.identity import MODEL_KEYS, differences, model_identity
from sft_app.config import Config
from sft_app.data.chat.tokenizer import read_tokenizer
from sft_app.errors import InputError, RunError
from sft_app.export import settings_files
from sft_app.export.check import RoundedAway, check_export, read_saved_losses
from sft_app.export.choice import require_no_later_export_lost
from sft_app.export.destinations import MARKER, check_folder, export_location, write_manifest
from sft_app.export.gguf import find_converter, write_gguf
from sft_app.export.model_card import loss_warnings, model_card
from sft_app.export.tensor_check import Written
from sft_app.export.upload import upload
from sft_app.export.weights import TrainedWeights
from sft_app.hub.models import model_folder
from sft_app.model.weights.configs import auto_class, base_dtype, load_model_config
from sft_app.model.weights.loading import load_without_matrices, no_progress_bars
from sft_app.model.weights.quantized import is_dequantized, quantization_label
from sft_app.notices import Notice, warning
from sft_app.storage import discard, publish, writing
from sft_app.storage.mirror import on_disk, working_folder
from sft_app.storage.ownership import files_in, free_name
from sft_app.storage.urls import Location, Url

_NO_GGUF = "no_gguf"


def export_checkpoint(config: Config, checkpoint: Checkpoint, notify: Callable[[Notice], None]) -> Location:
    if Path(config.model.name).is_absolute() and not Path(config.model.name).is_dir():
        raise InputError(
            f"The base model's folder {config.model.name} is missing, and a checkpoint holds only what was trained. "
            "Put it back, or set model.name to where it is now."
        )
    trained_from = {key: value for key, value in checkpoint.identity.items() if key in MODEL_KEYS}
    if changed := differences(trained_from, model_identity(config)):
        raise InputError(
            f"{checkpoint.folder} was not trained from this model ({'; '.join(changed)}). "
            "Set run_dir to the run that saved it, and model.name to its base model if that has moved."
        )
    check_folder(config)
    require_no_later_export_lost(config, checkpoint)
    if config.export.gguf:
        find_converter(config)
    try:
        folder, notices = _write(config, checkpoint)
    except RoundedAway:
        if config.export.dtype:
            raise
        # Updates below the spacing of half-precision numbers are lost, as in a short run at a low rate.
        folder, notices = _write(config, checkpoint, in_fp32=True)
        text = (
            "The export is in float32, and up to twice as large: the weights changed too little for half precision to "
            "keep the change. That is usual after few steps or at a low rate. Serve it in float32."
        )
        notices.append(warning("export_dtype", text))
    for notice in notices:
        notify(notice)
    if any(notice.kind == _NO_GGUF for notice in notices):
        raise RunError(
            f"{folder} has no GGUF file, and is otherwise complete. Update llama.cpp, or set export.gguf=null."
        )
    if config.export.hub_id:
        notify(Notice("uploaded", upload(on_disk(folder), config)))
    return folder


def _write(config: Config, checkpoint: Checkpoint, *, in_fp32: bool = False) -> tuple[Location, list[Notice]]:
    folder = export_location(config)
    parent = folder.resolve().parent if isinstance(folder, Path) else working_folder(folder)
    temporary = parent / f".{folder.name}.sft_app-partial"
    # This is not the run's lock, since `export` may run while the job trains.
    with writing(folder), FileLock(temporary.with_suffix(".sft_app-lock")):
        if temporary.is_symlink():
            temporary.unlink()
        shutil.rmtree(temporary, ignore_errors=True)
        try:
            temporary.mkdir()
            notices = _write_files(temporary, config, checkpoint, in_fp32)
            if check_folder(config):  # again, since writing may have taken an hour
                kept = free_name(folder.resolve())
                folder.resolve().rename(kept)  # type: ignore[arg-type]
                text = f"The earlier export, which may have been edited, is in {kept}."
                notices.append(Notice("earlier_export", text))
            if isinstance(folder, Url):
                discard(folder, MARKER)
            publish(temporary, folder.resolve(), MARKER)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    return folder, notices


def _write_files(folder: Path, config: Config, checkpoint: Checkpoint, in_fp32: bool) -> list[Notice]:
    saved_losses, tokenizer_folder = read_saved_losses(checkpoint), on_disk(checkpoint.folder / TOKENIZER_FOLDER)
    tokenizer, base = read_tokenizer(tokenizer_folder, config.model), model_folder(config.model)
    endings = saved_losses["ending_ids"] if saved_losses else checkpoint.stop_ids[: bool(config.model.chat_template)]
    eos_id = endings[0] if endings and tokenizer.eos_token_id not in endings else None
    vocabulary = saved_losses.get("vocabulary", len(tokenizer))
    written = _save_model(config, checkpoint, tokenizer, folder, endings, vocabulary, in_fp32)
    _copy_tokenizer(checkpoint, tokenizer_folder, folder)
    settings_files.rewrite_tokenizer_config(folder, base, tokenizer, eos_id)
    settings_files.copy_processor(folder, config.model)
    if config.model.trust_remote_code:
        settings_files.copy_code(folder, base)

    notices = _storage_notices(config, folder)
    if config.export.check:
        summary = check_export(folder, config, checkpoint, saved_losses, tokenizer, written)
        notices.append(Notice("export_check", f"Export checked. {summary}"))
    else:
        text = "export.check=false: nothing has compared the export with the trained model."
        notices.append(warning("export_check", text))
    notices += loss_warnings(config, checkpoint)
    try:
        notices += write_gguf(folder, config)
    except RunError as error:  # the export is worth keeping without it
        notices.append(warning(_NO_GGUF, str(error)))
    settings_files.copy_code(folder, base)  # untrusted code comes only now, since the converter would run it
    (folder / "README.md").write_text(model_card(config, checkpoint, notices), encoding="utf-8")
    write_manifest(folder, config, checkpoint.state.step)
    return notices


def _copy_tokenizer(checkpoint: Checkpoint, source: Path, target: Path) -> None:
    """Copies only files that passed their checksums: any other could be a link that would upload a private file."""
    for name in files_in(source):
        if f"{TOKENIZER_FOLDER}/{name}" in checkpoint.checksums:
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


def _storage_notices(config: Config, folder: Path) -> list[Notice]:
    """Says so if the export's weights are stored or quantized differently from its base's."""
    label = quantization_label(load_model_config(config.model))
    if (folder / "config.json").is_file():
        dtype = json.loads((folder / "config.json").read_bytes()).get("dtype")
        text = label and f"The base is stored in {label}. The export is not quantized: its weights are {dtype}."
    elif config.model.quantize:
        text = (
            "The adapter was trained on its base in 4 bits (NF4), and makes up for that rounding. On the base "
            "in another form it gives other results, which a merged export does not."
        )
    else:
        text = label and f"The base is stored in {label}. The adapter was trained on its dequantized weights."
    return [Notice("export_storage", text)] if text else []


@no_progress_bars()
def _save_model(
    config: Config,
    checkpoint: Checkpoint,
    tokenizer: Any,
    folder: Path,
    endings: list[int],
    vocabulary: int,
    in_fp32: bool,
) -> Written | None:
    """Writes the weights and the model's configs. Returns what the weights should be, or None for an adapter."""
    base, base_config = model_folder(config.model), load_model_config(replace(config.model, config={}))
    asked_dtype = getattr(torch, config.export.dtype) if config.export.dtype else None
    options = replace(config.model, dropout=None)  # a setting of this training, which the export must not inherit
    # A dequantized value may need more digits than the export's type has.
    read_as = torch.float32 if is_dequantized(base_config) else base_dtype(base_config)
    model = load_without_matrices(options, dtype=read_as, vocab_size=vocabulary)
    weights = TrainedWeights(model, replace(config, model=options), checkpoint)
    adapted, stop_ids = weights.adapted, list(dict.fromkeys([*endings, *checkpoint.stop_ids]))
    settings_files.write_generation_config(folder, base, model, stop_ids, tokenizer.pad_token_id)

    if adapted is not None and not config.export.merge_lora:
        adapted.peft_config["default"].revision = config.model.revision
        if auto_class(base_config) is not AutoModelForCausalLM:
            # peft then names the class. AutoPeftModelForCausalLM would load the text-only one, and no adapter.
            adapted.peft_config["default"].task_type = None
        adapted.save_pretrained(str(folder), save_embedding_layers=weights.adapter_brings_weights)
        return None
    text_config = model.config.get_text_config()
    if stop_ids:
        # Some servers read only config.json, where not every architecture takes a list.
        text_config.eos_token_id = (
            stop_ids if isinstance(getattr(text_config, "eos_token_id", None), list) else stop_ids[0]
        )
    written = weights.write(folder, asked_dtype, in_fp32=in_fp32)
    dtype = asked_dtype or (torch.float32 if in_fp32 else torch.bfloat16 if is_dequantized(base_config) else None)
    parts: list[tuple[Any, Any]] = [(model.config, base_config)]
    parts += [(getattr(model.config, name, None), getattr(base_config, name, None)) for name in base_config.sub_configs]
    for part, as_published in parts:
        if part is not None:
            part.dtype = dtype or getattr(as_published, "dtype", None)
    settings_files.write_model_config(folder, base, base_config, model)
    return written
