"""Finds settings that have no effect given the others. One that was meant to change the result is an error."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import NamedTuple

from sft_app.config import Config
from sft_app.config.compose.values import leaves
from sft_app.config.data import ReadingConfig
from sft_app.config.saved import holds_run, read_saved
from sft_app.errors import InputError
from sft_app.notices import Notice, warning
from sft_app.storage.urls import location

_TRAINING_ONLY = "optimizer scheduler checkpoint callbacks loggers loss distill retain"


class NoEffect(InputError):
    def __init__(self, message: str, keys: Collection[str] = ()) -> None:
        super().__init__(message)
        self.keys = set(keys)


class Given(NamedTuple):
    """The dotted keys that a command set, by how it set them."""

    changed: set[str]  # differ from the default or the saved config, because of the user or a recipe
    written: set[str]  # in the user's file or on the command line, including the names of chosen groups
    typed: set[str]  # on the command line
    has_saved: bool


class _Rule(NamedTuple):
    applies: bool
    keys: str  # keys or sections, separated by spaces
    reason: str  # with the fix
    # The keys that turn `keys` off. If one is typed, a file's value of `keys` only gets a warning.
    # None means that no result depends on `keys`, so they are never an error.
    switches: str | None = None


def unused_settings(config: Config, given: Given, command: str) -> Iterator[Notice]:
    """Raises one error for the unused settings that stop the command, and yields a warning for the others."""
    left, problems = sorted(given.changed), dict[str, list[str]]()
    for rule in _rules(config, given, command):
        starts = tuple(f"{start}." for start in rule.keys.split())
        if not (found := [key for key in left if rule.applies and f"{key}.".startswith(starts)]):
            continue
        left = [key for key in left if key not in found]
        names = list(dict.fromkeys("data.sources" if rule.keys == "data.sources" else key for key in found))
        text = f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect: {rule.reason}"
        is_overruled = bool(given.typed.intersection((rule.switches or "").split()))
        meant = [key for key in found if key in (given.typed if is_overruled else given.written)]
        if rule.switches is not None and meant:
            problems[text] = meant
        else:
            yield warning("unused_setting", text)
    sources: dict[str, ReadingConfig] = {f"data.sources.{name}": each for name, each in config.data.sources.items()}
    sources |= {f"data.val_sets.{name}": each for name, each in config.data.val_sets.items()}
    for key, source in ({"data": config.data} | sources).items():
        if f"{key}.system" in given.changed and _names_no_file(source.system or ""):
            text = f"{key}.system={source.system} looks like a path, but there is no such file. Check the path."
            problems[f"{text} If it is the prompt itself, write it into a file, and name that."] = [f"{key}.system"]
    if (refused := [key for keys in problems.values() for key in keys]) and not _began_with(config, refused):
        raise NoEffect("\n".join(problems), refused)
    yield from (warning("unused_setting", text) for text in problems)


def _began_with(config: Config, keys: list[str]) -> bool:
    """Whether the run in `run_dir` saved these values, in which case its first command must be able to resume it."""
    if not (config.run_dir and holds_run(run_dir := location(config.run_dir))):
        return False
    saved, now = dict(leaves(read_saved(run_dir) or {})), dict(leaves(asdict(config)))
    return all(saved.get(key) == now.get(key) for key in keys)


def _names_no_file(text: str) -> bool:
    is_path = re.fullmatch(r"(~|\.{0,2}/)[\w .~/-]+|[\w.~-]+(/[\w.-]+)+/?|[\w-]+\.[a-z][a-z0-9]{0,7}", text)
    return bool(is_path) and not os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113 (these never raise)


def _rules(config: Config, given: Given, command: str) -> list[_Rule]:
    data, lora, scheduler, logger = config.data, config.lora, config.scheduler, config.logger
    has_weights = not data.has_default_source and any(source.weight is not None for source in data.sources.values())
    has_validation = data.val_path is not None or data.val_fraction != 0
    validates = has_validation or bool(data.val_sets)
    is_evaluating = command == "evaluate"
    return [
        _Rule(True, "hydra.run.dir hydra.sweep.dir hydra.sweep.subdir", "results go to run_dir. Set run_dir=FOLDER."),
        _Rule(True, "hydra.mode hydra.sweeper", "sweeps are typed, as in -m optimizer.lr=1e-4,1e-3.", ""),
        _Rule(True, "hydra", "Hydra composes the config, and does not run the job. Leave it out."),
        _Rule(command != "trace", "step sample", "only `trace` reads it. A run's length is trainer.max_steps.", ""),
        _Rule(
            command in ("export", "trace", "evaluate", "audit", "chat"),
            _TRAINING_ONLY,
            f"`{command}` does not train. Give it to `train`, with a new run_dir.",
            ""
            if given.has_saved and any(key.startswith(tuple(_TRAINING_ONLY.split())) for key in given.typed)
            else None,
        ),
        _Rule(
            not lora.enabled,
            "lora.rank lora.alpha lora.dropout lora.target_modules lora.options export.merge_lora",
            "LoRA is off, so this would be a full fine-tune. Add lora=default, or leave it out.",
            "lora lora.enabled",
        ),
        _Rule(
            data.has_default_source and not is_evaluating,
            "data.sources",
            f"{'data.path' if data.path else 'data.kind=python'} replaces it. "
            "To train on both, give each as data.sources.NAME.path; to drop the sources, add '~data.sources'.",
            "data.path data.kind",
        ),
        _Rule(
            not config.optimizer._target_.endswith((".AdamW", ".AdamW8bit")),
            "optimizer.beta1 optimizer.beta2 optimizer.eps",
            f"only AdamW gets these. Give {config.optimizer._target_} its arguments, as in "
            "optimizer.betas=[0.9,0.95] or optimizer.arguments.eps=1e-6.",
            "optimizer optimizer._target_",
        ),
        _Rule(
            scheduler._target_ is not None,
            "scheduler.name scheduler.warmup_steps scheduler.warmup_ratio scheduler.min_lr_ratio "
            "scheduler.decay_fraction",
            "scheduler._target_ replaces the built-in schedule. Give the scheduler's argument of that name as "
            "scheduler.arguments.NAME, or leave it out.",
            "scheduler._target_",
        ),
        _Rule(scheduler._target_ is None, "scheduler.arguments", "no scheduler gets them. Set scheduler._target_."),
        _Rule(
            scheduler.name != "wsd", "scheduler.decay_fraction", "only `wsd` reads it. Add scheduler=wsd.", "scheduler"
        ),
        _Rule(
            scheduler.name == "constant",
            "scheduler.min_lr_ratio",
            "scheduler=constant does not decay. Use scheduler=cosine, linear or wsd.",
            "scheduler",
        ),
        _Rule(
            command != "dashboard" and not {"wandb", "mlflow"} & set(logger.names),
            "logger.project",
            "neither W&B nor MLflow is in use. Add logger=wandb.",
        ),
        _Rule(command != "dashboard" and "wandb" not in logger.names, "logger.entity", "W&B is off. Add logger=wandb."),
        _Rule(not has_weights, "batch.weight_by", "no source has a weight. Set data.sources.NAME.weight.", "data.path"),
        _Rule(
            config.batch.samples_per_step is not None and "batch.tokens_per_step" in given.written,
            "batch.tokens_per_step",
            "batch.samples_per_step sets it. Leave one of the two out, or set batch.samples_per_step=null.",
            "batch.samples_per_step",
        ),
        _Rule(
            data.val_path is not None and data.val_fraction not in (0, "auto"),
            "data.val_fraction",
            "data.val_path is the validation data. Leave one of the two out.",
            "data.val_path",
        ),
        _Rule(data.val_path is None, "data.val_revision", "it is the revision of data.val_path. Set that too.", ""),
        _Rule(
            not validates,
            "trainer.val_every_steps trainer.val_every_epochs",
            "validation is off. Set data.val_fraction above 0, or data.val_path.",
        ),
        _Rule(
            config.distill.teacher is None,
            "distill",
            "there is no teacher. Set distill.teacher, or leave it out.",
            "distill.teacher",
        ),
        _Rule(not config.retain.replays, "retain.fraction retain.path", "replay is off. Add retain=replay.", "retain"),
        _Rule(
            not has_validation,
            "data.val_max_samples" + " checkpoint.keep_best" * config.checkpoint.keep_best,
            "validation is off. Set data.val_fraction above 0, or data.val_path.",
        ),
        _Rule(
            config.packing.allow_split and not config.packing.cuts_samples,
            "packing.allow_split",
            f"packing={config.packing.strategy} cuts no sample. Add packing=bfd_split.",
            # In a sweep over strategies, it is the consent for those that cut.
            None if "packing" in given.written else "",
        ),
        _Rule(
            config.export.gguf is None,
            "export.llama_cpp",
            "no GGUF file is asked for. Add export.gguf=q8_0.",
            "export.gguf",
        ),
        _Rule(
            config.export.hub_id is None,
            "export.hub_private",
            "nothing is uploaded. Set export.hub_id.",
            "export.hub_id",
        ),
        _Rule(
            not config.evaluate.temperature,
            "evaluate.top_p",
            "answers are greedy. Set evaluate.temperature.",
            "evaluate.temperature",
        ),
        _Rule(
            "pass_at_k" not in config.evaluate.metrics,
            "evaluate.k evaluate.allow_code_execution evaluate.timeout_seconds evaluate.memory_mib",
            "only pass_at_k reads it. Add evaluate.metrics=[pass_at_k].",
            "evaluate.metrics",
        ),
        _Rule(config.profile.gpu is None, "profile.price_per_hour", "no GPU is named. Set profile.gpu, such as H100."),
    ]
