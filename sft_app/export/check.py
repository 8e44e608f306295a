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

import numpy as np
import torch
from jinja2 import TemplateError
from torch.nn import functional
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from sft_app.checkpoint.checkpoints import Checkpoint
from sft_app.checkpoint.tensor_files import load_tensors, model_tensors, saved_weights
from sft_app.config import Config
from sft_app.errors import CommandError, RunError
from sft_app.hub.models import cached_arguments
from sft_app.model.dropout import set_dropout
from sft_app.model.traits import setting
from sft_app.model.weights.adapter import attach_adapter
from sft_app.model.weights.configs import auto_class, base_dtype, load_model_config
from sft_app.model.weights.loading import load_model, no_progress_bars
from sft_app.model.weights.trainable import Vocabulary, trainable_model

CHECK_FILE = "check.json"
# The root mean square by which token losses may differ, for the coarsest type that took part.
_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
_NOISE_FACTOR = 4
_IN_MEMORY_BYTES = 2**30  # of a larger model, the layers stay on the disk
_BUILT_IN = (
    "The lighthouse keeper counted 142 steps, wrote the number down, and went back to check it the next morning.",
    "def mean(values):\n    return sum(values) / len(values)\n",
)
Evidence = dict[str, Any]


def read_evidence(checkpoint: Checkpoint) -> Evidence:
    """Empty for a checkpoint from before the check."""
    return dict(json.loads((checkpoint.folder / CHECK_FILE).read_bytes())) if CHECK_FILE in checkpoint.checksums else {}


