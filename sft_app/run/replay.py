"""`retain=replay`: the base model answers general prompts once, and the run trains toward it on those answers."""

import gc
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from sft_app.checkpoint.identity import model_identity
from sft_app.checkpoint.run_folder import REPLAY_FILE
from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.data.general.replay import answers_as_text, replay_prompts
from sft_app.data.hashing import digest
from sft_app.data.prepare import PreparedData
from sft_app.data.sources.files import cache_folder
from sft_app.errors import InputError
from sft_app.model.generate import Sampler, generate
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.replay import WithReplay
from sft_app.model.weights.configs import load_model_config
from sft_app.model.weights.saved_model import SavedModel
from sft_app.packing.layout import LayoutOptions
from sft_app.run.base_reference import BaseReference
from sft_app.run.spec import RunSpec, vocabulary_of
from sft_app.storage import write_atomically
from sft_app.storage.urls import Location

_ANSWER_TOKENS, _TEMPERATURE, _BATCH_SIZE = 96, 0.8, 64
_OF_THE_BASE = ("model", "model.quantize", "model.config", "model.adapter")


def saved_answers(run_dir: Location | None) -> str | None:
    """Those that a run began with. Sampling again, on another device, could give others."""
    return path.read_bytes().decode() if run_dir and (path := run_dir / REPLAY_FILE).is_file() else None


def base_answers(config: Config, data: PreparedData, device: torch.device) -> str:
    """From the cache, or else sampled into it."""
    prompts = replay_prompts(config.retain.path, config.data, data.chat, data.max_length)
    base = {key: value for key, value in model_identity(config).items() if key in _OF_THE_BASE}
    room = [min(_ANSWER_TOKENS, data.max_length - len(prompt)) for prompt in prompts]
    key = digest(base, prompts, room, data.stop_ids, data.token_pieces, _TEMPERATURE)
    if not (path := cache_folder(config.data) / f"replay-{key}.jsonl").is_file():
        with _lock(path):  # jobs that start side by side must get the same answers
            if not path.is_file():
                answers = _sample(config, data, prompts, device)
                write_atomically(path, answers_as_text(prompts, (a[:n] for a, n in zip(answers, room, strict=True))))
                gc.collect()
                torch.cuda.empty_cache()
    return path.read_text(encoding="utf-8")


def _lock(path: Path) -> FileLock:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".lock").touch()
    except OSError as error:
        raise InputError(
            f"The cache in {path.parent} cannot be written ({error.strerror}). Set data.cache_dir."
        ) from error
    return FileLock(path.with_suffix(".lock"))


def _sample(config: Config, data: PreparedData, prompts: list[list[int]], device: torch.device) -> list[list[int]]:
    """Each answer ends in a stop token if the model ended it."""
    saved, dtype = (
        SavedModel.base(config.model),
        compute_dtype(resolve_precision(config.trainer.precision, device.type)),
    )
    say(f"The base model answers {len(prompts):,} prompts for retain=replay. This is done once, into the cache.")
    if lack := saved.lack_of_room(dtype, device):
        say(f"That runs on the CPU, since {lack}.")
        device, dtype = torch.device("cpu"), torch.bfloat16
    model = saved.load(vocabulary_of(data, load_model_config(config.model), config.model.adapter), dtype, device)
    with tokenizing_progress() as progress:
        generations = generate(
            model,
            prompts,
            stop_ids=data.stop_ids,
            max_new_tokens=_ANSWER_TOKENS,
            batch_size=_BATCH_SIZE,
            samplers=[Sampler(_TEMPERATURE, 1.0, np.random.default_rng(number)) for number in range(len(prompts))],
            progress=lambda done: progress("Answering", done, len(prompts)),
        )
    answers = ([*one.tokens, *data.stop_ids[: one.stopped]] for one in generations)
    size = len(data.tokenizer)  # a padded output layer has ids that the tokenizer lacks
    return [list(takewhile(lambda token: token < size, answer)) for answer in answers]


def add_replay_objective(spec: RunSpec, model: PackedLM, options: LayoutOptions) -> None:
    """`model` has not been trained yet. All ranks have to call this."""
    if planned := spec.plan.replayed_samples():
        reference = BaseReference(spec, model, options, spec.data.train, planned)
        model.set_objective(WithReplay(model.objective, reference.distributions))
