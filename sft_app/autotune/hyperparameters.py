"""The `auto` settings that change a run's result. They follow the model, the method and the data, never the hardware.

docs/defaults.md gives each rule with the measurements behind it.
"""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from sft_app.config import Config
from sft_app.config.fields import picked
from sft_app.config.model import ModelConfig
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData, prepare_data
from sft_app.errors import InputError
from sft_app.model.traits import hidden_size, max_positions
from sft_app.model.weights.configs import load_model_config
from sft_app.packing.plan import MANY_REPEATS, Plan
from sft_app.packing.planning import plan_run, plans_trees
from sft_app.packing.trees import common_prompt_tokens, find_trees, usual_tree_tokens

# A resumed run keeps the saved values of these keys, and its saved length.
_KEPT_KEYS = (
    "optimizer.lr",
    "batch.tokens_per_step",
    "packing.pack_length",
    "data.max_length",
    "data.val_fraction",
    "trainer.val_every_steps",
)
# The rate at a hidden size of 576, and the power of the width by which it falls.
_REFERENCE_WIDTH = 576
_FULL_RATE, _LORA_RATE = (3e-4, 1.6), (1.5e-3, 0.8)
_LOWEST_FULL_RATE, _REFERENCE_ALPHA = 5e-6, 32
# A small file is repeated until the run has seen this much.
_ENOUGH_SUPERVISED_TOKENS, _ENOUGH_SAMPLES = 100_000, 400
_FEWEST_STEPS, _LARGEST_STEP = 100, 2**20
# A step should hold this many trees, and this many times a common prompt's tokens beside it. It may double for that.
_TREES_PER_STEP, _PROMPTS_PER_STEP, _MOST_GROWTH = 2, 6, 2
_USUAL_PACK, _PACKS_PER_STEP, _PACK_UNIT = 2048, 8, 32
_VALIDATION_INTERVAL, _SHORT_RUN_SAMPLES = 100, 20_000
# Whole packs leave part of a small step empty. A trial plan of `_TRIAL_SAMPLES` measures how much.
_SMALL_STEP_SAMPLES, _TRIAL_SAMPLES = 512, 20_000


def context_length(model: ModelConfig) -> int | None:
    return max_positions(load_model_config(model).get_text_config())


def prepare_for(config: Config, **options: Any) -> PreparedData:
    """Calls `prepare_data` for the run that `config` describes, with `options` as further arguments."""
    if "context" not in options:
        with suppress(InputError):  # a tokenizer is all that preparing needs
            options["context"] = context_length(config.model)
    return prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples, **options)


def has_automatic_length(config: Config) -> bool:
    trainer = config.trainer
    return trainer.epochs == "auto" and trainer.max_steps is None and trainer.max_tokens is None


def automatic_keys(config: Config) -> tuple[str, ...]:
    """The config keys that the user has left at `auto`."""
    keys = [key for key in _KEPT_KEYS if attrgetter(key)(config) == "auto"]
    return (*keys, *["trainer.epochs"] * has_automatic_length(config))


def with_saved_choices(config: Config, saved: Mapping[str, Any] | None) -> Config:
    """Replaces each `auto` with its value in `saved`, the config of the run that is being resumed."""
    if not saved:
        return config
    config, keys = copy.deepcopy(config), set(automatic_keys(config))
    if config.batch.samples_per_step and config.batch.samples_per_step != saved["batch"].get("samples_per_step"):
        keys -= {"batch.tokens_per_step"}
    if config.model.adapter:  # version 0.1 gave a PiSSA adapter another rank
        keys |= {"lora.rank", "lora.alpha", "lora.options"}
    if "trainer.epochs" in keys:
        keys |= {"trainer.max_steps", "trainer.max_tokens"}
    for key in keys:
        section, name = key.split(".")
        setattr(getattr(config, section), name, saved[section].get(name, "auto"))
    if config.batch.tokens_per_step != "auto" and "batch.tokens_per_step" in keys:
        config.batch.samples_per_step = None
    return config


