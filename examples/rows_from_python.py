"""Trains on rows that are made in Python, with no data file.

python examples/rows_from_python.py lora=default run_dir=runs/rows
"""

import sys

import sft_app


def rows(numbers):
    """A row may have any form that a line of a JSONL file may have."""
    return [{"prompt": f"Write {number} in binary.", "response": f"{number:b}"} for number in numbers]


if __name__ == "__main__":
    config = sft_app.load_config(sys.argv[1:])
    data = sft_app.SftDataModule(config, train=rows(range(0, 400, 2)), validation=rows(range(1, 400, 20)))
    sft_app.make_trainer(config).fit(sft_app.SftModule(config), datamodule=data)
