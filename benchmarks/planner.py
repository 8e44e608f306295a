"""The planner at scale, against TRL's `pack_dataset`, and how level the layout leaves the ranks.

    python -m benchmarks.planner [--samples 10000000]

Lengths are drawn from a log-normal distribution with a median of 140 tokens and a P99 of 1,100, as in `code_sft`.
Each plan runs in a process of its own, so that the peak memory is its own.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sft_app.packing.layout import LayoutOptions, attention_cost, lay_out
from sft_app.packing.plan import PlanOptions, make_plan
from sft_app.packing.prefixes import find_prefixes

MAX_LENGTH, TOKENS_PER_STEP = 2048, 16384
HEADER = 25  # tokens of a chat template's header, which every sample shares


@dataclass
class Corpus:
    lengths: np.ndarray
    supervised: np.ndarray
    source_ids: np.ndarray
    domain_ids: np.ndarray
    sources: tuple[str, ...] = ("all",)
    domains: tuple[str, ...] = ("all",)

    def tokens(self, index):
        return np.where(np.arange(self.lengths[index]) < HEADER, 0, index + 1).astype(np.int32)

    def loss_mask(self, index):
        return np.arange(self.lengths[index]) >= self.lengths[index] - self.supervised[index]


def make_corpus(count):
    lengths = np.random.default_rng(0).lognormal(np.log(140), 0.886, count).clip(32, MAX_LENGTH).astype(np.int32)
    return Corpus(lengths, lengths // 2, np.zeros(count, np.int32), np.zeros(count, np.int32))


def timed(job):
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def peak_gib():
    """Linux's figure for this process alone. `getrusage` would carry over the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()).group(1)) / 2**20


def plan_once(count):
    corpus = make_corpus(count)
    seconds, plan = timed(lambda: make_plan(corpus, PlanOptions(0, MAX_LENGTH, TOKENS_PER_STEP)))
    peak, span = peak_gib(), min(200, plan.total_steps)
    fetches = [
        statistics.median(timed(lambda k=k: plan.step(k))[0] for k in range(first, first + span))
        for first in (1, (plan.total_steps - span) // 2 + 1, plan.total_steps - span + 1)
    ]
    packs = sum(int(plan.step(k).packs[-1]) + 1 for k in range(1, plan.total_steps + 1))
    return seconds, peak, plan.total_tokens / (packs * MAX_LENGTH), fetches


def trl_once(count):
    """TRL packs token ids, not lengths, so it gets fewer samples: it works on 1,000 at a time, at an even rate."""
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.append(0, np.cumsum(make_corpus(count).lengths)).astype(np.int32)
    rows = datasets.Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))}))
    seconds, packed = timed(lambda: pack_dataset(rows, MAX_LENGTH, "bfd"))
    return count / seconds, offsets[-1] / (len(packed) * MAX_LENGTH)


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report_planning(samples, trl_samples, repeats):
    runs, peer = {samples // 10: [], samples // 3: [], samples: []}, []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for _ in range(repeats):
            for count, results in runs.items():
                results.append(pool.submit(plan_once, count).result())
            peer.append(trl_once(trl_samples))
    print(f"Planning one epoch: median (range) of {repeats} turns\n")
    print(
        "| Planner | Samples | Samples/s | Peak GiB | Fill | Fetch first / middle / last steps, µs |\n"
        + "|---" * 6
        + "|"
    )
    for count, results in runs.items():
        seconds, peaks, fills, fetches = zip(*results, strict=True)
        rates, fetch = (
            [count / one for one in seconds],
            " / ".join(f"{t * 1e6:.0f}" for t in np.median(fetches, axis=0)),
        )
        print(f"| sft_app | {count:,} | {spread(rates, ',.0f')} | {max(peaks):.2f} | {fills[0]:.2%} | {fetch} |")
    print(f"| TRL | {trl_samples:,} | {spread([rate for rate, _ in peer], ',.0f')} | | {peer[0][1]:.2%} | |")
    ratios = [samples / ours[0] / rate for ours, (rate, _) in zip(runs[samples], peer, strict=True)]
    print(f"\nAt {samples:,} samples, times TRL's rate: {spread(ratios, '.1f')}\n")


def report_balance(steps):
    """The cost is counted here from the pieces' lengths, with the attention share of a 135M and of an 8B model."""
    corpus = make_corpus(max(20_000, steps * 6_000))
    print(f"Slowest rank over the mean cost, in {steps} steps\n")
    print(
        "| Ranks | Packs per rank | Hidden size | Mean | Worst | Micro-batches per rank | Layout, ms |\n"
        + "|---" * 7
        + "|"
    )
    for ranks in (8, 64):
        for packs in (4, 4.5, 8):
            plan = make_plan(corpus, PlanOptions(0, MAX_LENGTH, int(MAX_LENGTH * ranks * packs)), max_steps=steps)
            for hidden in (576, 4096):
                options = LayoutOptions("bfd", ranks, MAX_LENGTH, MAX_LENGTH, False, attention_cost(hidden))
                excess, rounds, times = [], [], []
                for step in plan.spread_steps(steps):
                    seconds, layout = timed(lambda step=step, options=options: lay_out(step, corpus, options))
                    flops = 24 * hidden**2 * step.lengths + 2 * hidden * step.lengths**2
                    costs = [sum(flops[batch.pieces].sum() for batch in batches) for batches in layout.ranks]
                    excess.append(max(costs) / np.mean(costs) - 1)
                    rounds.append(len(layout.ranks[0]))
                    times.append(seconds * 1e3)
                figures = f"{np.mean(excess):.2%} | {max(excess):.2%} | {np.mean(rounds):.1f} | {np.median(times):.1f}"
                print(f"| {ranks} | {packs} | {hidden} | {figures} |")

    plan = make_plan(corpus, PlanOptions(0, MAX_LENGTH, TOKENS_PER_STEP), max_steps=steps)
    options = LayoutOptions("bfd", 1, MAX_LENGTH, MAX_LENGTH, True)
    searches, layouts = [], []
    for step in plan.spread_steps(steps):
        rows = [corpus.tokens(sample) for sample in step.samples]
        searches.append(1e3 * timed(lambda rows=rows: find_prefixes(rows))[0])
        layouts.append(1e3 * timed(lambda step=step: lay_out(step, corpus, options))[0])
    print(f"\nIn a step of {TOKENS_PER_STEP:,} tokens, the search for prefixes takes {spread(searches, '.2f')} ms,")
    print(f"and the whole layout with it {spread(layouts, '.2f')} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--trl-samples", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40, help="steps laid out for each rank count")
    args = parser.parse_args()
    report_planning(args.samples, min(args.trl_samples, args.samples), args.repeats)
    report_balance(args.steps)


if __name__ == "__main__":
    main()
