"""Which models and which rows `evaluate` judges. `typed` holds the keys that were given on the command line."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from sft_app.checkpoint.run_folder import EXPORT
from sft_app.config import Config
from sft_app.config.data import ColumnsConfig, DataConfig, FormatConfig, ReadingConfig
from sft_app.config.saved import CONFIG_FILE
from sft_app.console import ProgressCallback
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData, prepare_data
from sft_app.data.transform import Transform
from sft_app.errors import InputError
from sft_app.evaluation.answers import SavedModel, before_and_after
from sft_app.export.export import is_export
from sft_app.storage.mirror import on_disk
from sft_app.storage.urls import location
from sft_app.training.inputs import begun_identity

# These say where a run's own data is, and do not carry over to another file.
_PLACE_KEYS = ("kind", "config", "split", "revision", "domain", "encoding", "filter", "fraction", "max_rows")


def choose_models(config: Config, typed: Collection[str]) -> dict[str, SavedModel]:
    run_dir = location(config.run_dir)
    if (run_dir / CONFIG_FILE).is_file():
        if not is_export(run_dir / EXPORT):
            raise InputError(f"{run_dir} has no exported model yet. Make one with: sft-app export run_dir={run_dir}")
        return before_and_after(config.model, on_disk(run_dir / EXPORT))
    if "run_dir" in typed and "model.name" not in typed:
        raise InputError(
            f"{run_dir} holds no run: it has no {CONFIG_FILE}. Name a run's folder, or a model with model.name=."
        )
    return {"model": SavedModel.find(config.model)}


def choose_rows(
    config: Config, typed: Collection[str], transform: Transform, progress: ProgressCallback
) -> tuple[PreparedData, Corpus, str]:
    """All of a `data.path` that was typed, and otherwise the validation split. Last comes a name for the rows."""
    is_whole_file = "data.path" in typed and config.data.path is not None
    options = _for_another_file(config.data, typed) if is_whole_file else config.data
    if options.train_on == "all":  # prompt and answer cannot be told apart under this mask
        options = replace(options, train_on="assistant")
    data = prepare_data(
        options,
        config.model,
        keep_long=config.packing.cuts_samples,
        progress=progress,
        transform=transform,
        begun_as={} if is_whole_file else begun_identity(config),
    )
    if is_whole_file:
        return data, data.train, str(options.path)
    if not len(data.validation):
        raise InputError("There is no validation split to evaluate on. Name a file with data.path=FILE.")
    return data, data.validation, options.val_path or "the validation split"


def _for_another_file(options: DataConfig, typed: Collection[str]) -> DataConfig:
    """The file is read as the run's sources were, so that the model gets the prompts it was trained on."""
    changes: dict[str, Any] = {key: getattr(ReadingConfig, key) for key in _PLACE_KEYS if f"data.{key}" not in typed}
    sources = list(options.sources.values())
    if sources and options.system is None and "data.system" not in typed:
        if len({source.system for source in sources}) > 1:
            raise InputError(
                "The run's sources have different system prompts. "
                "Choose one for this file with data.system=TEXT, or none with data.system=null."
            )
        changes["system"] = sources[0].system
    if sources and all(source.raw for source in sources) and "data.raw" not in typed:
        changes["raw"] = True
    columns = {}
    for key in (spec.name for spec in fields(ColumnsConfig)):
        names = {getattr(source.columns, key) for source in sources}
        if len(names) == 1 and getattr(options.columns, key) is None and f"data.columns.{key}" not in typed:
            columns[key] = names.pop()
    changes["columns"] = replace(options.columns, **columns | {"weight": None})
    if sources and options.format == FormatConfig() and all(own.format == sources[0].format for own in sources):
        changes["format"] = sources[0].format
    changes |= {key: getattr(DataConfig(), key) for key in ("dedupe", "decontaminate") if f"data.{key}" not in typed}
    return replace(options, **changes, sources={}, val_fraction=0.0, val_path=None, val_max_samples=None, exclude=[])
