"""The LightningDataModule: it reads, tokenizes, buckets, packs and plans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
from lightning.pytorch import LightningDataModule

from sft_app.autotune.hyperparameters import automatic_keys, with_learning_rate
from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.data.sources.in_memory import with_rows
from sft_app.distributed.placement import Placement
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError
from sft_app.lightning.strategies import ranks_of
from sft_app.lightning.trainer_settings import with_run_length
from sft_app.packing.plan import Plan
from sft_app.packing.planning import filler_advice, validation_steps
from sft_app.run.batches import StepBatch, StepLoader, build_batch
from sft_app.run.inputs import prepare_inputs, with_saved_settings
from sft_app.run.run import Run

if TYPE_CHECKING:
    from datasets import Dataset

Rows: TypeAlias = "Dataset | Sequence[Mapping[str, Any]]"
# What the corpus and the plan are made from. The module's config may differ in the rest, such as the optimizer.
_DATA_SETTINGS = (
    *("seed", "data", "batch", "packing", "retain"),
    *(f"model.{key}" for key in ("name", "revision", "chat_template", "template_args", "add_tokens")),
    *(f"trainer.{key}" for key in ("max_steps", "max_tokens", "epochs", "context_parallel")),
)


class SftDataModule(LightningDataModule):
    """Turns rows into the steps of a run. After `setup`, `data` is the tokenized corpus and `plan` has its steps.

    Args:
        config: From `load_config`.
        train: A `datasets.Dataset` or a list of rows, in any form that a file may have. Default: `config.data`.
        validation: The same for validation. Default: `data.val_path`, or a share of the training rows.
    """

    data: PreparedData
    plan: Plan
    automatic: tuple[str, ...]  # the keys that were left to `auto`

    def __init__(self, config: Config, train: "Rows | None" = None, validation: "Rows | None" = None) -> None:
        super().__init__()
        self.config, self._rows = config, (train, validation)
        self._resolved: Config | None = None
        self._is_prepared = False

    def prepare_data(self) -> None:
        """Downloads and tokenizes into the cache. Several ranks do this in `setup`, where an error reaches them all."""
        if self.trainer is None or self.trainer.world_size == 1:
            self._prepare()
            self._is_prepared = self.trainer is not None

    def setup(self, stage: str = "fit") -> None:
        if not self._is_prepared:
            self._prepare()
        self._is_prepared = False

    def resolve(self, config: Config, ranks: Ranks) -> Config:
        """A module's `config`, with the files, Hub commits and numbers that `setup` settled."""
        if differing := [key for key in _DATA_SETTINGS if attrgetter(key)(config) != attrgetter(key)(self.config)]:
            raise InputError(f"SftModule and SftDataModule differ in {', '.join(differing)}. Give them one config.")
        settled = self._resolved
        assert settled is not None
        keys = ["max_steps", "max_tokens", "epochs", *["val_every_steps"] * (config.trainer.val_every_steps == "auto")]
        resolved = replace(
            config,
            run_dir=settled.run_dir if config.run_dir == self.config.run_dir else config.run_dir,
            data=settled.data,
            batch=settled.batch,
            packing=settled.packing,
            model=replace(config.model, revision=settled.model.revision),
            trainer=replace(config.trainer, **{key: getattr(settled.trainer, key) for key in keys}),
        )
        # The module's config may differ in `lora`, and so get another rate.
        begun = ranks.on_rank_zero(lambda: with_learning_rate(with_saved_settings(resolved)))
        return replace(resolved, optimizer=begun.optimizer, lora=begun.lora)

    def train_dataloader(self) -> StepLoader:
        """The whole run is one Lightning epoch, which resumes after the last completed step."""
        run, corpus = self._run, self.data.train
        options = run.layout_options()
        if run.spec.ranks.rank == 0 and (advice := filler_advice(corpus, self.plan, options)):
            run.notify(advice)
        return StepLoader(
            self.plan.total_steps,
            lambda index: build_batch(self.plan.step(index + 1), corpus, options, run.model, run.spec.ranks),
            first=lambda: run.state.step,
        )

    def val_dataloader(self) -> StepLoader:
        """The validation split, and then each of `data.val_sets`."""
        run, options = self._run, self._run.layout_options()
        corpora = {None: self.data.validation} | self.data.val_sets
        steps = [(name, step) for name in corpora for step in validation_steps(run.spec.config.planning, corpora[name])]

        def build(index: int) -> StepBatch:
            name, step = steps[index]
            return replace(build_batch(step, corpora[name], options, run.model, run.spec.ranks), val_set=name)

        return StepLoader(len(steps), build)

    def _prepare(self) -> None:
        trainer, config = self.trainer, self.config
        ranks = ranks_of(trainer) if trainer else Ranks(Placement("self"), torch.device("cpu"))
        if trainer and trainer.state.fn == "fit":
            config = with_run_length(config, trainer)
        if any(rows is not None for rows in self._rows):
            config = replace(config, data=ranks.in_turn(lambda: with_rows(self.config.data, *self._rows)))
        self.automatic = automatic_keys(config)
        self._resolved, self.data, self.plan = prepare_inputs(config, ranks)

    @property
    def _run(self) -> Run:
        if self.trainer is None:
            raise InputError("The layout of a step depends on the model's check. Pass this to trainer.fit first.")
        return cast(Run, self.trainer.lightning_module.run)
