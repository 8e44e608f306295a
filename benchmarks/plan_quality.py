"""How full the packs are, how true the mix is, and what sharing prefixes saves, on public data. Nothing is timed.

    python -m benchmarks.plan_quality DATA_FOLDER [overrides]

The folder holds gsm8k_train.jsonl, mbpp.jsonl, mtbench101.jsonl, banking77_train.csv and banking77_categories.json.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.workloads import workload
from sft_app.autotune.hyperparameters import with_hyperparameters
from sft_app.config.compose import compose_config
from sft_app.data.prepare import prepare_data
from sft_app.model.traits import hidden_size
from sft_app.model.weights.configs import load_model_config
from sft_app.packing.planning import layout_options, plan_run, sharing_gain

SEEDS, WINDOW = 10, 50
WEIGHTS = {"gsm8k": 0.5, "mbpp": 0.3, "mtbench": 0.2}
WEIGHTED = [f"data.sources.{name}.weight={weight}" for name, weight in WEIGHTS.items()]


def plans(overrides):
    """For each seed: the corpus and the steps of its plan."""
    config = compose_config(overrides)
    data = prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples)
    config = with_hyperparameters(config, data)
    for config.seed in range(SEEDS):
        plan = plan_run(config.planning, data)
        yield data.train, plan.spread_steps(plan.total_steps)


def report_fill(mixed):
    print(f"Worst of {SEEDS} seeds\n\n| Settings | Mean fill | Smallest step but the last | Largest step | Cut |")
    print("|---" * 5 + "|")
    cases = {f"`{word}`": [word] for word in (f"batch.length_buckets={x}" for x in ("none", "[128,256,512]", "auto"))}
    for name, changes in (cases | {"weights 50/30/20": WEIGHTED}).items():
        fills, smallest, largest, cut = [], [], [], 0
        for corpus, steps in plans([*mixed, *changes]):
            tokens = [int(step.lengths.sum()) for step in steps]
            fills.append(sum(tokens) / (2048 * sum(len(set(step.packs)) for step in steps)))
            smallest.append(min(tokens[:-1]))
            largest.append(max(tokens))
            cut += sum(int((step.lengths < corpus.lengths[step.samples]).sum()) for step in steps)
        sizes = f"{min(smallest):,} ({min(smallest) / 16384:.1%}) | {max(largest):,}"
        print(f"| {name} | {min(fills):.2%} | {sizes} | {cut} |")


def report_mix(mixed):
    print(f"\nLargest error of a share, in points\n\n| Shares of | First million tokens | Any {WINDOW} of 300 steps |")
    print("|---" * 3 + "|")
    target = np.array(list(WEIGHTS.values()))
    for unit in ("effective", "supervised"):
        overall, windows = [], []
        for corpus, steps in plans([*mixed, *WEIGHTED, f"batch.weight_by={unit}", "trainer.max_steps=300"]):
            counted = corpus.supervised if unit == "supervised" else corpus.lengths
            by_step = [np.bincount(corpus.source_ids[step.samples], counted[step.samples], 3) for step in steps]
            so_far = np.cumsum([np.zeros(3), *by_step], axis=0)
            million = so_far[1 + np.searchsorted(np.cumsum([step.lengths.sum() for step in steps]), 10**6)]
            spans = so_far[WINDOW:] - so_far[:-WINDOW]
            overall.append(np.abs(million / million.sum() - target).max())
            windows.append(np.abs(spans / spans.sum(axis=1, keepdims=True) - target).max())
        print(f"| {unit} tokens | {100 * max(overall):.2f} | {100 * max(windows):.2f} |")


def report_sharing(workloads):
    ranks = (1, 2, 8)
    print(
        "\nComputed tokens without sharing ÷ with it\n\n| Workload | " + " | ".join(f"ranks: {n}" for n in ranks) + " |"
    )
    print("|---" * (1 + len(ranks)) + "|")
    for name, overrides in workloads.items():
        config = compose_config(overrides)
        data = prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples)
        config = with_hyperparameters(config, data)
        plan = plan_run(config.planning, data)
        width = hidden_size(load_model_config(config.model))
        layouts = [layout_options(config.planning, hidden_size=width, world_size=n, share_prefixes=True) for n in ranks]
        print(f"| {name} | " + " | ".join(f"{sharing_gain(data.train, plan, one):.2f}" for one in layouts) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    common = ["data.max_length=2048", "data.val_fraction=0", *args.overrides]
    mixed, shared_prompt = ([*workload(name, args.data), *common] for name in ("mixed", "shared_prompt"))
    report_fill(mixed)
    report_mix(mixed)
    report_sharing({"mixed": mixed, "shared prompt": shared_prompt})


if __name__ == "__main__":
    main()
