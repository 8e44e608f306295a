"""For how long a save holds up training: blocking, and in the background. They take turns, in one process.

    python -m benchmarks.saving [OVERRIDES, such as model.name=...]

A background save also slows the steps beside it if no core is idle, so the time of a whole cycle is given too.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import sft_app
from sft_app.run.run import Run
from tests.helpers import random_chats, write_jsonl

EVERY, CYCLES = 5, 9  # the first cycle allocates the snapshot, and is shown apart


class Measured(BaseException):
    """Ends the run before it exports."""


def main() -> None:
    save, pauses, ends = Run.save, [], []

    def timed(self: Run, files: dict[str, bytes], *, blocking: bool) -> None:
        start = time.perf_counter()
        save(self, files, blocking=len(pauses) % 2 == 1)
        ends.append(time.perf_counter())
        pauses.append(ends[-1] - start)
        if len(pauses) == CYCLES + 1:
            raise Measured

    with tempfile.TemporaryDirectory() as name, mock.patch.object(Run, "save", timed):
        words = [
            *("train", "logger=none", "logger.report=false", "verify.at_start=false", "data.val_fraction=0"),
            *("data.max_length=256", "batch.tokens_per_step=256", "trainer.max_steps=1000", "checkpoint.keep=1"),
            *("checkpoint.background=true", f"checkpoint.every_steps={EVERY}", f"run_dir={name}/run"),
            f"data.path={write_jsonl(Path(name) / 'chats.jsonl', random_chats(300))}",
        ]
        with contextlib.suppress(Measured), contextlib.redirect_stdout(sys.stderr):
            sys.exit(sft_app.main([*words, *sys.argv[1:]]))
    steps = [ends[n] - ends[n - 1] - pauses[n] for n in range(1, len(ends))]  # those after save n - 1
    print(f"| Save | Pause, s | The next {EVERY} steps, s |\n|---|---|---|")
    print(f"| Blocking | {median(pauses[1::2]):.2f} | {median(steps[1::2]):.2f} |")
    print(f"| Background | {median(pauses[2::2]):.2f} (the first: {pauses[0]:.2f}) | {median(steps[2::2]):.2f} |")


if __name__ == "__main__":
    main()
