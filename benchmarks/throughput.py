"""Effective tokens/s and peak memory of this trainer and of TRL's SFTTrainer, taking turns.

    python -m benchmarks.throughput code_sft
    python -m benchmarks.throughput shared_prompt --data FOLDER [--trl unbatched-sdpa] [overrides]

Both get the same samples, model, precision, tokens per step, optimizer and allocator settings. Unless --trl names
them, TRL's settings are first tried against each other, and the fastest meets this trainer,
as does the one that needs the least memory.
"""

import argparse
import json
import shlex
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from benchmarks.contenders import DEVICE
from benchmarks.turns import take_turns
from benchmarks.workloads import NAMES, workload
from sft_app.config.compose import compose_config
from sft_app.data.prepare import prepare_data
from sft_app.model.precision import resolve_precision
from sft_app.packing.planning import plan_run
from sft_app.packing.prefixes import find_prefixes

SCREENING_TOKENS, SCREENING_STEPS = 3072, 3
# Rows in a padded or grouped batch. On a CPU, eight do not fit in 24 GiB beside a rival.
FIRST_BATCH, LAST_BATCH = (8, 32) if DEVICE.type == "cuda" else (2, 4)
LEANEST = "unbatched-sdpa"
CONTENDER = "benchmarks.contenders"


def trl_commands(settings: list[str], overrides: list[str], steps: int, folder: Path) -> dict[str, list[str]]:
    """TRL is timed on the samples of our timed steps, with our ids and labels."""
    config = compose_config([*overrides, f"trainer.max_steps={steps}"])
    data = prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples)
    plan, corpus = plan_run(config.planning, data), data.train
    samples = np.concatenate([plan.step(number).samples for number in range(2, steps + 1)])
    rows = [
        {
            "input_ids": corpus.tokens(i).tolist(),
            "labels": np.where(corpus.loss_mask(i), corpus.tokens(i), -100).tolist(),
        }
        for i in samples
    ]
    job = {
        "rows": rows,
        "steps": steps - 1,
        "model": config.model.name,
        "precision": config.trainer.precision,
        "tokens_per_step": config.batch.tokens_per_step,
        "max_length": min(config.data.max_length, config.tokens_per_micro_batch),
        "gradient_checkpointing": config.model.gradient_checkpointing,
    }
    (folder / "job.json").write_text(json.dumps(job))
    return {f"TRL {setting}": [CONTENDER, "trl", str(folder / "job.json"), setting] for setting in settings}


def rate(marks: list[dict], work: str = "tokens") -> float:
    return sum(mark[work] for mark in marks) / sum(mark["seconds"] for mark in marks)


def show(title: str, results: dict[str, list[dict]]) -> None:
    print(f"\n{title}\n\n| Trainer | Tokens/s | By step: median (range) | Tokens per step | Peak GiB (range) |")
    print("|---" * 5 + "|")
    for name, marks in results.items():
        rates, peaks = [rate([mark]) for mark in marks], [mark["peak_gib"] for mark in marks]
        spread = f"{median(rates):.0f} ({min(rates):.0f}–{max(rates):.0f})"
        tokens = np.mean([mark["tokens"] for mark in marks])
        print(
            f"| {name} | {rate(marks):.0f} | {spread} | {tokens:.0f} | {max(peaks):.2f} (from {min(peaks):.2f}) |",
            flush=True,
        )


def fastest_trl(overrides: list[str], folder: Path) -> str:
    """A few at a time, since more do not fit in memory. Batches grow for as long as that helps."""
    too_long = DEVICE.type == "cpu" and compose_config(overrides).batch.tokens_per_step > SCREENING_TOKENS
    short = [*overrides, f"batch.tokens_per_step={SCREENING_TOKENS}"] if too_long else overrides

    def winner(*settings: str) -> str:
        results = take_turns(trl_commands(list(settings), short, SCREENING_STEPS, folder), folder, beside={})
        show("TRL's settings", results)
        return max(results, key=lambda name: rate(results[name])).removeprefix("TRL ")

    def grown(best: str, layout: str) -> str:
        rows = FIRST_BATCH
        while rows < LAST_BATCH and best.startswith(f"{layout}{rows}-"):
            best, rows = winner(best, best.replace(str(rows), str(2 * rows))), 2 * rows
        return best

    best = winner("unbatched-sdpa", "unbatched-eager", "packed-sdpa")
    if best == "packed-sdpa":
        best = winner(best, "packed-eager", "packed2-sdpa")
    # Grouped batches gain from growing and padded ones lose, so a tie at the first size must not decide between them.
    best = grown(winner(best, f"grouped{FIRST_BATCH}-sdpa", f"grouped{FIRST_BATCH}-eager"), "grouped")
    return grown(winner(best, f"padded{FIRST_BATCH}-{best.split('-')[1]}"), "padded")


