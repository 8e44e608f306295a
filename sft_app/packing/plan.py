"""The plan: which samples form step k. It is computed from lengths alone, and knows nothing of ranks or layouts."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

import numpy as np

from sft_app.console import slow_progress
from sft_app.notices import Notice, warning
from sft_app.packing.arrays import Ints
from sft_app.packing.bundles import Bundles
from sft_app.packing.mix import Lengths, MixRow, Weights, mix_rows, mixed_packs
from sft_app.packing.passes import Cutting, PackRules, Packs, pack_pass, random_order
from sft_app.packing.replay import Replay
from sft_app.packing.step import Step
from sft_app.packing.trees import Trees

__all__ = ["MixRow", "Plan", "PlanOptions", "Step", "Weights", "auto_bucket_limits", "make_plan"]

# Raise it with any change that moves a sample to another step, so that older runs refuse to resume.
PLANNER_VERSION = 1
MANY_REPEATS = 4
_FULL_STEP = 0.98
_BUNDLES_PER_PACK = 2
_NAMED_DOMAINS = 5


@dataclass(frozen=True)
class PlanOptions:
    """With the corpus, everything that fixes the steps."""

    seed: int
    max_length: int
    tokens_per_step: int
    bucket_limits: tuple[int, ...] = ()
    cutting: Cutting = "none"
    weights: Weights | None = None
    pack_length: int | None = None  # default: `max_length`. A longer sample is a pack by itself

    @property
    def packs_per_step(self) -> int:
        return -(-self.tokens_per_step // (self.pack_length or self.max_length))

    @property
    def rules(self) -> PackRules:
        """Where the packs' length does not divide the budget, packs shrink until they do, so that steps stay full."""
        return PackRules(self.max_length, self.tokens_per_step // self.packs_per_step, self.bucket_limits, self.cutting)

    @property
    def longest_piece(self) -> int:
        return self.rules.capacity if self.cutting == "wrapped" else self.max_length


class Plan:
    """Every step of a run, as slices of one array of pieces. `make_plan` builds it.

    `packs` are in training order, and `step_ends` [steps] says how many are used after each step. `excluded` are
    indices into `corpus`, which `step` leaves out. The samples of `replay` come on top, and are no part of an epoch.
    """

    def __init__(
        self,
        corpus: Lengths,
        options: PlanOptions,
        packs: Packs,
        step_ends: Ints,
        excluded: Collection[int],
        trees: Trees | None,
        replay: Replay | None = None,
    ) -> None:
        self.options, self.trees, self.replay = options, trees, replay
        self.total_steps, self._samples = len(step_ends), len(corpus.lengths)
        self._corpus_tokens, self._epoch_ends = int(corpus.lengths.sum()), dict[float, frozenset[int]]()
        if replay:
            packs, step_ends = replay.added_to(packs, step_ends, options.seed, options.rules.capacity)
            corpus = replay.corpus
        self._packs, self._excluded = packs, sorted(excluded)
        self._step_packs = np.concatenate([[0], step_ends])
        self._step_pieces = np.concatenate([[0], np.cumsum(packs.sizes)[step_ends - 1]])

        used = slice(self._step_pieces[-1])
        samples, lengths = packs.samples[used], packs.lengths[used]
        planned_tokens = np.bincount(samples, lengths, len(corpus.lengths))
        planned_tokens[self._excluded] = 0
        self.total_tokens = int(planned_tokens.sum())
        self.mix = mix_rows(corpus, planned_tokens, options.weights)
        self.step_budget = options.tokens_per_step  # with replay
        if replay:
            self.mix = replay.with_targets_for_the_rest(self.mix)
            self.step_budget = max(self.step_budget, int(np.add.reduceat(lengths, self._step_pieces[:-1]).max()))
        self.mix_unit = "supervised" if options.weights and options.weights.supervised else "effective"

        self.cut_samples = 0
        self.cut_tokens = 0  # those that are trained without the start of their sample
        if options.cutting != "none":
            cut = (lengths < corpus.lengths[samples]) & (planned_tokens[samples] > 0)
            self.cut_samples = len(np.unique(samples[cut]))
            self.cut_tokens = int(lengths[cut & (packs.starts[used] > 0)].sum())

    def step(self, number: int) -> Step:
        if not 1 <= number <= self.total_steps:
            raise IndexError(f"The plan has steps 1 to {self.total_steps}, not {number}.")
        packs, pieces = self._packs, slice(*self._step_pieces[number - 1 : number + 1])
        sizes = packs.sizes[slice(*self._step_packs[number - 1 : number + 1])]
        step = Step(
            number,
            packs.samples[pieces].astype(np.int64),
            packs.starts[pieces].astype(np.int64),
            packs.lengths[pieces].astype(np.int64),
            np.repeat(np.arange(len(sizes)), sizes),
        )
        return step.without(self._excluded) if self._excluded else step

    def epochs_through(self, number: int) -> float:
        """The passes over the data that steps 1 to `number` make, with excluded samples."""
        return int(self._epoch_lengths()[: self._step_pieces[number]].sum()) / self._corpus_tokens

    def _epoch_lengths(self) -> Ints:
        packs = self._packs
        return np.where(packs.samples < self._samples, packs.lengths, 0) if self.replay else packs.lengths

    def epoch_ends(self, epochs: float | None) -> frozenset[int]:
        """The steps that complete a multiple of that many `epochs`, counted in tokens."""
        if epochs and epochs not in self._epoch_ends:
            interval = Fraction(str(epochs)) * self._corpus_tokens
            tokens = np.cumsum(self._epoch_lengths(), dtype=np.int64)[self._step_pieces[1:] - 1].tolist()
            counts = pairwise(total // interval for total in (0, *tokens))
            self._epoch_ends[epochs] = frozenset(n for n, (before, after) in enumerate(counts, 1) if after > before)
        return self._epoch_ends[epochs] if epochs else frozenset()

    def steps_with(self, sample: int) -> list[int]:
        """The steps that train on a sample."""
        if sample in self._excluded:
            return []
        pieces = np.flatnonzero(self._packs.samples[: self._step_pieces[-1]] == sample)
        return [int(number) for number in np.unique(np.searchsorted(self._step_pieces, pieces, side="right"))]

    def replayed_samples(self) -> list[int]:
        """The replay samples that the run gets to."""
        samples = self._packs.samples
        return [int(sample) for sample in np.unique(samples[samples >= self._samples])]

    def spread_steps(self, count: int) -> list[Step]:
        """Up to `count` steps, evenly spaced over the run."""
        count = min(count, self.total_steps)
        return [self.step(1 + index * self.total_steps // count) for index in range(count)]

    @property
    def identity(self) -> dict[str, str]:
        """What fixes the steps, beside the corpus, by the name under which a user would change it."""
        options, weights = self.options, "none"
        optional = {
            "packing.pack_length": options.pack_length,
            "retain.fraction": self.replay and self.replay.fraction,
            "trees (packing.plan_trees, or shared images)": self.trees
            and ("by image" if self.trees.has_images else "in text"),
        }
        if options.weights is not None:
            total = sum(options.weights.by_source.values())
            weights = ", ".join(f"{name} {weight / total:.12g}" for name, weight in options.weights.by_source.items())
        return {
            "seed": str(options.seed),
            "data.max_length": str(options.max_length),
            "batch.tokens_per_step": str(options.tokens_per_step),
            "batch.length_buckets": str(list(options.bucket_limits) or "none"),
            "batch.weight_by": self.mix_unit,
            "source weights": weights,
            "packing (cutting of samples)": options.cutting,
            "planner version": str(PLANNER_VERSION),
        } | {name: str(value) for name, value in optional.items() if value}

    @property
    def notices(self) -> list[Notice]:
        # Replay's targets are the base model's distributions, which cannot be overfitted.
        notices, rows = [], [row for row in self.mix if not (self.replay and row.name == self.replay.domain)]
        if repeated := sorted((row for row in rows if row.repeats > MANY_REPEATS), key=lambda row: -row.repeats):
            named = ", ".join(f"{row.name} {row.repeats:.2f} times" for row in repeated[:_NAMED_DOMAINS])
            others = f", and {len(repeated) - _NAMED_DOMAINS} more domains" if len(repeated) > _NAMED_DOMAINS else ""
            fix = "Lower the weight, shorten the run" if self.options.weights else "Shorten the run"
            text = f"The run repeats {named}{others}. Above {MANY_REPEATS} repeats, expect overfitting."
            notices.append(warning("many_repeats", f"{text} {fix} or add data."))
        for row in (row for row in self.mix if row not in rows and row.repeats > 0.9 * self.total_steps):
            text = f"Each step holds all the replay samples, which make {row.planned_share:.1%} of the tokens."
            notices.append(Notice("replay_limit", f"{text} For a larger share, give more prompts as retain.path."))
        if self.cut_samples:
            text = (
                f"Packing cuts {self.cut_samples:,} samples: {self.cut_tokens:,} tokens are trained without the start "
                "of their sample. packing=bfd cuts none."
            )
            notices.append(warning("cut_samples", text))
        return notices


def auto_bucket_limits(lengths: Ints) -> tuple[int, ...]:
    """The quartiles of the lengths."""
    return tuple(sorted({int(limit) for limit in np.quantile(lengths, [0.25, 0.5, 0.75], method="inverted_cdf")}))


def make_plan(
    corpus: Lengths,
    options: PlanOptions,
    *,
    max_steps: int | None = None,
    max_tokens: int | None = None,
    excluded: Collection[int] = (),
    trees: Trees | None = None,
    replay: Replay | None = None,
) -> Plan:
    """Plan up to `max_steps`, or to the step that reaches `max_tokens`, whichever is first. With neither, one epoch.

    `excluded` samples are planned like the others, then left out of their steps. Each of the `trees` goes into one
    step, as far as that holds it.
    """
    longest = int(corpus.lengths.max())
    if longest > options.max_length and options.cutting == "none":
        raise ValueError(f"A sample of {longest} tokens does not fit a pack of {options.max_length}.")
    largest_step = max(options.tokens_per_step, min(longest, options.longest_piece))
    if max_tokens is None:
        max_tokens = int(corpus.lengths.sum()) if max_steps is None else max_steps * largest_step
    elif max_steps is not None:
        max_tokens = min(max_tokens, max_steps * largest_step)

    bundles = Bundles.of(corpus, trees, most_tokens=options.tokens_per_step) if trees else None
    packing = _with_room_for(bundles, options) if bundles else options
    if options.weights is None:
        packs, step_ends = _epochs(bundles or corpus, packing, max_steps, max_tokens)
    else:
        # Two steps more than the run needs, so that the end of the stream cannot shorten its last step.
        tokens = max_tokens + 2 * largest_step
        packs = mixed_packs(bundles or corpus, options.weights, packing.rules, options.seed, tokens)
        step_ends = _step_ends(packs, packing)
    packs = bundles.unbundled(packs, corpus) if bundles else packs
    reached = np.cumsum(packs.totals(packs.lengths))[step_ends - 1]
    step_ends = step_ends[: np.searchsorted(reached, max_tokens) + 1][:max_steps]
    return Plan(corpus, options, packs, step_ends, excluded, trees, replay)


def _with_room_for(bundles: Bundles, options: PlanOptions) -> PlanOptions:
    """Packs that hold most bundles whole. One that stands alone would leave the rest of its step to chance."""
    usual = int(np.quantile(bundles.lengths, 0.95, method="inverted_cdf", weights=bundles.lengths))
    count = max(1, min(options.packs_per_step, options.tokens_per_step // (_BUNDLES_PER_PACK * usual)))
    return replace(options, pack_length=-(-options.tokens_per_step // count))


def _epochs(corpus: Lengths, options: PlanOptions, max_steps: int | None, max_tokens: int) -> tuple[Packs, Ints]:
    """Whole epochs, enough for the run. No step spans two of them."""
    samples, epoch_tokens = np.arange(len(corpus.lengths), dtype=np.int32), int(corpus.lengths.sum())
    epochs: list[Packs] = []
    step_ends = []
    steps = packs = 0
    progress = slow_progress()
    while len(epochs) * epoch_tokens < max_tokens and (max_steps is None or steps < max_steps):
        epoch = pack_pass(samples, corpus.lengths, options.rules, random_order(options.seed, len(epochs)))
        epochs.append(epoch)
        progress("Planning the steps", len(epochs) * epoch_tokens, max_tokens)
        step_ends.append(packs + _step_ends(epoch, options))
        steps, packs = steps + len(step_ends[-1]), packs + len(epoch.sizes)
    return Packs.join(epochs), np.concatenate(step_ends)


def _step_ends(packs: Packs, options: PlanOptions) -> Ints:
    """Each step takes whole packs while they fit its budget, and one at least. Returns the packs used after each."""
    before = np.concatenate([[0], np.cumsum(packs.totals(packs.lengths))])
    count = len(packs.sizes)
    ends = np.searchsorted(before, before[:-1] + options.tokens_per_step, side="right") - 1
    ends = np.maximum(ends, np.arange(count) + 1)
    # A step that is as good as full takes no further pack: that one would cost every rank another micro-batch.
    usual = np.minimum(np.arange(count) + options.packs_per_step, ends)
    ends = np.where(before[usual] - before[:-1] >= _FULL_STEP * options.tokens_per_step, usual, ends)
    result = [int(ends[0])]
    while result[-1] < count:
        result.append(int(ends[result[-1]]))
    return np.array(result)
