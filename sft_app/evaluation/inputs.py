"""Which models and which rows `evaluate` judges. `typed` holds the keys that were given on the command line."""

import hashlib
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from sft_app.autotune.hyperparameters import prepare_for
from sft_app.checkpoint.checkpoints import Checkpoint
from sft_app.checkpoint.run_folder import EXPORT, SAMPLES_FILE
from sft_app.config import Config
from sft_app.config.compose import compose_config
from sft_app.config.data import ColumnsConfig, DataConfig, FormatConfig, ReadingConfig
from sft_app.config.fields import literal
from sft_app.config.saved import CONFIG_FILE, read_saved
from sft_app.console import ProgressCallback, show
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData
from sft_app.data.readers.reading import read_batches
from sft_app.data.transform import Transform
from sft_app.data.values import as_record
from sft_app.distributed.ranks import Ranks
from sft_app.errors import CommandError, InputError
from sft_app.evaluation.answers import SavedModel, before_and_after, draw
from sft_app.evaluation.saved_transform import allowed_transform
from sft_app.export.choice import choose_checkpoint
from sft_app.export.destinations import export_location, has_export, read_manifest
from sft_app.export.export import export_checkpoint
from sft_app.notices import Notice, warning
from sft_app.redaction import masked
from sft_app.run.inputs import read_saved_identity
from sft_app.storage import read_lines
from sft_app.storage.mirror import on_disk
from sft_app.storage.urls import location

# These say where a run's own data is, and do not carry over to another file.
_PLACE_KEYS = ("kind", "config", "split", "revision", "domain", "encoding", "sheet", "filter", "fraction", "max_rows")


@dataclass(frozen=True)
class Rows:
    data: PreparedData
    corpus: Corpus  # those to judge
    title: str
    notices: list[Notice]


def on_these_devices(config: Config, typed: Collection[str]) -> Config:
    """A run's saved config does not say which machines there are now."""
    devices = {key: None for key in ("devices", "num_nodes", "shard_size") if f"trainer.{key}" not in typed}
    return replace(config, trainer=replace(config.trainer, **devices))  # type: ignore[arg-type]


@contextmanager
def chosen_models(
    config: Config, typed: Collection[str], ranks: Ranks
) -> Iterator[tuple[dict[str, SavedModel], int | None]]:
    """The models by their labels, and the tuned one's step. All ranks have to enter this."""
    run_dir = location(config.run_dir)
    if not (run_dir / CONFIG_FILE).is_file():
        if "export.checkpoint" in typed or ("run_dir" in typed and "model.name" not in typed):
            raise InputError(
                f"{run_dir} holds no run: it has no {CONFIG_FILE}. Name a run's folder, or a model with model.name=."
            )
        yield {"model": SavedModel.find(config.model)}, None
        return
    # `export` writes into the run's folder unless the saved `export.path` is given again.
    places = [config, *[_exporting_to(config, None)] * ("export.path" not in typed)]
    exports = {
        read_manifest(folder := export_location(place)).get("step"): folder for place in places if has_export(place)
    }
    if "export.checkpoint" in typed:
        checkpoint = ranks.on_rank_zero(lambda: choose_checkpoint(config, show))
        step: int | None = checkpoint.state.step
        if step not in exports or checkpoint.folder.parent.parent != run_dir:
            with _temporary_export(config, checkpoint, ranks) as folder:
                yield before_and_after(config.model, folder), step
            return
    elif exports:
        step = max(exports, key=lambda step: step or 0)
    else:
        raise InputError(f"{run_dir} has no exported model of its own. Make one with: sft-app export run_dir={run_dir}")
    yield before_and_after(config.model, on_disk(exports[step])), step


@contextmanager
def _temporary_export(config: Config, checkpoint: Checkpoint, ranks: Ranks) -> Iterator[Path]:
    scratch = config.run_folder / ranks.on_rank_zero(lambda: f".sft_app-{uuid.uuid4().hex}")
    folder = scratch / EXPORT

    def export() -> None:
        if not folder.exists():  # on a disk that they share, rank 0's serves all
            export_checkpoint(_exporting_to(config, str(folder)), checkpoint, lambda _: None)

    try:
        ranks.in_turn(export)
        yield folder
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _exporting_to(config: Config, path: str | None) -> Config:
    return replace(config, export=replace(config.export, path=path, hub_id=None, gguf=None))