def prefix_search_seconds(overrides: list[str]) -> float:
    config = compose_config(overrides)
    data = prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples)
    rows = [data.train.tokens(index) for index in plan_run(config.planning, data).step(1).samples]
    start = time.perf_counter()
    find_prefixes(rows)
    return time.perf_counter() - start


def plot_losses(results: dict[str, list[dict]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    losses = np.array([[mark["loss"] for mark in marks] for marks in results.values()])
    for (name, marks), loss, marker in zip(results.items(), losses, cycle("o+x^s"), strict=False):
        style = {"marker": marker, "fillstyle": "none", "linewidth": 1}
        by_step.plot(np.arange(len(loss)) + 2, loss, label=name.removeprefix("sft_app").strip() or "default", **style)
        by_time.plot(np.cumsum([mark["seconds"] for mark in marks]), loss, **style)
    by_step.set(xlabel="step", ylabel="training loss")
    by_time.set(xlabel="seconds since step 1")
    figure.legend(loc="outside upper center", ncols=len(results), frameon=False)
    figure.savefig(path, dpi=110)
    print(f"\nThe losses of a step differ by at most {np.ptp(losses, axis=0).max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=NAMES)
    parser.add_argument("overrides", nargs="*", default=[], help="for both trainers")
    parser.add_argument("--data", type=Path, default=Path(), help="the folder with the public files")
    parser.add_argument("--steps", type=int, default=5, help="the first is left out")
    parser.add_argument(
        "--trl", nargs="*", metavar="SETTING", help="unbatched-sdpa, packed-sdpa, padded2-eager, grouped4-sdpa, ..."
    )
    parser.add_argument("--also", action="append", default=[], metavar="OVERRIDES", help="a variant of this trainer")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the loss of this trainer and its variants")
    args = parser.parse_intermixed_args()

    overrides = [*workload(args.workload, args.data), "data.val_fraction=0", "trainer.devices=1"]
    overrides += args.overrides
    precision = resolve_precision(compose_config(overrides).trainer.precision, DEVICE.type)
    overrides.append(f"trainer.precision={precision}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = sorted({fastest_trl(overrides, folder), LEANEST}) if args.trl is None else args.trl
        commands = trl_commands(settings, overrides, args.steps, folder)
        for number, variant in enumerate(["", *args.also]):
            own = [f"run_dir={folder / str(number)}", f"trainer.max_steps={args.steps + 1}", *shlex.split(variant)]
            commands[f"sft_app {variant}".strip()] = [CONTENDER, "sft_app", *overrides, *own]
        results = take_turns(commands, folder, beside={"matrix": [CONTENDER, "matrix", precision]})

    peak = median(rate([mark], "flops") for mark in results.pop("matrix"))
    show(f"{args.workload}, {precision}, {DEVICE.type}, {args.steps - 1} timed steps", results)
    if args.plot:
        plot_losses({name: marks for name, marks in results.items() if name.startswith("sft_app")}, args.plot)
    ours = results["sft_app"]
    step_seconds = median(mark["seconds"] for mark in ours)
    if settings:
        print(f"\nSpeed-up: {rate(ours) / max(rate(results[f'TRL {setting}']) for setting in settings):.2f}×")
    print(f"MFU: {rate(ours, 'flops') / peak:.0%} of {peak / 1e9:.0f} GFLOP/s")
    print(f"Waiting for data: {max(mark['waited'] for mark in ours) / step_seconds:.4%} of a step")
    print(f"Searching for prefixes: {prefix_search_seconds(overrides) / step_seconds:.4%} of a step")


if __name__ == "__main__":
    main()
