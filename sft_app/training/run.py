"""A run from start to end."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from sft_app.checkpoint import run_folder
from sft_app.checkpoint.checkpoints import checkpoint_folders, read_checkpoint
from sft_app.checkpoint.export import choose_checkpoint, export_checkpoint
from sft_app.checkpoint.identity import portable
from sft_app.checkpoint.resume import Start, find_start, open_run_folder
from sft_app.checkpoint.tensor_files import load_tensors
from sft_app.config import Config
from sft_app.config.saved import read_saved
from sft_app.console import ProgressCallback
from sft_app.distributed.agreement import require_shared_run_dir
from sft_app.distributed.hardware import hardware_notices
from sft_app.distributed.local_ranks import default_environment
from sft_app.distributed.parallel import reshard
from sft_app.distributed.ranks import Ranks, SharedError, join_ranks
from sft_app.errors import Stopped
from sft_app.packing.planning import filler_advice, layout_options
from sft_app.signals import StopSignal, resume_command, stop_signals
from sft_app.training.build import RunSpec, build_runtime
from sft_app.training.datamodule import PlanDataModule
from sft_app.training.events import Observer, RunEnd, RunStart
from sft_app.training.fit import fit
from sft_app.training.job_inputs import prepare_job
from sft_app.training.module import SftModule
from sft_app.training.optim import training_tensors
from sft_app.training.out_of_memory import explained_out_of_memory
from sft_app.training.runtime import CheckOutcome, Runtime

T = TypeVar("T")
Check = Callable[[Runtime], CheckOutcome]


def train(
    config: Config,
    *,
    argv: Sequence[str],
    check: Check,
    observers: Sequence[Observer],
    progress: ProgressCallback | None = None,
) -> None:
    """Train, or resume. `argv` is the command as typed: it starts the other ranks, and is shown to resume with."""
    with stop_signals() as stop, _job(config, argv) as ranks, ExitStack() as held:
        spec = prepare_job(config, ranks, progress, ranks.on_rank_zero(lambda: _earlier_config(config)))
        config = spec.config
        ranks.on_rank_zero(lambda: held.enter_context(run_folder.locked(Path(config.run_dir))))
        require_shared_run_dir(Path(config.run_dir), ranks)
        run = _Run(spec, find_start(spec, ranks), ranks, observers if ranks.rank == 0 else ())
        run.to_the_end(check, stop, resume_command(argv, config.run_dir))


def with_runtime(
    config: Config, job: Callable[[Runtime], T], *, argv: Sequence[str], progress: ProgressCallback | None = None
) -> T:
    """Start the ranks and build the model as `train` does, then call `job` on every rank."""
    with _job(config, argv) as ranks:
        runtime = build_runtime(prepare_job(config, ranks, progress), ranks)
        return ranks.on_all_ranks(lambda: job(runtime))


class _Run:
    def __init__(self, spec: RunSpec, start: Start, ranks: Ranks, observers: Sequence[Observer]) -> None:
        self.spec, self.start, self.ranks, self.observers = spec, start, ranks, observers
        self.run_dir, self.progress = Path(spec.config.run_dir), start.progress
        self.announced = False

    def to_the_end(self, check: Check, stop: StopSignal, command: str) -> None:
        self.notify_all([], self.start.damaged.values())
        if self.is_finished:
            self.confirm_finished()
            return
        self.notify_all(*hardware_notices(self.ranks))
        end = RunEnd("failed", self.progress.step, None)
        try:
            self.take_steps(check, stop)
            _release_memory()
            if not self.is_finished:
                end = replace(end, outcome="stopped")
                raise SharedError(Stopped(f"Saved step {self.progress.step}. To resume:\n{command}"))
            end = replace(end, outcome="finished", export_dir=self.ranks.on_rank_zero(self.export))
        finally:
            for observer in self.observers if self.announced else ():
                observer.on_end(replace(end, completed_steps=self.progress.step))

    @property
    def is_finished(self) -> bool:
        return self.progress.step >= self.spec.plan.total_steps

    def take_steps(self, check: Check, stop: StopSignal) -> None:
        spec, start, ranks = self.spec, self.start, self.ranks
        self.notify_all([], [notice.text for notice in spec.warnings])
        runtime = build_runtime(spec, ranks)
        self.notify_all([], [notice.text for notice in runtime.model.notices])
        # The check sees the base weights on a resume too, so that it decides as it did the first time.
        outcome = ranks.on_all_ranks(lambda: check(runtime), long_timeout=False)
        self.notify_all(outcome.notes, outcome.warnings)
        reshard(runtime.model)

        module = SftModule(runtime, ranks, self.progress)
        if checkpoint := start.checkpoint:
            tensors = training_tensors(runtime.model.model, module.optimizer, updates=self.progress.updates)
            ranks.on_all_ranks(lambda: load_tensors(tensors, checkpoint.folder, ranks.host_group))
            self.notify(f"{'Branching' if start.is_branch else 'Resuming'} from {checkpoint.folder}.")
        for name, (old, new) in start.changes.items():
            self.notify(f"Changed from step {self.progress.step + 1} on: {name} was {old}, is now {new}.")
        ranks.on_rank_zero(lambda: open_run_folder(start, spec))

        options = layout_options(
            spec.config, world_size=ranks.world_size, mode=outcome.mode, share_prefixes=outcome.share_prefixes
        )
        if self.observers and (advice := filler_advice(spec.config, spec.data, spec.plan, options)):
            self.notify(advice, warning=True)
        ranks.on_all_ranks(lambda: self.announce(runtime, outcome))
        datamodule = PlanDataModule(runtime, options, completed_steps=self.progress.step)
        fit(spec, module, datamodule, facts=start.facts, stop=stop, observers=self.observers, notify=self.notify)

    def announce(self, runtime: Runtime, outcome: CheckOutcome) -> None:
        event = RunStart(
            config=runtime.config,
            data=runtime.data,
            plan=runtime.plan,
            run_id=self.start.record.run_id,
            completed_steps=self.progress.step,
            device=runtime.device.type,
            world_size=runtime.world_size,
            strategy=self.spec.strategy,
            precision=runtime.precision,
            attention=runtime.model.attention,
            check=outcome.report,
        )
        self.announced = True
        for observer in self.observers:
            observer.on_start(event)

    def export(self) -> Path:
        config = portable(self.spec.config, self.spec.data)
        checkpoint = read_checkpoint(checkpoint_folders(self.run_dir)[self.progress.step])
        if config.export.checkpoint:
            checkpoint = choose_checkpoint(self.run_dir, config.export.checkpoint, self.warn)
        export_dir = export_checkpoint(config, checkpoint)
        run_folder.write_record(self.run_dir, replace(self.start.record, finished_step=self.progress.step))
        return export_dir

    def confirm_finished(self) -> None:
        """The job may have died between its last save and its export."""
        export_dir = self.run_dir / run_folder.EXPORT
        is_exported = self.start.record.finished_step == self.progress.step
        if self.start.checkpoint:
            self.ranks.on_rank_zero(lambda: export_dir if is_exported and export_dir.is_dir() else self.export())
        self.notify(
            f"The run in {self.run_dir} has finished, at step {self.progress.step}. "
            "A larger trainer.max_steps extends it; another run_dir starts a new one."
        )

    def notify(self, text: str, *, warning: bool = False) -> None:
        for observer in self.observers:
            observer.on_notice(text, warning=warning)

    def warn(self, text: str) -> None:
        self.notify(text, warning=True)

    def notify_all(self, notes: Iterable[str], warnings: Iterable[str]) -> None:
        for note in notes:
            self.notify(note)
        for warning in warnings:
            self.warn(warning)


@contextmanager
def _job(config: Config, argv: Sequence[str]) -> Iterator[Ranks]:
    deterministic, was_deterministic = config.trainer.deterministic, torch.are_deterministic_algorithms_enabled()
    with default_environment({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if deterministic else {}):
        if deterministic:
            torch.use_deterministic_algorithms(True)
        try:
            with join_ranks(config.trainer, argv) as ranks, explained_out_of_memory(config):
                yield ranks
        finally:
            if deterministic:
                torch.use_deterministic_algorithms(was_deterministic)


def _earlier_config(config: Config) -> dict[str, Any] | None:
    """The saved config of the run that this command resumes or branches, if any."""
    folders = [Path(config.run_dir)]
    if config.checkpoint.resume_from:
        folders.append(Path(config.checkpoint.resume_from).expanduser().resolve().parent.parent)
    return next((read_saved(folder) for folder in folders if run_folder.read_record(folder)), None)


def _release_memory() -> None:
    """Lightning's objects refer to each other, so the model and optimizer wait for a collection."""
    gc.collect()
    torch.cuda.empty_cache()
