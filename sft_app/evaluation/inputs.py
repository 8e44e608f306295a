"""The models and the rows that `evaluate` scores. `typed` holds the keys that were given on the command line."""

import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sft_app.autotune.hyperparameters import prepare_for
from sft_app.checkpoint.checkpoints import Checkpoint, checkpoint_folders, newest_valid
from sft_app.checkpoint.run_folder import EXPORT, SAMPLES_FILE
from sft_app.config import Config
from sft_app.config.compose import compose_config
from sft_app.config.data import ColumnsConfig, DataConfig, FormatConfig, ReadingConfig
from sft_app.config.fields import literal
from sft_app.config.saved import CONFIG_FILE, read_saved
from sft_app.console import ProgressCallback, show, warn
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData
from sft_app.data.readers.reading import read_batches
from sft_app.data.transform import Transform
from sft_app.data.values import as_record
from sft_app.distributed.ranks import Ranks
from sft_app.errors import CommandError, InputError
from sft_app.evaluation.answers import draw
from sft_app.evaluation.saved_transform import allowed_transform
from sft_app.export.choice import choose_checkpoint
from sft_app.export.destinations import export_location, has_export, read_manifest
from sft_app.export.export import export_checkpoint
from sft_app.model.weights.saved_model import SavedModel, before_and_after
from sft_app.model.weights.trainable import Vocabulary
from sft_app.notices import Notice, warning
from sft_app.redaction import masked
from sft_app.run.inputs import read_saved_identity
from sft_app.storage import read_lines
from sft_app.storage.mirror import on_disk
from sft_app.storage.urls import location

# These keys locate the run's training data, and do not apply to another file.
_SOURCE_KEYS = ("kind", "config", "split", "revision", "domain", "encoding", "sheet", "filter", "fraction", "max_rows")


@dataclass(frozen=True)
class Rows:
    data: PreparedData
    corpus: Corpus  # the samples to score
    title: str
    notices: list[Notice]


def on_these_devices(config: Config, typed: Collection[str]) -> Config:
    """Forgets the device counts of a run's saved config, since this machine may have others."""
    devices = {key: None for key in ("devices", "num_nodes", "shard_size") if f"trainer.{key}" not in typed}
    return replace(config, trainer=replace(config.trainer, **devices))  # type: ignore[arg-type]


@contextmanager
def chosen_models(
    config: Config, typed: Collection[str], ranks: Ranks
) -> Iterator[tuple[dict[str, SavedModel], int | None]]:
    """Yields the models by label, and the tuned model's step. All ranks have to enter this."""
    run_dir = location(config.run_dir)
    if choice := config.evaluate.checkpoint:
        config, typed = replace(config, export=replace(config.export, checkpoint=choice)), [*typed, "export.checkpoint"]
    if not (run_dir / CONFIG_FILE).is_file():
        if "export.checkpoint" in typed or ("run_dir" in typed and "model.name" not in typed):
            raise InputError(
                f"{run_dir} holds no run: it has no {CONFIG_FILE}. Name a run's folder, or a model with model.name=."
            )
        yield {"model": SavedModel.find(config.model)}, None
        return
    if choice == "all":
        yield _every_checkpoint(config, ranks), None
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


@dataclass(frozen=True, kw_only=True)
class _CheckpointModel(SavedModel):
    """It is exported only while it loads, so that the disk holds one export at a time."""

    config: Config
    checkpoint: Checkpoint
    ranks: Ranks

    def load(self, vocabulary: Vocabulary, dtype: torch.dtype, device: torch.device) -> Any:
        with _temporary_export(self.config, self.checkpoint, self.ranks) as folder:
            tuned = before_and_after(self.config.model, folder)["tuned"]
            # Every rank has to have loaded it before one of them removes it.
            return self.ranks.share_errors(lambda: tuned.load(vocabulary, dtype, device))


def _every_checkpoint(config: Config, ranks: Ranks) -> dict[str, SavedModel]:
    def valid() -> list[Checkpoint]:
        folders = reversed(checkpoint_folders(location(config.run_dir)).items())
        return [one for pair in folders if (one := newest_valid(dict([pair]), lambda _, text: warn(text)))]

    if not (checkpoints := ranks.on_rank_zero(valid)):
        raise InputError(f"{config.run_dir} holds no valid checkpoint. Leave out evaluate.checkpoint.")
    models = {"base": before_and_after(config.model, config.run_folder)["base"]}
    for checkpoint in checkpoints:
        options = replace(config.model, name=str(checkpoint.folder))
        models[checkpoint.folder.name] = _CheckpointModel(options, config=config, checkpoint=checkpoint, ranks=ranks)
    return models


