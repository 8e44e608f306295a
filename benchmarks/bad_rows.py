"""Swaps a twentieth of the answers, trains, and counts how many of those rows `audit` puts first.

    python -m benchmarks.bad_rows OUT rows.jsonl [--test test.jsonl]

Rows have `prompt` and `response`. With `--test`, it also trains without the top twentieth, and scores both models by
exact match. The same command goes on where it was stopped.
"""

import argparse
import json
import random
from pathlib import Path

import sft_app
from benchmarks.defaults import QUICK, exact_match
from sft_app.export.destinations import read_manifest


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def swap_answers(rows: list[dict[str, str]]) -> set[int]:
    """Returns the line numbers of the rows that now have another's answer."""
    rng = random.Random(1)
    chosen = rng.sample(range(len(rows)), len(rows) // 20)
    answers = [rows[index]["response"] for index in chosen]
    while any(answer == rows[index]["response"] for index, answer in zip(chosen, answers, strict=True)):
        rng.shuffle(answers)
    for index, answer in zip(chosen, answers, strict=True):
        rows[index]["response"] = answer
    return {index + 1 for index in chosen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--test")
    args = parser.parse_args()
    swapped = swap_answers(rows := read_rows(args.rows))
    args.out.mkdir(parents=True, exist_ok=True)
    (path := args.out / "swapped.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train, run = ["train", f"data.path={path}", *QUICK], args.out / "run"
    assert sft_app.main([*train, f"run_dir={run}"]) == 0
    is_last = read_manifest(run / "export")["step"] == read_rows(run / "metrics.jsonl")[-1]["step"]
    for checkpoint in ["last"] * (not is_last) + ["null"]:  # the last one has memorised most
        assert sft_app.main(["audit", f"run_dir={run}", f"evaluate.checkpoint={checkpoint}"]) == 0
        ranked = read_rows(run / "audit.jsonl")
        found = {f"top 1/{n}": sum(row["line"] in swapped for row in ranked[: len(ranked) // n]) for n in (10, 20)}
        print("RESULT", checkpoint.replace("null", "export"), json.dumps(found | {"of": len(swapped)}), flush=True)
    if args.test:
        worst = ",".join(row["id"] for row in ranked[: len(ranked) // 20] if not row["held_out"])
        assert sft_app.main([*train, f"data.exclude=[{worst}]", f"run_dir={args.out / 'without'}"]) == 0
        scores = {name: exact_match(args.out / name, args.test, []) for name in ("run", "without")}
        print("RESULT exact match", json.dumps(scores), flush=True)


if __name__ == "__main__":
    main()
