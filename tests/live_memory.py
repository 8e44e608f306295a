"""Counts the bytes of the tensors that are alive, as a GPU's allocator would."""

import functools
import json
import os
import weakref
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sft_app.training import startup
from sft_app.training.module import SftModule


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak, self._seen = 0, 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if (
                torch.is_tensor(tensor)
                and tensor.is_cpu
                and (storage := tensor.untyped_storage())._cdata not in self._seen
            ):
                self._seen.add(storage._cdata)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, key, size):
        self._seen.discard(key)
        self.live -= size

    def peak_of(self, work):
        self.peak = self.live
        return work(), self.peak


@dataclass
class RecordPeaks:
    """Applied in the process that trains. Rank 0 writes the peaks of the trial and of each step to `path`."""

    path: object

    def __call__(self, patch):
        memory, peaks = LiveBytes(), {"trial": [], "steps": []}

        def recorded(name, function):
            @functools.wraps(function)
            def call(*args, **kwargs):
                result, peak = memory.peak_of(lambda: function(*args, **kwargs))
                peaks[name].append(peak)
                if os.environ["SLURM_PROCID"] == "0":
                    self.path.write_text(json.dumps(peaks))
                return result

            return call

        patch.setattr(startup, "run_memory_trial", recorded("trial", startup.run_memory_trial))
        patch.setattr(SftModule, "training_step", recorded("steps", SftModule.training_step))
        memory.__enter__()

    def read(self):
        peaks = json.loads(self.path.read_text())
        return max(peaks["trial"], default=None), max(peaks["steps"])
