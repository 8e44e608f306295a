"""Loads an export with plain transformers, and compares it with what was trained."""

import gc
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from sft_app.checkpoint.checkpoints import Checkpoint
from sft_app.checkpoint.tensor_files import load_tensors, model_tensors, saved_weights
from sft_app.config import Config
from sft_app.errors import CommandError, RunError
from sft_app.export.image_check import check_images
from sft_app.export.loss_check import check_losses, token_losses
from sft_app.export.settings_files import lost_settings
from sft_app.export.tensor_check import MaybeRounding, Mismatch, Written, check_tensors
from sft_app.hub.models import cached_arguments
from sft_app.internals.transformers import attention_implementation
from sft_app.model.dropout import set_dropout
from sft_app.model.traits import setting
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.configs import auto_class, base_dtype, load_model_config
from sft_app.model.weights.loading import load_model, no_progress_bars
from sft_app.model.weights.quantized import is_dequantized
from sft_app.model.weights.stored_files import StoredTensors
from sft_app.model.weights.trainable import Vocabulary, trainable_model

CHECK_FILE = "check.json"
_IN_MEMORY_BYTES = 2**30  # of a larger model, the layers stay on the disk
_BUILT_IN_TEXTS = (
    "The lighthouse keeper counted 142 steps, wrote the number down, and went back to check it the next morning.",
    "def mean(values):\n    return sum(values) / len(values)\n",
)
SavedLosses = dict[str, Any]


def read_saved_losses(checkpoint: Checkpoint) -> SavedLosses:
    """The trained model's losses and example chats, as the checkpoint holds them. Older checkpoints have none."""
    return dict(json.loads((checkpoint.folder / CHECK_FILE).read_bytes())) if CHECK_FILE in checkpoint.checksums else {}


@no_progress_bars()
def check_export(
    folder: Path,
    config: Config,
    checkpoint: Checkpoint,
    saved_losses: SavedLosses,
    trained_tokenizer: Any,
    written: Written | None,
) -> str:
    """Returns a summary, or raises RunError if the export is not the trained model. An adapter has no `written`."""
    try:
        tensors = f" {check_tensors(folder, written)}" if written else ""
        if lost := lost_settings(folder, config.model):
            raise Mismatch(f"it lacks what the base has in {lost[0]}")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.model.trust_remote_code)
        has_samples = bool(saved_losses)
        saved_losses = saved_losses or _losses_on_built_in_text(config, checkpoint, trained_tokenizer)
        arguments = saved_losses.get("arguments", config.model.template_args)  # version 0.1 left them to the client
        examples = saved_losses["chats"] or _built_in_chats(trained_tokenizer, arguments)
        _check_tokenizer(tokenizer, trained_tokenizer, examples, arguments)
        stops = _check_stops(folder, tokenizer, checkpoint.stop_ids, saved_losses)
        with _load_export(folder, config, saved_losses.get("vocabulary", len(tokenizer))) as model:
            watched, kind = [*checkpoint.stop_ids, *checkpoint.new_token_ids], type(model).__name__
            losses = check_losses(
                model, stored_as := written.coarsest if written else model.dtype, saved_losses, watched
            )
            if "with_images" in saved_losses:
                losses += f", and {check_images(folder, model, config.model, stored_as, saved_losses)}"
    except CommandError:
        raise
    except Exception as failure:
        cause = str(failure) if isinstance(failure, Mismatch) else f"transformers cannot use it: {failure!r:.400}"
        is_rounding = isinstance(failure, MaybeRounding) and bool(written and written.coarsest != torch.float32)
        raise (RoundedAway if is_rounding else RunError)(
            f"The export failed its check, and was not written: {cause}. {checkpoint.folder} is kept. "
            f"{'export.dtype=float32 rules out rounding. ' * is_rounding}export.check=false writes it unchecked."
        ) from failure
    count = sum(len(sample["losses"]) for sample in saved_losses["samples"])
    source = "the training data" if has_samples else "built-in text, since this checkpoint holds no samples"
    compared = f"{len(examples)} of the data's chats" if saved_losses["chats"] else "a built-in chat"
    chats = f"its template and tokenizer give the trained ids on {compared}"
    if not examples:
        chats = "its tokenizer is the trained one, and no chat was compared"
    return (
        f"{_how_loaded(config, kind, is_adapter=not written)}, it has the trained model's losses on {count} tokens of "
        f"{source} {losses}; {chats}; it stops at {stops}.{tensors}"
    )


def _how_loaded(config: Config, kind: str, *, is_adapter: bool) -> str:
    if not is_adapter:
        return f"Loaded with plain transformers as {kind}"
    state = "in NF4" if config.model.quantize else "dequantized" * is_dequantized(load_model_config(config.model))
    return f"Loaded with peft on its base{f' ({state})' * bool(state)}, a {kind}"


class RoundedAway(RunError):
    """The check failed in half precision, and may pass in float32."""


