"""The named workloads, as overrides. The public files are described in benchmarks/README.md.

`python -m benchmarks.workloads FOLDER` prints the system prompt of "shared_prompt".
"""

import json
import sys
from pathlib import Path

NAMES = ("code_sft", "gsm8k", "mixed", "shared_prompt", "own")


def banking_prompt(folder: Path) -> str:
    labels = json.loads((folder / "banking77_categories.json").read_text())
    task = "Classify the bank customer's message. Answer with exactly one of these labels, and nothing else:"
    return "\n".join([task, *labels])


def workload(name: str, folder: Path) -> list[str]:
    """With fixed sizes, so that figures can be compared whatever `auto` would pick."""
    if name == "code_sft":
        return ["+experiment=code_sft"]
    return ["data.max_length=2048", "batch.tokens_per_step=16384", "trainer.epochs=null", *_data(name, folder)]


def _data(name: str, folder: Path) -> list[str]:
    if name == "own":  # the overrides name the data
        return []
    if name == "gsm8k":
        return [f"data.path={folder / 'gsm8k_train.jsonl'}"]
    if name == "mixed":
        return [
            f"data.sources.gsm8k.path={folder / 'gsm8k_train.jsonl'}",
            f"data.sources.mbpp.path={folder / 'mbpp.jsonl'}",
            "data.sources.mbpp.columns.prompt=text",
            "data.sources.mbpp.columns.response=code",
            f"data.sources.mtbench.path={folder / 'mtbench101.jsonl'}",
        ]
    return [
        f"data.path={folder / 'banking77_train.csv'}",
        "data.columns.prompt=text",
        "data.columns.response=category",
        f"data.system={banking_prompt(folder)}",
        # One pack to a step. Packs of 2,048 would hold three of these samples, and leave a tenth of the step empty.
        "data.max_length=16384",
        "batch.tokens_per_micro_batch=2048",
    ]


if __name__ == "__main__":
    print(banking_prompt(Path(sys.argv[1])))
