"""Loading the model's tokenizer."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.hub.models import cached_arguments, model_folder


def load_tokenizer(model: ModelConfig) -> Any:
    """The tokenizer as the model ships it."""
    return read_tokenizer(_location(model), model, **cached_arguments(model))


def read_tokenizer(location: str | Path, model: ModelConfig, **cached: Any) -> Any:
    """Loads the tokenizer of a model or a checkpoint. It never prompts for `trust_remote_code` on the terminal."""
    from transformers import AutoTokenizer  # takes seconds, so it comes after the checks that need none

    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=model.trust_remote_code, **cached)
    except Exception as error:  # the Hub client, the JSON parser and `tokenizers` share no narrower base
        _refuse_untrusted_code(location, model, cached, is_known="trust_remote_code" in str(error))
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"No tokenizer could be loaded from model.name={model.name}: {cause}\nCheck the name and model.revision."
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        _refuse_untrusted_code(location, model, cached)
        raise InputError(f"{model.name} has no usable tokenizer.json. Save a fast tokenizer beside the model.")
    return tokenizer


def _refuse_untrusted_code(
    location: str | Path, model: ModelConfig, cached: dict[str, Any], *, is_known: bool = False
) -> None:
    """Names `trust_remote_code` as the cause. For a known family, transformers fails with an unrelated error."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    with suppress(OSError, ValueError):
        is_known = is_known or "auto_map" in get_tokenizer_config(location, **cached)
    if is_known and not model.trust_remote_code:
        raise InputError(
            f"{model.name} needs to run its own Python code. If you trust it, set model.trust_remote_code=true."
        )


def generation_stop_ids(model: ModelConfig) -> list[int]:
    """The ids at which the model's generation config stops."""
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(_location(model), "generation_config.json", **cached_arguments(model))
        ids = json.loads(Path(path).read_text(encoding="utf-8")).get("eos_token_id") if path else None
    except (OSError, ValueError):  # the file is optional
        return []
    return [ids] if isinstance(ids, int) else list(ids or [])


def processor_template(model: ModelConfig) -> str | None:
    """The chat template of a multimodal model's processor. Servers use it, and it may differ from the tokenizer's."""
    folder = Path(_location(model))
    for name in ("chat_template.json", "processor_config.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):  # the files are optional
            path = (folder if folder.is_dir() else model_folder(model)) / name
            if isinstance(text := json.loads(path.read_bytes())["chat_template"], str):
                return text
    return None


def _location(model: ModelConfig) -> str:
    if model.adapter and (Path(model.adapter).expanduser() / "tokenizer_config.json").is_file():
        return str(Path(model.adapter).expanduser())
    folder = Path(model.name).expanduser()
    return str(folder) if folder.is_dir() else model.name
