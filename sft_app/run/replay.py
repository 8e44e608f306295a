"""`retain=replay`: the base model answers general prompts once, and the run trains toward it on those answers."""

import gc
from itertools import takewhile

import numpy as np
import torch

from sft_app.checkpoint.identity import model_identity
from sft_app.checkpoint.run_folder import REPLAY_FILE
from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.data.general.replay import answers_as_text, cached_file, replay_prompts
from sft_app.data.hashing import digest
from sft_app.data.prepare import PreparedData
from sft_app.model.generate import Sampler, generate
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.replay import WithReplay
from sft_app.model.weights.configs import load_model_config
from sft_app.model.weights.saved_model import SavedModel
from sft_app.packing.layout import LayoutOptions
from sft_app.run.base_reference import BaseReference
from sft_app.run.spec import RunSpec, vocabulary_of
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

    def sampled() -> str:
        answers = _sample(config, data, prompts, device)
        gc.collect()
        torch.cuda.empty_cache()
        return answers_as_text(prompts, (answer[:most] for answer, most in zip(answers, room, strict=True)))

    return cached_file(config.data, f"replay-{key}.jsonl", sampled).read_text(encoding="utf-8")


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