def with_hyperparameters(config: Config, data: PreparedData) -> Config:
    """A copy of `config` with a number in place of each `auto` that affects the result."""
    asked, config = config, with_learning_rate(copy.deepcopy(config))
    config.data.max_length, config.data.val_fraction = data.max_length, data.val_fraction
    corpus, trainer, batch = data.train if len(data.train) else data.rendered, config.trainer, config.batch
    epochs = choose_epochs(len(corpus), int(corpus.supervised.sum()))
    if trainer.epochs == "auto":
        trainer.epochs = float(epochs) if has_automatic_length(asked) else None

    mean_length = _mean_length(corpus, data)
    samples = len(corpus) * (trainer.epochs if trainer.epochs and math.isfinite(trainer.epochs) else epochs)
    if trainer.max_tokens:
        samples = min(trainer.max_tokens / mean_length, samples if trainer.epochs else math.inf)
    if batch.samples_per_step:
        batch.tokens_per_step = max(2, round(batch.samples_per_step * mean_length))
    elif batch.tokens_per_step == "auto":
        wanted = _samples_for_sharing(corpus, mean_length) if plans_trees(config.packing, data) else 0
        batch.tokens_per_step = max(
            2, min(round(choose_samples_per_step(samples, wanted) * mean_length), _LARGEST_STEP)
        )
    is_step_typed = asked.batch.tokens_per_step != "auto" and not batch.samples_per_step
    if config.packing.strategy == "wrapped" and not is_step_typed:  # a smaller step would cut every sample more often
        batch.tokens_per_step = max(batch.tokens_per_step, data.max_length)
    if config.packing.pack_length == "auto":
        is_typed = is_step_typed and asked.data.max_length != "auto"
        config.packing.pack_length = data.max_length if is_typed else _pack_length(corpus, config)
    if batch.samples_per_step and batch.samples_per_step <= _SMALL_STEP_SAMPLES and len(data.train):
        _fill_steps(config, data, batch.samples_per_step)
    batch.samples_per_step = None  # or it would overrule the saved number

    if trainer.val_every_steps == "auto" and trainer.val_every_epochs:
        trainer.val_every_steps = None
    elif trainer.val_every_steps == "auto":
        trainer.val_every_steps = _VALIDATION_INTERVAL
        is_short = epochs > 1 or len(corpus) < _SHORT_RUN_SAMPLES
        if has_automatic_length(asked) and is_short and len(data.train):  # so that the best epoch can be exported
            steps_per_epoch = math.ceil(plan_run(config.planning, data).total_steps / epochs)
            if steps_per_epoch < 1.5 * _VALIDATION_INTERVAL:  # and not at step 100 and again at step 110
                trainer.val_every_steps = steps_per_epoch
    return config


def with_learning_rate(config: Config) -> Config:
    optimizer = config.optimizer
    if optimizer.lr != "auto":
        return config
    if "adam" not in optimizer._target_.rpartition(".")[2].lower():
        raise InputError(f"optimizer.lr=auto knows the rates of Adam only. Give {optimizer._target_} an optimizer.lr.")
    width = hidden_size(load_model_config(config.model)) or _REFERENCE_WIDTH
    return replace(config, optimizer=replace(optimizer, lr=choose_learning_rate(width, _lora_alpha(config))))


def choose_learning_rate(width: int, lora_alpha: float | None) -> float:
    """With `alpha / rank` as its scale, LoRA's best rate hardly depends on the rank, and falls as alpha grows."""
    rate, power = _FULL_RATE if lora_alpha is None else _LORA_RATE
    rate *= (_REFERENCE_WIDTH / max(width, _REFERENCE_WIDTH)) ** power
    rate = max(rate, _LOWEST_FULL_RATE) if lora_alpha is None else rate * math.sqrt(_REFERENCE_ALPHA / lora_alpha)
    return float(f"{rate:.2g}")


def choose_epochs(samples: int, supervised_tokens: int) -> int:
    wanted = max(_ENOUGH_SUPERVISED_TOKENS / max(supervised_tokens, 1), _ENOUGH_SAMPLES / samples)
    return max(1, min(math.ceil(wanted - 0.25), MANY_REPEATS))


