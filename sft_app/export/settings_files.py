"""The JSON files of an export, written so that it loads wherever its base model does, also in transformers 4."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


def generation_config(model: PreTrainedModel, stop_ids: list[int], pad_id: int | None) -> GenerationConfig:
    """The base model's own, with the run's stop ids. Those include the base's, unless one occurs inside answers."""
    generation = model.generation_config
    generation.eos_token_id = stop_ids or generation.eos_token_id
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


def rewrite_model_config(folder: Path, base: Path, base_values: dict[str, Any], values: dict[str, Any]) -> None:
    """The base's own file, with what differs between its `base_values` and the export's."""
    written = _read(folder / "config.json")
    content = _changed(_read(base / "config.json"), base_values, values)
    content.pop("quantization_config", None)
    content |= {key: written[key] for key in ("architectures", "auto_map", "transformers_version") if key in written}
    _write(folder / "config.json", content)
    for name in _PROCESSOR_FILES:  # a server cannot load a multimodal model without them
        if (base / name).is_file():
            shutil.copyfile(base / name, folder / name)


def _changed(content: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    for key, value in after.items():
        if isinstance(value, dict) and key.endswith("_config") and isinstance(content.get(key), dict):
            content[key] = _changed(content[key], before.get(key) or {}, value)
        elif value != before.get(key) and not key.startswith("_"):
            content[key] = value
    if after.get("dtype"):
        content["dtype"] = content["torch_dtype"] = after["dtype"]
    # transformers 4 passes over `rope_parameters`, and then takes a base of 10,000.
    if "rope_theta" in (rope := content.get("rope_parameters") or {}):
        scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
        content |= {key: rope[key] for key in rope.keys() - scaling.keys()}
        content["rope_scaling"] = None if scaling.get("rope_type", "default") == "default" else scaling
    return content


def rewrite_tokenizer_config(folder: Path, base: Path, tokenizer: Any, eos_id: int | None) -> None:
    """`eos_id` ends answers. Some servers stop only at the tokenizer's own end-of-sequence token."""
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
            if "eos_token" in (text := path.read_text(encoding="utf-8")):  # it has to go on writing the old one
                path.write_text(f"{{% set eos_token = {json.dumps(tokenizer.eos_token)} %}}\n{text}", encoding="utf-8")
    _write(folder / "tokenizer_config.json", content)
    for name in _SENTENCEPIECE_FILES:
        if (base / name).is_file():
            shutil.copyfile(base / name, folder / name)


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