def _check_tokenizer(tokenizer: Any, trained: Any, chats: list[dict[str, Any]], template_args: dict[str, Any]) -> None:
    encodes_alike = all(tokenizer.encode(text) == trained.encode(text) for text in _BUILT_IN_TEXTS)
    if tokenizer.get_vocab() != trained.get_vocab() or not encodes_alike:
        raise Mismatch("its tokenizer gives other ids than the trained one")
    for chat in chats:
        arguments = {"strftime_now": datetime.fromisoformat(chat["date"]).strftime} | template_args | chat["arguments"]
        messages = chat["messages"]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)
        if prompt != chat["prompt"]:
            at = next((n for n, (a, b) in enumerate(zip(prompt, chat["prompt"], strict=False)) if a != b), len(prompt))
            found, wanted = (text[max(0, at - 20) : at + 40] for text in (prompt, chat["prompt"]))
            raise Mismatch(f"its chat template writes {found!r} where training had {wanted!r}")
        if tokenizer.encode(prompt + chat["answer"], add_special_tokens=False) != chat["ids"]:
            raise Mismatch("its tokenizer gives other ids for a chat than those that were trained")


def _check_stops(folder: Path, tokenizer: Any, stop_ids: list[int], saved_losses: SavedLosses) -> str:
    eos_ids = GenerationConfig.from_pretrained(folder).eos_token_id
    found, endings = {eos_ids} if isinstance(eos_ids, int) else set(eos_ids or ()), saved_losses["ending_ids"]

    def names(ids: Any) -> str:
        return " ".join(map(str, tokenizer.convert_ids_to_tokens(sorted(ids)))) or "no token"

    if stop_ids and found != set(stop_ids):
        raise Mismatch(f"its stop tokens are {names(found)}, and those of training are {names(stop_ids)}")
    if endings and tokenizer.eos_token_id not in endings:
        raise Mismatch(f"its eos_token is {tokenizer.eos_token}, and answers end with the stop token {names(endings)}")
    return names(found)


@contextmanager
def _load_export(folder: Path, config: Config, vocabulary: int) -> Iterator[Any]:
    """Yields the exported model, on the CPU."""
    gc.collect()
    options: dict[str, Any] = {"trust_remote_code": config.model.trust_remote_code}
    is_adapter = (folder / "adapter_config.json").is_file()
    settings = load_model_config(config.model) if is_adapter else AutoConfig.from_pretrained(folder, **options)
    options |= {"use_kernels": False, "dtype": torch.float32}
    if setting(settings.get_text_config(), "attn_logit_softcapping"):  # SDPA leaves the cap out
        options["attn_implementation"] = "eager"
    if is_adapter:
        yield _with_adapter(folder, config, settings, vocabulary, options)
        return
    size = 4 * sum(tensor.numel() for tensor in StoredTensors(folder).values())
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".offload-") as scratch:
        if size > _IN_MEMORY_BYTES:
            options |= {"device_map": "auto", "max_memory": {"cpu": size // 16}, "offload_folder": scratch}
        model, info = auto_class(settings).from_pretrained(folder, output_loading_info=True, **options)
        if odd := sorted(info["missing_keys"]):
            raise Mismatch(f"its weights do not match its config at {odd[0]}")
        has_remote_code = config.model.trust_remote_code
        if not has_remote_code and auto_class(settings) is not auto_class(load_model_config(config.model)):
            raise Mismatch(f"it is a {type(model).__name__}, which its base is not")
        yield model


def _with_adapter(folder: Path, config: Config, settings: Any, vocabulary: int, options: dict[str, Any]) -> Any:
    adapt = partial(SavedAdapter(folder).attach, as_named=True)
    # In its stored dtype a large base stays memory-mapped, so the system can reclaim the memory that it takes.
    text_config = settings.get_text_config()
    layers, width = (setting(text_config, key, default=0) for key in ("num_hidden_layers", "hidden_size"))
    is_large = 48 * layers * width**2 > 4 * _IN_MEMORY_BYTES
    options["dtype"] = base_dtype(settings) if is_large and not config.model.quantize else torch.float32
    if config.model.quantize or is_dequantized(settings):  # transformers loads some of these wrongly
        model = load_model(config.model, dtype=options["dtype"], vocab_size=vocabulary, adapt=adapt)
        model.set_attn_implementation(options.get("attn_implementation", attention_implementation(model.config)))
        return model
    cached = cached_arguments(config.model, weights=True)
    model = auto_class(settings).from_pretrained(config.model.name, config=settings, **options, **cached)
    if vocabulary > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapt(model)
    return model


def _losses_on_built_in_text(config: Config, checkpoint: Checkpoint, tokenizer: Any) -> SavedLosses:
    """Stands in for saved losses. It loads the trained model as a resume would, with its adapters unmerged."""
    vocabulary = Vocabulary(len(tokenizer), checkpoint.new_token_ids)
    model = trainable_model(config, vocabulary, torch.float32, saved=saved_weights(checkpoint.folder))
    load_tensors(model_tensors(model), checkpoint.folder, None)
    set_dropout(model, 0.0)
    samples = [tokenizer.encode(text) for text in _BUILT_IN_TEXTS]
    scored = [{"ids": ids, "losses": row} for ids, row in zip(samples, token_losses(model, samples), strict=True)]
    return {"samples": scored, "dtype": "float32", "noise": 0.0, "ending_ids": [], "chats": []}


def _built_in_chats(tokenizer: Any, template_args: dict[str, Any]) -> list[dict[str, Any]]:
    messages, now = [{"role": "user", "content": _BUILT_IN_TEXTS[0]}], datetime.now()
    arguments = {"strftime_now": now.strftime} | template_args
    try:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)
    except (TemplateError, TypeError, ValueError):  # it may have no template, or one that needs parts or tools
        return []
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    return [
        {"messages": messages, "prompt": prompt, "answer": "", "ids": ids, "arguments": {}, "date": now.isoformat()}
    ]
