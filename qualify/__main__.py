"""Try every GPU path on this machine, with no network. Without a GPU, the same code runs at toy size."""

import argparse
import os
import signal
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from qualify.machine import find_machine, preload
from qualify.parts import PARTS
from qualify.processes import ChildError
from qualify.runner import run_parts
from sft_app.cli import use_expandable_segments

_SLACK = 4  # times the limits on a CPU, whose cores may be few and busy, and where each process has to import anew


def main() -> int:
    parts = {part.name: part for part in PARTS}
    parser = argparse.ArgumentParser(prog="python -m qualify", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--out", type=Path, help="the folder for results and logs; default: runs/qualify/<time>")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="replaces each part's own time limit")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"{unknown[0]} is not a part. Choose among: {', '.join(parts)}.")
    out = (args.out or Path("runs/qualify") / datetime.now().strftime("%Y-%m-%d_%H-%M-%S")).absolute()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{out} cannot be written ({error.strerror}). Name another folder with --out.")

    _stay_on_this_machine()
    use_expandable_segments()  # as a command does before it imports torch
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        chosen = [parts[name] for name in dict.fromkeys(args.parts or parts)]
        preload([f"qualify.parts.{part.name}" for part in chosen])
        machine = find_machine()
        slack = 1 if machine.cards and machine.start_method == "fork" else _SLACK
        return run_parts([replace(part, seconds=args.limit or slack * part.seconds) for part in chosen], machine, out)
    except ChildError as error:
        print(f"error: no part can run, since torch does not work here: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"Interrupted. The results so far are in {out}.", file=sys.stderr)
        return 130


def _stay_on_this_machine() -> None:
    for name in ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):  # a launcher's, by which the runs would join its job
        os.environ.pop(name, None)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork


if __name__ == "__main__":
    sys.exit(main())
