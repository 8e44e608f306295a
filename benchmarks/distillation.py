"""What a tuned teacher gives a student, beside plain SFT with the same seeds.

    python -m benchmarks.distillation OUT data.path=train.jsonl --test test.jsonl

The same command goes on where it was stopped.
"""

import argparse
import json
import shutil
from pathlib import Path

import sft_app
from benchmarks.defaults import QUICK, exact_match


def trained(folder: Path, words: list[str], test: str) -> None:
    if not (folder / "export").exists():
        assert sft_app.main(["train", *words, *QUICK, f"run_dir={folder}"]) == 0
        shutil.rmtree(folder / "checkpoints")
    score = exact_match(folder, test, words)
    scores = json.loads((folder.with_name(f"{folder.name}-scores") / "evaluation.json").read_text())
    result = {"exact_match": score, "test_loss": scores["models"]["model"]["overall"]["loss"]}
    print("RESULT", folder.name, json.dumps(result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--test", required=True)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    trained(teacher := args.out / "teacher", [*args.overrides, f"model.name={args.teacher}"], args.test)
    for seed in range(args.seeds):
        words = [*args.overrides, f"seed={seed}"]
        trained(args.out / f"plain-{seed}", words, args.test)
        trained(args.out / f"distilled-{seed}", [*words, f"distill.teacher={teacher / 'export'}"], args.test)


if __name__ == "__main__":
    main()
