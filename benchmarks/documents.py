"""Writes 300 documents with six shuffled questions each. A document is six problems of GSM8K.

python -m benchmarks.documents gsm8k_train.jsonl documents.jsonl
"""

import json
import random
import sys
from pathlib import Path

DOCUMENTS, QUESTIONS = 300, 6


def main(source: str, target: str) -> None:
    table, rows = [json.loads(line) for line in Path(source).read_text().splitlines()], []
    for start in range(0, DOCUMENTS * QUESTIONS, QUESTIONS):
        problems = list(enumerate(table[start : start + QUESTIONS], 1))
        document = "\n\n".join(f"{number}. {problem['question']}" for number, problem in problems)
        for number, problem in problems:
            question = f"{document}\n\nWhat is the answer to problem {number}?"
            rows.append({"question": question, "answer": problem["answer"].split("#### ")[1]})
    random.Random(0).shuffle(rows)
    Path(target).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
