"""Kill `train` with SIGKILL at seeded moments, rerun the same command, and compare with an unbroken run.

    python -m benchmarks.kill_resume [--kills 20] [--seed 0] [OVERRIDES, such as trainer=fsdp trainer.devices=2]

Every other kill is aimed at a save. Exits 1 unless the weights are bit-equal and the logs agree.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.helpers import random_chats, read_jsonl, save_tiny_model, write_jsonl

STEPS_PER_KILL = 4
POLL_SECONDS = 0.002


def command(folder: Path, run: str, steps: int, overrides: list[str]) -> list[str]:
    return [
        *(sys.executable, "-m", "sft_app", "train"),
        f"model.name={folder / 'model'}",
        f"data.path={folder / 'chats.jsonl'}",
        f"data.cache_dir={folder / 'cache'}",
        f"run_dir={folder / run}",
        f"trainer.max_steps={steps}",
        *("data.max_length=128", "batch.tokens_per_step=512", "optimizer.lr=1e-3", "model.dropout=0.1"),
        *("checkpoint.every_steps=3", "trainer.val_every_steps=5", "trainer.precision=32-true"),
        *("logger=none", "logger.report=false", "logger.generations=0"),
        *overrides,
    ]


def logged_step(run_dir: Path) -> int:
    """The first line is step 0."""
    path = run_dir / "metrics.jsonl"
    return path.read_bytes().count(b"\n") - 1 if path.exists() else -1


def is_saving(run_dir: Path) -> bool:
    return any(run_dir.glob("checkpoints/.*.partial"))


def kill_once(words: list[str], run_dir: Path, step: int, in_save: bool, rng: random.Random) -> tuple[bool, float]:
    """Returns whether the kill interrupted a save, and the seconds until the job's last process had gone."""
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        while logged_step(run_dir) < step or (in_save and not is_saving(run_dir)):
            if job.poll() is not None:
                sys.exit(f"The job ended before its kill at step {step}:\n{job.communicate()[0]}")
            time.sleep(POLL_SECONDS if logged_step(run_dir) >= step - 2 else 20 * POLL_SECONDS)
        time.sleep(rng.uniform(0, 0.03 if in_save else 0.08))
        first = psutil.Process(job.pid)
        ranks = [first, *(child for child in first.children() if "sft_app" in child.cmdline())]
        victim = rng.choice(ranks)
        victim.send_signal(signal.SIGSTOP)  # so that what it was doing can still be seen
        interrupted_save = is_saving(run_dir)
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
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rng, steps = random.Random(args.seed), STEPS_PER_KILL * (args.kills + 2)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tiny_model(folder / "model", hidden_size=128, intermediate_size=384, num_hidden_layers=4)
        write_jsonl(folder / "chats.jsonl", random_chats(300))
        subprocess.run(command(folder, "unbroken", steps, args.overrides), check=True, stdout=subprocess.DEVNULL)

        words, run_dir, in_saves, slowest = command(folder, "killed", steps, args.overrides), folder / "killed", 0, 0.0
        for kill in range(args.kills):
            step = max(STEPS_PER_KILL * kill + rng.randint(1, STEPS_PER_KILL), logged_step(run_dir) + 1)
            in_save, seconds = kill_once(words, run_dir, step, kill % 2 == 1, rng)
            in_saves, slowest = in_saves + in_save, max(slowest, seconds)
            print(f"kill {kill + 1}: after step {logged_step(run_dir)}{', in a save' if in_save else ''}", flush=True)
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)

        ours, theirs = (load_file(folder / run / "export" / "model.safetensors") for run in ("killed", "unbroken"))
        same_weights = ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
        same_logs = learned(run_dir) == learned(folder / "unbroken")
    print(f"{args.kills} kills in {steps} steps, {in_saves} in a save; a killed job ended within {slowest:.1f} s")
    print(f"weights bit-equal: {same_weights}; metrics equal: {same_logs}")
    return 0 if same_weights and same_logs else 1


if __name__ == "__main__":
    sys.exit(main())