@contextmanager
def _temporary_export(config: Config, checkpoint: Checkpoint, ranks: Ranks) -> Iterator[Path]:
    scratch = config.run_folder / ranks.on_rank_zero(lambda: f".sft_app-{uuid.uuid4().hex}")
    folder = scratch / EXPORT

    def export() -> None:
        if not folder.exists():  # on a shared disk, all ranks use rank 0's export
            export_checkpoint(_exporting_to(config, str(folder)), checkpoint, lambda _: None)

    try:
        ranks.in_turn(export)
        yield folder
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _exporting_to(config: Config, path: str | None) -> Config:
    return replace(config, export=replace(config.export, path=path, hub_id=None, gguf=None))


def choose_rows(config: Config, typed: Collection[str], transform: Transform, progress: ProgressCallback) -> Rows:
    """Every row of a `data.path` that is on the command line, and otherwise the validation split."""
    # A path with a secret is masked in the saved config. Given again in full, it is still the run's data.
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
    is_run_split = not any(key.startswith("data.") for key in typed) and options.val_path is None
    return Rows(data, corpus, masked(str(title)), [] if is_run_split else _trained_on(config, corpus, progress))


def original_rows(corpus: Corpus, data: PreparedData) -> dict[str, dict[str, Any]]:
    """Each sample's columns as its file has them, by id."""
    ids = [corpus.sample_id(index) for index in range(len(corpus))]
    rows: dict[str, dict[str, Any]] = {}
    for number in np.unique(corpus.source_ids):
        wanted = set(corpus.numbers("record")[corpus.source_ids == number].tolist())
        for batch in read_batches(source := data.sources[number]):
            found = ((record, row) for record, row in enumerate(batch.rows, batch.first_record) if record in wanted)
            rows |= {f"{source.name}:{record}": as_record(row.value) for record, row in found}
    return {name: rows[name.partition(".")[0]] for name in ids}


def _trained_on(config: Config, corpus: Corpus, progress: ProgressCallback) -> list[Notice]:
    """A warning if the run trained on samples with the same prompt or the same tokens as those of `corpus`."""
    log = config.run_folder / SAMPLES_FILE
    if not log.is_file():
        return []
    try:
        saved = compose_config([f"run_dir={literal(config.run_dir)}"], from_saved=True)
        saved.data.cache_dir = config.data.cache_dir
        transform, identity = allowed_transform(saved, []), read_saved_identity(saved)
        saved = replace(saved, model=config.model)
        train = prepare_for(
            saved, progress=progress, transform=transform, saved_identity=identity, with_val_sets=False
        ).train
    except CommandError as error:
        text = f"Whether the run trained on these rows is not known, as its data cannot be read: {error}"
        return [warning("trained_on", text)]
    names = {name for line in read_lines(log) for name in line["samples"]["id"]}
    train = train.where(np.array([train.sample_id(index) in names for index in range(len(train))], bool))

    def digests(part: Corpus) -> list[bytes]:
        return [part.content_hash(index) for index in range(len(part))]

    seen = set(digests(train.where(np.isin(train.lengths, corpus.lengths))))
    known = np.isin(corpus.numbers("group"), train.numbers("group")) | [one in seen for one in digests(corpus)]
    if not known.any():
        return []
    text = (
        f"The run trained on {known.sum():,} of these {len(corpus):,} samples, or on their prompts, so it scores too "
        "well. Evaluate on other rows, or train with data.decontaminate."
    )
    return [warning("trained_on", text)]


def _for_another_file(options: DataConfig, typed: Collection[str]) -> DataConfig:
    """Options that read another file like the run's sources, so that the model gets prompts like those of training."""
    changes: dict[str, Any] = {key: getattr(ReadingConfig, key) for key in _SOURCE_KEYS if f"data.{key}" not in typed}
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
    if sources and options.format == FormatConfig() and all(other.format == sources[0].format for other in sources):
        changes["format"] = sources[0].format
    # The filters that kept rows out of training must not keep them out of the evaluation.
    dropping = ("dedupe", "decontaminate", "max_length", "overflow")
    changes |= {key: getattr(DataConfig(), key) for key in dropping if f"data.{key}" not in typed}
    return replace(options, **changes, sources={}, val_fraction=0.0, val_path=None, val_max_samples=None, exclude=[])
