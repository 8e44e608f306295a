"""Kill `train` with SIGKILL at seeded moments, rerun the same command, and compare with an unbroken run.

    python -m benchmarks.kill_resume [--kills 20] [--seed 0] [--s3] [OVERRIDES, such as trainer=fsdp trainer.devices=2]

Every other kill is aimed at a save. Exits 1 unless the weights are bit-equal and the logs agree.
With --s3, the killed run is in a bucket of moto on loopback, and each attempt starts with no file of it.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from sft_app.storage.mirror import on_disk
from sft_app.storage.urls import Location, Url
from tests.helpers import random_chats, read_jsonl, save_tiny_model, write_jsonl

STEPS_PER_KILL = 4
POLL_SECONDS = 0.002


def command(folder: Path, run_dir: Location, steps: int, overrides: list[str]) -> list[str]:
    return [
        *(sys.executable, "-m", "sft_app", "train"),
        f"model.name={folder / 'model'}",
        f"data.path={folder / 'chats.jsonl'}",
        f"data.cache_dir={folder / 'cache'}",
        f"run_dir={run_dir}",
        f"trainer.max_steps={steps}",
        *("data.max_length=128", "batch.tokens_per_step=512", "optimizer.lr=1e-3", "model.dropout=0.1"),
        *("checkpoint.every_steps=3", "trainer.val_every_steps=5", "trainer.precision=32-true"),
        *("logger=none", "logger.report=false", "logger.generations=0"),
        *overrides,
    ]


class Watched:
    """Tells how far a run is. One in a bucket keeps its logs in a temporary folder under `scratch`."""

    def __init__(self, run_dir: Location, scratch: Path) -> None:
        self.run_dir, self.scratch = run_dir, scratch

    def _working_folder(self) -> Path:
        return self.run_dir if isinstance(self.run_dir, Path) else self.scratch

    def logged_step(self) -> int:
        """The first line is step 0."""
        logs = self._working_folder().glob("metrics.jsonl" if isinstance(self.run_dir, Path) else "*/run/metrics.jsonl")
        return max((path.read_bytes().count(b"\n") - 1 for path in logs), default=-1)

    def is_saving(self) -> bool:
        inside = "" if isinstance(self.run_dir, Path) else "*/run/"
        return any(self._working_folder().glob(f"{inside}checkpoints/.*.partial"))


def kill_once(words: list[str], run: Watched, step: int, in_save: bool, rng: random.Random) -> tuple[bool, float]:
    """Returns whether the kill interrupted a save, and the seconds until the job's last process had gone."""
    shutil.rmtree(run.scratch, ignore_errors=True)
    run.scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(run.scratch)}
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment) as job:
        while run.logged_step() < step or (in_save and not run.is_saving()):
            if job.poll() is not None:
                sys.exit(f"The job ended before its kill at step {step}:\n{job.communicate()[0]}")
            time.sleep(POLL_SECONDS if run.logged_step() >= step - 2 else 20 * POLL_SECONDS)
        time.sleep(rng.uniform(0, 0.03 if in_save else 0.08))
        first = psutil.Process(job.pid)
        ranks = [first, *(child for child in first.children() if "sft_app" in child.cmdline())]
        victim = rng.choice(ranks)
        victim.send_signal(signal.SIGSTOP)  # so that what it was doing can still be seen
        interrupted_save = run.is_saving()
        victim.kill()
        killed_at = time.monotonic()
        job.communicate(timeout=60)  # returns once every rank has closed the pipe
    if job.returncode == 0:
        sys.exit("A killed job exited with code 0.")
    return interrupted_save, time.monotonic() - killed_at


def learned(run_dir: Path) -> list[dict[str, float]]:
    lines = read_jsonl(run_dir / "metrics.jsonl")
    return [{key: value for key, value in line.items() if not key.startswith("throughput/")} for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rng, steps = random.Random(args.seed), STEPS_PER_KILL * (args.kills + 6)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tiny_model(folder / "model", hidden_size=128, intermediate_size=384, num_hidden_layers=4)
        write_jsonl(folder / "chats.jsonl", random_chats(300))
        unbroken, run = folder / "unbroken", Watched(folder / "killed", folder / "scratch")
        subprocess.run(command(folder, unbroken, steps, args.overrides), check=True, stdout=subprocess.DEVNULL)
        if args.s3:
            from tests.storage.mock_s3 import MockS3

            os.environ.update((server := MockS3()).environment)
            run.run_dir = Url(f"{server.url}/killed")

        words, in_saves, slowest, reached = command(folder, run.run_dir, steps, args.overrides), 0, 0.0, -1
        for kill in range(args.kills):
            step = max(STEPS_PER_KILL * kill + rng.randint(1, STEPS_PER_KILL), reached + 1)
            in_save, seconds = kill_once(words, run, step, kill % 2 == 1, rng)
            in_saves, slowest, reached = in_saves + in_save, max(slowest, seconds), run.logged_step()
            print(f"kill {kill + 1}: after step {reached}{', in a save' if in_save else ''}", flush=True)
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)

        run_dir = on_disk(run.run_dir)
        ours, theirs = (load_file(own / "export" / "model.safetensors") for own in (run_dir, unbroken))
        cached_weight_casts = ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
        same_logs = learned(run_dir) == learned(folder / "unbroken")
    print(f"{args.kills} kills in {steps} steps, {in_saves} in a save; a killed job ended within {slowest:.1f} s")
    print(f"weights bit-equal: {cached_weight_casts}; metrics equal: {same_logs}")
    return 0 if cached_weight_casts and same_logs else 1


if __name__ == "__main__":
    sys.exit(main())
