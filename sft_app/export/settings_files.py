"""The JSON files of an export, written so that it loads wherever its base model does, also in transformers 4."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_relative_import_files

from sft_app.config.model import ModelConfig
from sft_app.data.images.processor import PROCESSOR_FILES, load_processor, processor_folder, split_arguments
from sft_app.hub.models import model_folder

_PROCESSOR_FILES = (PROCESSOR_FILES, "feature_extractor_config.json")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_GENERATION = "generation_config.json"


def write_generation_config(folder: Path, base: Path, model: Any, stop_ids: list[int], pad_id: int | None) -> None:
    """Writes the base's file with the run's stop ids. Those include the base's, unless one occurs inside answers."""
    content = _read(base / _GENERATION) if (base / _GENERATION).is_file() else model.generation_config.to_diff_dict()
    content.pop("_from_model_config", None)  # with it, transformers takes the stop ids from config.json
    content |= {"eos_token_id": stop_ids} if stop_ids else {}
    if pad_id is not None and pad_id < model.config.get_text_config().vocab_size:
        content["pad_token_id"] = pad_id
    _write(folder / _GENERATION, content)


def write_model_config(folder: Path, base: Path, base_config: Any, model: Any) -> None:
    """Writes the base's config.json, updated with the values in which `model.config` differs from `base_config`."""
    values = (json.loads(config.to_json_string(use_diff=False)) for config in (base_config, model.config))
    content = _with_changes(_read(base / "config.json"), *values)
    # Servers pick the model class by this name, so the name of a remote-code class is kept.
    if hasattr(transformers, name := next(iter(content.get("architectures") or ()), "")) or not name:
        content["architectures"] = [type(model).__name__]
    _write(folder / "config.json", content)
    without_storage_keys(folder / "config.json")


def without_storage_keys(path: Path) -> None:
    """Removes the keys of a config.json that describe the base's weight files, and not the model."""
    content = _read(path)
    for part in (content, *(value for value in content.values() if isinstance(value, dict))):
        for key in ("quantization_config", "expert_dtype", "transformers_weights"):
            part.pop(key, None)
    _write(path, content)


def copy_processor(folder: Path, model: ModelConfig) -> None:
    """Writes the processor files that a server needs for a multimodal model. An unchanged one is copied."""
    for name, content in _processor_settings(model).items():
        if (path := processor_folder(model) / name).is_file() and _read(path) == content:
            shutil.copyfile(path, folder / name)
        else:
            _write(folder / name, content)


def _processor_settings(model: ModelConfig) -> dict[str, dict[str, Any]]:
    """By file: the base's, without their outdated chat template, and with `model.processor_args`."""
    base = processor_folder(model)
    files = {path.name: _read(path) for pattern in _PROCESSOR_FILES for path in base.glob(pattern)}
    for content in files.values():
        content.pop("chat_template", None)
    if model.processor_args:
        outer, inner = split_arguments(load_processor(base, model), model.processor_args)
        if outer:
            files.setdefault("processor_config.json", {}).update(outer)
        files.get("preprocessor_config.json", {}).update(inner)
        files.get("processor_config.json", {}).get("image_processor", {}).update(inner)
    return files


def copy_code(folder: Path, base: Path) -> None:
    """Copies the Python modules that the export's configs name, and the modules that those import."""
    entries = json.dumps([_read(path).get("auto_map") for path in folder.glob("*config.json")])
    for path in (path for path in base.glob("*.py") if f'"{path.stem}.' in entries):
        imported = []
        with suppress(OSError):  # the code may name a file that its repository lacks
            imported = get_relative_import_files(path)
        for file in (path, *map(Path, imported)):
            if file.parent == base:
                shutil.copyfile(file, folder / file.name)


def lost_settings(folder: Path, model: ModelConfig) -> list[str]:
    """The names of the base's processor and generation files whose settings the export lacks or has changed."""

    def settings(content: dict[str, Any]) -> dict[str, Any]:
        changed = ("chat_template", "eos_token_id", "pad_token_id", "_from_model_config")
        return {key: value for key, value in content.items() if key not in changed}

    wanted = _processor_settings(model) | {path.name: _read(path) for path in model_folder(model).glob(_GENERATION)}
    found = {name: _read(folder / name) if (folder / name).is_file() else {} for name in wanted}
    return [name for name in wanted if settings(wanted[name]) != settings(found[name])]


def _with_changes(content: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    for key, value in after.items():
        if isinstance(value, dict) and key.endswith("_config") and isinstance(content.get(key), dict):
            content[key] = _with_changes(content[key], before.get(key) or {}, value)
        elif value != before.get(key) and not key.startswith("_"):
            content[key] = value
    if after.get("dtype"):
        content["dtype"] = content["torch_dtype"] = after["dtype"]
    # transformers 4 ignores `rope_parameters`, and then uses a base of 10,000.
    if "rope_theta" in (rope := content.get("rope_parameters") or {}):
        scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
        content |= {key: rope[key] for key in rope.keys() - scaling.keys()}
        content["rope_scaling"] = None if scaling.get("rope_type", "default") == "default" else scaling
    return content


def rewrite_tokenizer_config(folder: Path, base: Path, tokenizer: Any, eos_id: int | None) -> None:
    """Makes the file readable by transformers 4, and `eos_id` its EOS token, since some servers stop only at that."""
    content = _read(folder / "tokenizer_config.json")
    if content.get("tokenizer_class") == "TokenizersBackend":
        content["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(content.get("extra_special_tokens"), list):
        content["additional_special_tokens"] = content.pop("extra_special_tokens")
    # Converters that read tokenizer.model take the added tokens from here.
    content["added_tokens_decoder"] = {
        str(number): token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()
    }
    if eos_id not in (None, tokenizer.eos_token_id):
        content["eos_token"] = tokenizer.convert_ids_to_tokens(eos_id)
        for path in folder.rglob("*.jinja"):
            if "eos_token" in (text := path.read_text(encoding="utf-8")):  # the template keeps the old EOS token
                path.write_text(f"{{% set eos_token = {json.dumps(tokenizer.eos_token)} %}}\n{text}", encoding="utf-8")
    _write(folder / "tokenizer_config.json", content)
    for name in _SENTENCEPIECE_FILES:
        if (base / name).is_file():
            shutil.copyfile(base / name, folder / name)


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