def choose_samples_per_step(samples_in_run: float, wanted: float = 0) -> float:
    """100 steps for up to 1,000 samples. Beyond, the steps double with each eightfold of the samples.

    A step grows towards `wanted` samples as long as 100 steps remain.
    """
    usual = samples_in_run / max(_FEWEST_STEPS, 10 * math.cbrt(samples_in_run))
    return max(1.0, usual, min(wanted, _MOST_GROWTH * usual, samples_in_run / _FEWEST_STEPS))


def _samples_for_sharing(corpus: Corpus, mean_length: float) -> float:
    """Each step computes a common prompt again, and the start of each tree that it cuts."""
    prompt, trees = common_prompt_tokens(corpus), find_trees(corpus, in_text=True)
    for_trees = _TREES_PER_STEP * usual_tree_tokens(corpus, trees) / mean_length if trees else 0
    return max(for_trees, _PROMPTS_PER_STEP * prompt / max(1, mean_length - prompt))


def describe_choices(keys: tuple[str, ...], config: Config, data: PreparedData, plan: Plan) -> str:
    """One line with the overrides that give the same run. Empty if the user has set them all."""
    tokens = plan.epochs_through(plan.total_steps) * int(data.task.lengths.sum())
    samples = tokens / plan.total_steps / _mean_length(data.task, data)
    notes = {
        "optimizer.lr": "",
        "batch.tokens_per_step": f" (about {samples:,.0f} samples)" if samples >= 1.5 else " (about one sample)",
        "trainer.epochs": f" ({plan.total_steps:,} steps)",
        "data.max_length": "",
        "data.val_fraction": f" ({len(data.validation):,} samples)",
    }
    values = {key: attrgetter(key)(config) for key in notes if key in keys}
    if config.data.val_path is not None:
        values.pop("data.val_fraction", None)
    return ", ".join(f"{key}={value:.12g}{notes[key]}" for key, value in values.items() if value is not None)


def _lora_alpha(config: Config) -> float | None:
    """The alpha that gives the same scale under plain LoRA."""
    lora = config.lora
    return lora.alpha * (math.sqrt(lora.rank) if lora.options.get("use_rslora") else 1) if lora.enabled else None


def _mean_length(corpus: Corpus, data: PreparedData) -> float:
    """The mean length of a step's samples. A source's weight counts tokens, so short samples are drawn more often."""
    lengths = np.minimum(corpus.lengths, data.max_length)
    if not data.source_weights:
        return float(lengths.mean())
    tokens, counts = np.bincount(corpus.source_ids, lengths), np.bincount(corpus.source_ids)
    present = np.flatnonzero(counts)
    weights = np.array([data.source_weights.get(corpus.sources[source], 0.0) for source in present])
    return float(weights.sum() / (weights * counts[present] / tokens[present]).sum())


def _pack_length(corpus: Corpus, config: Config) -> int:
    """A pack holds samples of similar length, so a step needs several packs to be a fair draw from the data."""
    usual = -(-int(np.quantile(corpus.lengths, 0.95, method="lower")) // _PACK_UNIT) * _PACK_UNIT
    share_of_step = min(_USUAL_PACK, picked(config.batch.tokens_per_step) // _PACKS_PER_STEP)
    return min(picked(config.data.max_length), max(usual, share_of_step))


def _fill_steps(config: Config, data: PreparedData, samples_per_step: int) -> None:
    """Tries a few values of `batch.tokens_per_step`, and sets the one that comes closest to `samples_per_step`."""
    budget, steps = picked(config.batch.tokens_per_step), _TRIAL_SAMPLES // samples_per_step
    every = -(-len(data.train) // _TRIAL_SAMPLES) if not data.source_weights else 1
    trial = replace(data, train=data.train.where(np.arange(len(data.train)) % every == 0))
    planning = replace(config.planning, exclude=[], max_steps=steps, max_tokens=None, epochs=1.0)
    errors = {}
    for _ in range(4):
        plan = plan_run(replace(planning, tokens_per_step=budget), trial)
        if plan.total_steps < 3:
            return
        # An epoch's last step holds what is left.
        mean = np.mean([len(plan.step(number).samples) for number in range(1, plan.total_steps)])
        errors[budget] = abs(mean - samples_per_step)
        budget = max(2, round(budget * samples_per_step / mean))
    config.batch.tokens_per_step = min(errors, key=errors.__getitem__)
