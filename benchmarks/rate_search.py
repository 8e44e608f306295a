"""What `tune` picks, against the full grid of its seven rates.

    python -m benchmarks.rate_search OUT data.path=train.jsonl

The stopped trials keep their checkpoints here, and are then trained to the end, which gives the same as a new run.
"""

import argparse
import json
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import sft_app
from benchmarks.defaults import QUICK
from sft_app.export.destinations import read_manifest
from sft_app.rate_search.rounds import candidate_rates
from sft_app.rate_search.trials import Trials
from sft_app.storage import read_lines


def losses_of(folder: Path) -> dict[str, float | None]:
    """A run that diverged has no export."""
    losses = {line["step"]: line["val/loss"] for line in read_lines(folder / "metrics.jsonl") if "val/loss" in line}
    return {"exported": losses.get(read_manifest(folder / "export").get("step")), "last": losses[max(losses)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="+")
    args = parser.parse_args()
    started = time.perf_counter()
    with patch.object(Trials, "drop"):
        assert sft_app.main(["tune", *args.overrides, f"run_dir={args.out}"]) == 0
    result = json.loads((args.out / "tune.json").read_text())
    steps = sum(max(line["step"] for line in read_lines(path)) for path in args.out.glob("*/metrics.jsonl"))
    runs, seconds = steps / result["rounds"][-1]["step"], time.perf_counter() - started
    print("RESULT tune", json.dumps({"lr": result["lr"], "runs": runs, "seconds": seconds}), flush=True)
    for rate in candidate_rates(float(result["identity"]["optimizer.lr"])):
        folder, started = args.out / f"optimizer.lr={rate:g}", time.perf_counter()
        if f"{rate:g}" not in result["rounds"][-1]["val_loss"]:
            sft_app.main(["train", *args.overrides, *QUICK, f"optimizer.lr={rate}", f"run_dir={folder}"])
        shutil.rmtree(folder / "checkpoints")
        print("RESULT", rate, json.dumps(losses_of(folder) | {"seconds": time.perf_counter() - started}), flush=True)


if __name__ == "__main__":
    main()