@no_progress_bars()
def check_export(
    folder: Path, config: Config, checkpoint: Checkpoint, evidence: Evidence, trained_tokenizer: Any
) -> str:
    """What was found, in words. Raises RunError if the export is not the trained model."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.model.trust_remote_code)
        has_samples = bool(evidence)
        evidence = evidence or _built_in(config, checkpoint, trained_tokenizer)
        examples = evidence["chats"] or _built_in_chats(config, trained_tokenizer)
        _check_tokenizer(tokenizer, trained_tokenizer, examples, config.model.template_args)
        stops = _check_stops(folder, tokenizer, checkpoint.stop_ids, evidence)
        watched = [*checkpoint.stop_ids, *checkpoint.new_token_ids]
        error, tolerance, count = _check_losses(folder, config, len(tokenizer), evidence, watched)
    except CommandError:
        raise
    except Exception as failure:
        cause = str(failure) if isinstance(failure, _Mismatch) else f"transformers cannot use it: {failure!r:.400}"
        raise (LossesDiffer if isinstance(failure, _LossMismatch) else RunError)(
            f"The export failed its check, and was not written: {cause}. {checkpoint.folder} is kept. "
            "export.dtype=float32 rules out rounding, and export.check=false writes it unchecked."
        ) from failure
    source = "the training data" if has_samples else "built-in text, since this checkpoint holds no samples"
    compared = f"{len(examples)} of the data's chats" if evidence["chats"] else "a built-in chat"
    chats = f"its template and tokenizer give the trained ids on {compared}"
    if not examples:
        chats = "its tokenizer is the trained one, and no chat was compared"
    return (
        f"Loaded with plain transformers, it has the trained model's losses on {count} tokens of {source} "
        f"(within {error:.1e}; allowed {tolerance:.1e}); {chats}; it stops at {stops}."
    )


class LossesDiffer(RunError):
    """Rounding may be the cause."""


class _Mismatch(Exception):
    pass


class _LossMismatch(_Mismatch):
    pass


def _check_tokenizer(tokenizer: Any, trained: Any, chats: list[dict[str, Any]], template_args: dict[str, Any]) -> None:
    if tokenizer.get_vocab() != trained.get_vocab() or any(tokenizer.encode(t) != trained.encode(t) for t in _BUILT_IN):
        raise _Mismatch("its tokenizer gives other ids than the trained one")
    for chat in chats:
        arguments = {"strftime_now": datetime.fromisoformat(chat["date"]).strftime} | template_args | chat["arguments"]
        prompt = tokenizer.apply_chat_template(
            chat["messages"], add_generation_prompt=True, tokenize=False, **arguments
        )
        if prompt != chat["prompt"]:
            at = next((n for n, (a, b) in enumerate(zip(prompt, chat["prompt"], strict=False)) if a != b), len(prompt))
            found, wanted = (text[max(0, at - 20) : at + 40] for text in (prompt, chat["prompt"]))
            raise _Mismatch(f"its chat template writes {found!r} where training had {wanted!r}")
        if tokenizer.encode(prompt + chat["answer"], add_special_tokens=False) != chat["ids"]:
            raise _Mismatch("its tokenizer gives other ids for a chat than those that were trained")


def _check_stops(folder: Path, tokenizer: Any, stop_ids: list[int], evidence: Evidence) -> str:
    own = GenerationConfig.from_pretrained(folder).eos_token_id
    found, endings = {own} if isinstance(own, int) else set(own or ()), evidence["ending_ids"]

    def names(ids: Any) -> str:
        return " ".join(map(str, tokenizer.convert_ids_to_tokens(sorted(ids)))) or "no token"

    if stop_ids and found != set(stop_ids):
        raise _Mismatch(f"its stop tokens are {names(found)}, and those of training are {names(stop_ids)}")
    if endings and tokenizer.eos_token_id not in endings:
        raise _Mismatch(f"its eos_token is {tokenizer.eos_token}, and answers end with the stop token {names(endings)}")
    return names(found)


def _check_losses(
    folder: Path, config: Config, vocabulary: int, evidence: Evidence, watched: list[int]
) -> tuple[float, float, int]:
    """`watched` tokens are few, and matter too much to be averaged away."""
    samples = evidence["samples"]
    with _loaded(folder, config, vocabulary) as (model, dtype):
        found = np.concatenate(_token_losses(model, [sample["ids"] for sample in samples]))
    wanted = np.concatenate([sample["losses"] for sample in samples])
    rounding = max(_TOLERANCES.get(name.removeprefix("torch."), 0) for name in (str(dtype), evidence["dtype"]))
    tolerance = max(rounding, _NOISE_FACTOR * evidence["noise"])
    # Rounding may send a few tokens to another expert.
    errors = np.sort(np.abs(found - wanted))[: len(found) - len(found) // 20 * (rounding > _TOLERANCES["float32"])]
    error = float(np.sqrt(np.mean(errors**2)))
    if not (error <= tolerance and abs(found.mean() - wanted.mean()) <= tolerance / 2):
        raise _LossMismatch(
            f"its loss on a few samples is {found.mean():.4f}, and the trained model's {wanted.mean():.4f} "
            f"(token losses differ by {error:.1e}, and {tolerance:.1e} is allowed)"
        )
    is_watched = np.isin(np.concatenate([sample["ids"][1:] for sample in samples]), watched)
    if is_watched.any() and (rise := (found - wanted)[is_watched].mean()) > _NOISE_FACTOR * tolerance:
        raise _LossMismatch(f"its loss on the stop tokens and new tokens is {rise:.2f} above the trained model's")
    return error, tolerance, len(found)


@torch.no_grad()
def _token_losses(model: Any, samples: list[list[int]]) -> list[list[float]]:
    """In one pass, since that may read every layer from the disk. Padding on the right changes nothing before it."""
    ids = torch.tensor([[*own, *own[-1:] * (max(map(len, samples)) - len(own))] for own in samples])
    logits = model.eval()(input_ids=ids, use_cache=False).logits
    return [
        functional.cross_entropy(rows[: len(own) - 1].float(), torch.tensor(own[1:]), reduction="none").tolist()
        for rows, own in zip(logits, samples, strict=True)
    ]


@contextmanager
def _loaded(folder: Path, config: Config, vocabulary: int) -> Iterator[tuple[Any, torch.dtype]]:
    """The model on the CPU, and the coarsest type that it is stored or computed in."""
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
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors")) * 4 // base_dtype(settings).itemsize
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".offload-") as scratch:
        if size > _IN_MEMORY_BYTES:
            options |= {"device_map": "auto", "max_memory": {"cpu": size // 16}, "offload_folder": scratch}
        model, info = auto_class(settings).from_pretrained(folder, output_loading_info=True, **options)
        if odd := sorted({*info["missing_keys"], *info["unexpected_keys"]}):
            raise _Mismatch(f"its weights do not match its config at {odd[0]}")
        yield model, base_dtype(settings)


def _with_adapter(folder: Path, config: Config, settings: Any, vocabulary: int, options: dict[str, Any]) -> Any:
    adapt = partial(attach_adapter, folder=folder)
    if config.model.quantize:  # transformers cannot quantize fused experts
        return load_model(config.model, dtype=torch.float32, vocab_size=vocabulary, adapt=adapt), torch.float32
    # In its own type the base stays mapped from its files, and takes no memory that the system cannot take back.
    layers, width = (
        setting(settings.get_text_config(), key, default=0) for key in ("num_hidden_layers", "hidden_size")
    )
    options["dtype"] = base_dtype(settings) if 48 * layers * width**2 > 4 * _IN_MEMORY_BYTES else torch.float32
    cached = cached_arguments(config.model, weights=True)
    model = auto_class(settings).from_pretrained(config.model.name, config=settings, **options, **cached)
    if vocabulary > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapt(model)
    return model, options["dtype"]


def _built_in(config: Config, checkpoint: Checkpoint, tokenizer: Any) -> Evidence:
    """The trained model is put together as for a resume, with its adapters not merged."""
    vocabulary = Vocabulary(len(tokenizer), checkpoint.new_token_ids)
    model = trainable_model(config, vocabulary, torch.float32, saved=saved_weights(checkpoint.folder))
    load_tensors(model_tensors(model), checkpoint.folder, None)
    set_dropout(model, 0.0)
    samples = [tokenizer.encode(text) for text in _BUILT_IN]
    scored = [{"ids": ids, "losses": own} for ids, own in zip(samples, _token_losses(model, samples), strict=True)]
    return {"samples": scored, "dtype": "float32", "noise": 0.0, "ending_ids": [], "chats": []}


def _built_in_chats(config: Config, tokenizer: Any) -> list[dict[str, Any]]:
    messages, now = [{"role": "user", "content": _BUILT_IN[0]}], datetime.now()
    arguments = {"strftime_now": now.strftime} | config.model.template_args
    try:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)
    except (TemplateError, TypeError, ValueError):  # it may have no template, or one that needs parts or tools
        return []
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    return [
        {"messages": messages, "prompt": prompt, "answer": "", "ids": ids, "arguments": {}, "date": now.isoformat()}
    ]
