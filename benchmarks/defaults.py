"""The automatic rate and step against four runs by hand: the rate changed threefold, and the step fourfold.

    python -m benchmarks.defaults OUT data.path=train.jsonl lora=default
    python -m benchmarks.defaults OUT data.path=train.csv --test test.csv

With `--test`, each export is also scored by exact match. The same command goes on where it was stopped.
"""

import argparse
import json
from pathlib import Path

import yaml

import sft_app

# By hand, the checks and reports are left out. They do not change a result.
QUICK = ["verify.at_start=false", "export.check=false", "logger=none", "logger.report=false", "logger.generations=0"]
FACTORS = {
    "rule": (1, 1),
    "rate-over-3": (1 / 3, 1),
    "rate-times-3": (3, 1),
    "step-over-4": (1, 1 / 4),
    "step-times-4": (1, 4),
}


def train(folder: Path, words: list[str]) -> dict:
    """A run that diverged has a loss and no export."""
    code = sft_app.main(["train", *words, f"run_dir={folder}"])
    saved = yaml.safe_load((folder / "config.yaml").read_text())
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    losses = [line["val/loss"] for line in lines if "val/loss" in line]
    return {
        "exit": code,
        "lr": saved["optimizer"]["lr"],
        "tokens_per_step": saved["batch"]["tokens_per_step"],
        "steps": lines[-1]["step"],
        "val_loss_before": losses[0],
        "val_loss": min(losses[1:], default=None),
    }


def exact_match(folder: Path, test: str, words: list[str]) -> float:
    scores = folder.with_name(f"{folder.name}-scores")
    if not (scores / "evaluation.json").exists():
        reading = [word for word in words if word.startswith(("data.columns", "data.format", "data.system"))]
        model = [f"model.name={folder / 'export'}", "evaluate.batch_size=128"]
        assert sft_app.main(["evaluate", *model, f"data.path={test}", *reading, f"run_dir={scores}"]) == 0
    return json.loads((scores / "evaluation.json").read_text())["models"]["model"]["overall"]["exact_match"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--test")
    parser.add_argument("--only", nargs="+", choices=FACTORS, default=list(FACTORS))
    args = parser.parse_args()
    rule = train(args.out / "rule", args.overrides)
    for name in args.only:
        rate, step = FACTORS[name]
        lr, tokens = rule["lr"] * rate, round(rule["tokens_per_step"] * step)
        by_hand = [*args.overrides, *QUICK, f"optimizer.lr={lr:.3g}", f"batch.tokens_per_step={tokens}"]
        result = rule if name == "rule" else train(args.out / name, by_hand)
        if args.test and not result["exit"]:
            result["exact_match"] = exact_match(args.out / name, args.test, args.overrides)
        print("RESULT", name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