def choose_rows(config: Config, typed: Collection[str], transform: Transform, progress: ProgressCallback) -> Rows:
    """All of a `data.path` that was typed, and otherwise the validation split."""
    # Typed again because it holds a secret, the run's own path is no other file.
    saved_path = ((read_saved(location(config.run_dir)) or {}).get("data") or {}).get("path")
    is_given_again = config.data.path != saved_path == masked(str(config.data.path))
    is_whole_file = "data.path" in typed and config.data.path is not None and not is_given_again
    options = _for_another_file(config.data, typed) if is_whole_file else config.data
    if "data.val_path" in typed and "data.max_length" not in typed:
        options = replace(options, max_length="auto")
    if options.train_on == "all":  # prompt and answer cannot be told apart under this mask
        options = replace(options, train_on="assistant")
    data = prepare_for(
        replace(config, data=options),
        progress=progress,
        transform=transform,
        saved_identity={} if is_whole_file else read_saved_identity(config),
        judged=read_saved_identity(config),
    )
    if not (is_whole_file or len(data.validation)):
        raise InputError("There is no validation split to evaluate on. Name a file with data.path=FILE.")
    corpus = data.train if is_whole_file else data.validation
    corpus = corpus.where(np.isin(np.arange(len(corpus)), draw(corpus, config.evaluate.max_samples, config.seed)))
    title = options.path if is_whole_file else options.val_path or "the validation split"
    is_own_split = not any(key.startswith("data.") for key in typed) and options.val_path is None
    return Rows(data, corpus, masked(str(title)), [] if is_own_split else _trained_on(config, corpus, progress))


def original_rows(corpus: Corpus, data: PreparedData) -> dict[str, dict[str, Any]]:
    """Each sample's columns as its file has them, by id."""
    ids = [corpus.sample_id(index) for index in range(len(corpus))]
    rows: dict[str, dict[str, Any]] = {}
    for number in np.unique(corpus.source_ids):
        wanted = set(corpus.numbers("record")[corpus.source_ids == number].tolist())
        for batch in read_batches(source := data.sources[number]):
            own = ((record, row) for record, row in enumerate(batch.rows, batch.first_record) if record in wanted)
            rows |= {f"{source.name}:{record}": as_record(row.value) for record, row in own}
    return {name: rows[name.partition(".")[0]] for name in ids}


def _trained_on(config: Config, corpus: Corpus, progress: ProgressCallback) -> list[Notice]:
    """By their prompts, or else their tokens."""
    log = config.run_folder / SAMPLES_FILE
    if not log.is_file():
        return []
    try:
        saved = compose_config([f"run_dir={literal(config.run_dir)}"], from_saved=True)
        saved.data.cache_dir = config.data.cache_dir
        options: dict[str, Any] = {
            "transform": allowed_transform(saved, []),
            "saved_identity": read_saved_identity(saved),
        }
        train = prepare_for(replace(saved, model=config.model), progress=progress, **options).train
    except CommandError as error:
        text = f"Whether the run trained on these rows is not known, as its data cannot be read: {error}"
        return [warning("trained_on", text)]
    names = {name for line in read_lines(log) for name in line["samples"]["id"]}
    train = train.where(np.array([train.sample_id(index) in names for index in range(len(train))], bool))

    def contents(own: Corpus) -> list[bytes]:
        return [hashlib.blake2b(own.tokens(index).data, digest_size=16).digest() for index in range(len(own))]

    seen = set(contents(train.where(np.isin(train.lengths, corpus.lengths))))
    known = np.isin(corpus.numbers("group"), train.numbers("group")) | [own in seen for own in contents(corpus)]
    if not known.any():
        return []
    text = (
        f"The run trained on {known.sum():,} of these {len(corpus):,} samples, or on their prompts, so it scores too "
        "well. Evaluate on other rows, or train with data.decontaminate."
    )
    return [warning("trained_on", text)]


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
    # What kept rows out of training must not keep them from being judged.
    dropping = ("dedupe", "decontaminate", "max_length", "overflow")
    changes |= {key: getattr(DataConfig(), key) for key in dropping if f"data.{key}" not in typed}
    return replace(options, **changes, sources={}, val_fraction=0.0, val_path=None, val_max_samples=None, exclude=[])
