"""Records the peaks of the check before step 1 and of the steps, as a GPU's allocator would count them."""

import functools
import json
import os
from dataclasses import dataclass

from sft_app.autotune.live_memory import LiveMemory
from sft_app.lightning.module import SftModule
from sft_app.run import startup, tuning


@dataclass
class RecordPeaks:
    """Applied in the process that trains. Rank 0 writes the peaks of the check and of each step to `path`."""

    path: object

    def __call__(self, patch):
        memory, peaks = LiveMemory("cpu"), {"comparison": [], "trial": [], "steps": []}

        def recorded(name, function):
            @functools.wraps(function)
            def call(*args, **kwargs):
                memory.peak_bytes = memory.live_bytes
                result = function(*args, **kwargs)
                peaks[name].append(memory.peak_bytes)
                if os.environ["SLURM_PROCID"] == "0":
                    self.path.write_text(json.dumps(peaks))
                return result

            return call

        patch.setattr(startup, "choose_path", recorded("comparison", startup.choose_path))
        patch.setattr(tuning, "run_memory_trial", recorded("trial", tuning.run_memory_trial))
        patch.setattr(SftModule, "training_step", recorded("steps", SftModule.training_step))
        memory.__enter__()

    def read(self):
        peaks = json.loads(self.path.read_text())
        return max(peaks["trial"], default=None), max(peaks["steps"])
