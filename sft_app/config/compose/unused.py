"""Settings that have no effect beside the others, each with its fix."""

import os
import re
from collections.abc import Collection, Iterator

from sft_app.config import Config
from sft_app.config.data import ReadingConfig
from sft_app.notices import Notice, warning

_TRAINING_ONLY = "optimizer scheduler checkpoint callbacks loggers loss"


def unused_settings(config: Config, given: Collection[str], command: str) -> Iterator[Notice]:
    """`given` holds the dotted keys that the user set."""
    left = sorted(given)
    for applies, keys, reason in _rules(config, command):
        found = [key for key in left if applies and any(f"{key}.".startswith(f"{start}.") for start in keys.split())]
        if found:
            left = [key for key in left if key not in found]
            names = list(dict.fromkeys("data.sources" if keys == "data.sources" else key for key in found))
            verb = "has" if len(names) == 1 else "have"
            yield warning("unused_setting", f"{', '.join(names)} {verb} no effect: {reason}")
    sources: dict[str, ReadingConfig] = {f"data.sources.{name}": each for name, each in config.data.sources.items()}
    for key, source in ({"data": config.data} | sources).items():
        if f"{key}.system" in given and _names_no_file(source.system or ""):
            text = f"{key}.system={source.system} looks like a path, but there is no such file. Check the path."
            yield warning("missing_prompt_file", f"{text} A value that names no file is itself the prompt.")


def _names_no_file(text: str) -> bool:
    is_path = re.fullmatch(r"(~|\.{0,2}/)[\w .~/-]+|[\w.~-]+(/[\w.-]+)+/?|[\w-]+\.[a-z][a-z0-9]{0,7}", text)
    return bool(is_path) and not os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113 (these never raise)


def _rules(config: Config, command: str) -> list[tuple[bool, str, str]]:
    """(whether it applies, the keys or sections, the cause and the fix)"""
    data, lora, scheduler, logger = config.data, config.lora, config.scheduler, config.logger
    reads_run = command in ("export", "trace", "evaluate")
    has_weights = not data.has_own_source and any(source.weight is not None for source in data.sources.values())
    has_validation = data.val_path is not None or data.val_fraction != 0
    return [
        (True, "hydra.run.dir hydra.sweep.dir hydra.sweep.subdir", "results go to run_dir. Set run_dir=FOLDER."),
        (True, "hydra.mode hydra.sweeper", "sweeps are given on the command line, as in -m optimizer.lr=1e-4,1e-3."),
        (True, "hydra", "Hydra composes the config, and does not run the job. Leave it out."),
        (command != "trace", "step sample", "only `trace` reads it. A run's length is trainer.max_steps."),
        (reads_run, _TRAINING_ONLY, f"`{command}` does not train. Give it to `train`, with a new run_dir."),
        (
            not lora.enabled,
            "lora.rank lora.alpha lora.dropout lora.target_modules lora.options export.merge_lora",
            "LoRA is off, so this is a full fine-tune. Add lora=default.",
        ),
        (
            data.has_own_source and command != "evaluate",
            "data.sources",
            f"{'data.path' if data.path else 'data.kind=python'} replaces it. "
            "To train on both, give each as data.sources.NAME.path; to drop the sources, add '~data.sources'.",
        ),
        (
            not config.optimizer._target_.endswith((".AdamW", ".AdamW8bit")),
            "optimizer.beta1 optimizer.beta2 optimizer.eps",
            f"only AdamW gets these. Give {config.optimizer._target_} its own, as in optimizer.betas=[0.9,0.95] "
            "or optimizer.arguments.eps=1e-6.",
        ),
        (scheduler.name != "wsd", "scheduler.decay_fraction", "only `wsd` reads it. Add scheduler=wsd."),
        (
            scheduler.name == "constant",
            "scheduler.min_lr_ratio",
            "scheduler=constant does not decay. Use scheduler=cosine, linear or wsd.",
        ),
        (
            command != "dashboard" and not {"wandb", "mlflow"} & set(logger.names),
            "logger.project",
            "neither W&B nor MLflow is in use. Add logger=wandb.",
        ),
        (command != "dashboard" and "wandb" not in logger.names, "logger.entity", "W&B is off. Add logger=wandb."),
        (not has_weights, "batch.weight_by", "no source has a weight. Set data.sources.NAME.weight."),
        (
            data.val_path is not None and data.val_fraction not in (0, "auto"),
            "data.val_fraction",
            "data.val_path is the validation data. Leave one of the two out.",
        ),
        (data.val_path is None, "data.val_revision", "it is the revision of data.val_path. Set that too."),
        (
            not has_validation,
            "data.val_max_samples trainer.val_every_steps" + " checkpoint.keep_best" * config.checkpoint.keep_best,
            "validation is off. Set data.val_fraction above 0, or data.val_path.",
        ),
        (
            config.packing.allow_split and config.packing.strategy not in ("bfd_split", "wrapped"),
            "packing.allow_split",
            f"packing={config.packing.strategy} cuts no sample. Add packing=bfd_split.",
        ),
        (config.export.hub_id is None, "export.hub_private", "nothing is uploaded. Set export.hub_id."),
        (not config.evaluate.temperature, "evaluate.top_p", "answers are greedy. Set evaluate.temperature."),
        (
            "pass_at_k" not in config.evaluate.metrics,
            "evaluate.k evaluate.allow_code_execution evaluate.timeout_seconds evaluate.memory_mib",
            "only pass_at_k reads it. Add evaluate.metrics=[pass_at_k].",
        ),
        (config.profile.gpu is None, "profile.price_per_hour", "no card is named. Set profile.gpu, such as H100."),
    ]
