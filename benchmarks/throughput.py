"""Effective tokens/s and peak memory of this trainer and of TRL's SFTTrainer, taking turns.

    python -m benchmarks.throughput code_sft
    python -m benchmarks.throughput shared_prompt --data FOLDER [--trl unbatched-sdpa] [overrides]
    python -m benchmarks.throughput own data.path=my.jsonl model.name=MODEL

Both get the same data set, model, precision, tokens per step, optimizer and allocator settings. Unless --trl names
them, TRL's settings are first tried against each other, and the fastest meets this trainer.
"""

import argparse
import json
import shlex
import tempfile
import time
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from benchmarks.contenders import DEVICE
from benchmarks.trl_peer import SETTING
from benchmarks.turns import take_turns
from benchmarks.workloads import NAMES, workload
from sft_app.autotune.hyperparameters import with_hyperparameters
from sft_app.config.compose import compose_config
from sft_app.data.prepare import prepare_data
from sft_app.model.flops import peak_flops
from sft_app.model.precision import resolve_precision
from sft_app.packing.planning import plan_run
from sft_app.packing.prefixes import find_prefixes

SCREENING_TOKENS, SCREENING_STEPS = 4096, 3
# Rows in a padded or grouped batch. On a CPU, eight do not fit in 24 GiB beside a rival.
FIRST_BATCH, LAST_BATCH = 2, 4
FLASH_ATTENTIONS = {"flash_attn_interface": "flash_attention_3", "flash_attn": "flash_attention_2"}
CONTENDER = "benchmarks.contenders"


def trl_commands(settings: list[str], overrides: list[str], steps: int, folder: Path) -> dict[str, list[str]]:
    """TRL gets every sample, with our ids and labels."""
    if not settings:
        return {}
    from datasets import Dataset

    config = compose_config(overrides)
    corpus = prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples).train
    if not (folder / "rows").exists():
        ids = [corpus.tokens(index).astype(np.int64) for index in range(len(corpus.lengths))]
        labels = [np.where(corpus.loss_mask(index), row, -100) for index, row in enumerate(ids)]
        Dataset.from_dict({"input_ids": ids, "labels": labels}).save_to_disk(folder / "rows")
    job = {
        "rows": str(folder / "rows"),
        "mean_length": float(corpus.lengths.mean()),
        "steps": steps - 1,
        "model": config.model.name,
        "precision": config.trainer.precision,
        "tokens_per_step": config.batch.tokens_per_step,
        "max_length": min(config.data.max_length, config.tokens_per_micro_batch),
        "gradient_checkpointing": config.model.gradient_checkpointing is True,
    }
    (folder / "job.json").write_text(json.dumps(job))
    return {f"TRL {setting}": ["benchmarks.trl_peer", str(folder / "job.json"), setting] for setting in settings}


def race(commands: dict[str, list[str]], folder: Path, *, beside: dict[str, list[str]]) -> dict[str, list[dict]]:
    """A GPU does not drift, and a stopped process would keep its memory. So there each runs alone."""
    if DEVICE.type == "cpu":
        return take_turns(commands, folder, beside=beside)
    return {name: take_turns({name: command}, folder, beside={})[name] for name, command in commands.items()}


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


def trl_on_a_gpu(overrides: list[str]) -> list[str]:
    """Packed and padding-free, with each of the fast kernels that is installed, in small and in large batches."""
    config = compose_config(overrides)
    attentions = [name for module, name in FLASH_ATTENTIONS.items() if find_spec(module)] or ["sdpa", "flex_attention"]
    liger = "+liger" if find_spec("liger_kernel") else ""
    packs = max(1, config.batch.tokens_per_step // config.data.max_length)
    return [f"packed{rows}-{name}{liger}" for name in attentions for rows in sorted({min(packs, 2), min(packs, 8)})]


def trl_setting(text: str) -> str:
    if not SETTING.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not like unbatched-sdpa, grouped4-eager or packed2-sdpa+liger")
    return text


def fastest_trl(overrides: list[str], folder: Path) -> str:
    """A few at a time, since more do not fit in memory. Batches grow for as long as that helps."""
    too_long = compose_config(overrides).batch.tokens_per_step > SCREENING_TOKENS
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
    rows = [
        data.train.tokens(index)
        for index in plan_run(with_hyperparameters(config, data).planning, data).step(1).samples
    ]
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
        "--trl",
        nargs="*",
        type=trl_setting,
        metavar="SETTING",
        help="such as grouped4-eager or packed2-sdpa",
    )
    parser.add_argument("--trl-step", type=int, metavar="TOKENS", help="a smaller step for TRL, to save time")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each trainer's tokens/s there")
    parser.add_argument("--also", action="append", default=[], metavar="OVERRIDES", help="a variant of this trainer")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the loss of this trainer and its variants")
    args = parser.parse_intermixed_args()

    overrides = [*workload(args.workload, args.data), "data.val_fraction=0", "trainer.devices=1"]
    overrides += args.overrides
    precision = resolve_precision(compose_config(overrides).trainer.precision, DEVICE.type)
    overrides.append(f"trainer.precision={precision}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = args.trl
        if settings is None:
            settings = [fastest_trl(overrides, folder)] if DEVICE.type == "cpu" else trl_on_a_gpu(overrides)
        trl_step = [f"batch.tokens_per_step={args.trl_step}"] if args.trl_step else []
        commands = trl_commands(settings, [*overrides, *trl_step], args.steps, folder)
        for number, variant in enumerate(["", *args.also]):
            own = [f"run_dir={folder / str(number)}", f"trainer.max_steps={args.steps + 1}", *shlex.split(variant)]
            commands[f"sft_app {variant}".strip()] = [CONTENDER, "sft_app", *overrides, *own]
        results = race(commands, folder, beside={"matrix": [CONTENDER, "matrix", precision]})

    products = results.pop("matrix", [])
    peak = median(rate([mark], "flops") for mark in products) if products else peak_flops(DEVICE, precision)
    if args.json:
        args.json.write_text(json.dumps({name: rate(marks) for name, marks in results.items()}))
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
