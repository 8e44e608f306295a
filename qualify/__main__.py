"""Try every GPU path on this machine, with no network. Without a GPU, the same code runs at toy size."""

import argparse
import math
import os
import signal
import sys
import time
from dataclasses import replace
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

from qualify import results, wheels
from qualify.machine import find_machine, preload
from qualify.parts import PARTS, Part, parts_named
from qualify.processes import ChildError
from sft_app.cli import use_expandable_segments

_SLACK = 4  # times the limits on a CPU, whose cores may be few and busy, and where each process has to import anew
_NEEDED = ("torch", "transformers", "lightning", "peft", "hydra", "omegaconf", "chardet", "xopen", "pyarrow", "rich")


def main() -> int:
    started, parser = time.monotonic(), _parser()
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.parts if not parts_named(name)]:
        parser.error(f"{unknown[0]} is not a part. Choose among: {', '.join(part.name for part in PARTS)}.")
    if args.minutes is not None and not args.minutes > 0:
        parser.error("--minutes has to be above 0.")
    if args.wheels and not any(args.wheels.glob("*.whl")):
        parser.error(f"{args.wheels} holds no wheels. `make wheels` makes such a folder.")
    name = "pieces" if args.minutes else datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    out = (args.out or Path("runs/qualify") / name).absolute()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{out} cannot be written ({error.strerror}). Name another folder with --out.")

    _stay_on_this_machine()
    use_expandable_segments()  # as a command does before it imports torch
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    chosen = list(dict.fromkeys(part for name in args.parts for part in parts_named(name))) or PARTS
    try:
        with wheels.missing_installed(args.wheels or wheels.FOLDER) as added:
            if lacking := [name for name in _NEEDED if not find_spec(name)]:
                parser.error(
                    f"this Python lacks {', '.join(lacking)}. On a machine with a network, run `make wheels`, "
                    "with any further packages in ARGS, and copy wheels/ into this checkout."
                )
            if added:
                print(f"From the wheels, for this run only: {', '.join(added)}", flush=True)
            return _run(chosen, out, args.limit, deadline=started + 60 * (args.minutes or math.inf))
    except wheels.WheelError as error:
        parser.error(f"{error}\nMake the wheels for this machine: make wheels ARGS='--python X.Y --machine NAME'")
    except results.OtherResults as error:
        parser.error(f"{error} Name another folder with --out.")
    except ChildError as error:
        print(f"error: no part can run, since torch does not work here: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"Interrupted. The results so far are in {out}.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m qualify", description=__doc__)
    names = ", ".join(part.name for part in PARTS)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {names}; default: all")
    parser.add_argument("--out", type=Path, help="the folder for results and logs; default: one in runs/qualify")
    parser.add_argument("--minutes", type=float, help="end within this time; the same command goes on from there")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="replaces each part's own time limit")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="made by `make wheels`; default: wheels/")
    return parser


def _run(parts: list[Part], out: Path, limit: float | None, *, deadline: float) -> int:
    from qualify.runner import run_parts  # it needs libraries that may come from the wheels

    preload([f"qualify.parts.{part.name.partition('-')[0]}" for part in parts])
    machine = find_machine()
    slack = 1 if machine.cards and machine.start_method == "fork" else _SLACK
    return run_parts([replace(part, seconds=limit or slack * part.seconds) for part in parts], machine, out, deadline)


def _stay_on_this_machine() -> None:
    for name in ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):  # a launcher's, by which the runs would join its job
        os.environ.pop(name, None)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork


if __name__ == "__main__":
    sys.exit(main())
