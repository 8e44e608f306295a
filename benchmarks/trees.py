"""Validation loss with trees planned together, against a plain shuffle of the same tokens, over three seeds.

    python -m benchmarks.trees OUT banking77_train.csv

A document is six messages of Banking77, and each of its six rows asks for the intent of one. With so few rows, a step
holds about one document, which is the hardest case for planning by trees.
"""

import csv
import json
import random
import shutil
import sys
import time
from pathlib import Path

from benchmarks.defaults import QUICK, train

DOCUMENTS, HELD_OUT, MESSAGES = 100, 20, 6


def write_rows(source: Path, folder: Path) -> list[str]:
    rng, table = random.Random(0), list(csv.DictReader(source.read_text().splitlines()))
    rng.shuffle(table)
    rows = []
    for start in range(0, (DOCUMENTS + HELD_OUT) * MESSAGES, MESSAGES):
        messages = list(enumerate(table[start : start + MESSAGES], 1))
        document = "\n".join(f"{number}. {message['text']}" for number, message in messages)
        questions = ((f"{document}\n\nWhat is the intent of message {n}?", one["category"]) for n, one in messages)
        rows += [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in questions]
    count = DOCUMENTS * MESSAGES
    (folder / "train.jsonl").write_text("".join(rng.sample(rows[:count], count)))
    (folder / "held_out.jsonl").write_text("".join(rows[count:]))
    return [f"data.path={folder / 'train.jsonl'}", f"data.val_path={folder / 'held_out.jsonl'}"]


def main(out: str, source: str, *overrides: str) -> None:
    (folder := Path(out)).mkdir(parents=True, exist_ok=True)
    words = [*write_rows(Path(source), folder), *QUICK, "trainer.epochs=1", "trainer.val_every_steps=10000", *overrides]
    for seed in range(3):
        for plans_trees in (True, False):
            started, run = time.monotonic(), folder / f"seed-{seed}-trees-{plans_trees}"
            result = train(run, [*words, f"seed={seed}", f"packing.plan_trees={plans_trees}"])
            print("RESULT", run.name, json.dumps(result), f"{time.monotonic() - started:.0f} s", flush=True)
            shutil.rmtree(run)


if __name__ == "__main__":
    main(*sys.argv[1:])
