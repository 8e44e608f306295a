"""Things that go wrong during a run. Each is applied by calling it with a MonkeyPatch, in the process that trains."""

import os
import resource
import signal
import time
from dataclasses import dataclass

import torch

from sft_app.checkpoint import checkpoints
from sft_app.lightning.module import SftModule
from sft_app.run import inputs


def before_step(patch, action):
    """Call `action(module, step number)` as each step begins."""
    original = SftModule.training_step

    def training_step(module, batch, batch_idx):
        action(module, batch.step.number)
        return original(module, batch, batch_idx)

    patch.setattr(SftModule, "training_step", training_step)


@dataclass
class Signal:
    step: int
    number: int = signal.SIGTERM
    rank: int = 0

    def __call__(self, patch):
        def send(module, step):
            if (step, module.global_rank) == (self.step, self.rank):
                signal.raise_signal(self.number)

        before_step(patch, send)


@dataclass
class KillInSave:
    """SIGKILL once the tensors of `step` are on disk, but before the folder has its name."""

    step: int

    def __call__(self, patch):
        original = checkpoints.publish

        def publish(temporary, folder, marker):
            if folder.name == f"step-{self.step:08d}":
                signal.raise_signal(signal.SIGKILL)
            original(temporary, folder, marker)

        patch.setattr(checkpoints, "publish", publish)


@dataclass
class InfiniteGradient:
    steps: tuple[int, ...]
    rank: int = 0

    def __call__(self, patch):
        def plant(module, step):
            if step in self.steps and module.global_rank == self.rank:
                handle = module.model.model.model.norm.register_forward_hook(lambda *call: poison(handle, call[-1]))

        def poison(handle, hidden):
            handle.remove()
            hidden.register_hook(lambda gradient: torch.full_like(gradient, torch.inf))

        before_step(patch, plant)


@dataclass
class SmallFilesOnly:
    """From `step` on, the system refuses to let a file grow past 64 KiB, much as a full disk would."""

    step: int
    rank: int = 0

    def __call__(self, patch):
        def limit(module, step):
            if (step, module.global_rank) == (self.step, self.rank):
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, resource.RLIM_INFINITY))

        before_step(patch, limit)


@dataclass
class SlowTokenizing:
    seconds: float

    def __call__(self, patch):
        original = inputs.prepare_for

        def prepare_for(*args, **kwargs):
            time.sleep(self.seconds if os.environ["SLURM_PROCID"] == "0" else 0)
            return original(*args, **kwargs)

        patch.setattr(inputs, "prepare_for", prepare_for)


def no_weights(patch):
    def refuse(*args, **kwargs):
        raise AssertionError("weights were loaded")

    patch.setattr("sft_app.model.weights.loading._read_weights", refuse)
