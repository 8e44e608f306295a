"""From the config and the corpus to a plan and a layout. `train` and `profile` both go through here."""

import math
from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from sft_app.config.fields import Auto
from sft_app.config.packing import PackingConfig, PlanningConfig
from sft_app.data.corpus import Corpus
from sft_app.data.general.replay import REPLAY
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError
from sft_app.notices import Notice, warning
from sft_app.packing.layout import PADDED, LayoutOptions, attention_cost, lay_out
from sft_app.packing.passes import Cutting
from sft_app.packing.plan import Plan, PlanOptions, Step, Weights, auto_bucket_limits, make_plan
from sft_app.packing.replay import Replay
from sft_app.packing.trees import common_prompt_tokens, find_trees

# Below this gain, the extra segments cost about what the saved tokens bring.
SHARING_PAYS_FROM = 1.02
CUTTING: dict[str, Cutting] = {"bfd_split": "split", "wrapped": "wrapped"}
_SHARING_STEPS, _FILLER_STEPS = 8, 32  # how many steps each estimate lays out
_FILLER_LIMIT = 0.1
_LONG_PROMPT = 64
# Each rank holds the whole plan, at 12 bytes for each sample that the run trains on.
_MOST_PLANNED_SAMPLES = 2**31


class NoSamples(InputError):
    """`data.max_length` leaves the run, or a weighted source, with nothing to train on."""


def plan_run(config: PlanningConfig, data: PreparedData) -> Plan:
    """Plans to the first limit on steps, tokens or epochs. The steps leave out the samples in `data.exclude`."""
    corpus = data.task
    if len(corpus) == 0:
        raise NoSamples("No sample is left to train on. Raise data.max_length, or lower data.val_fraction.")
    options = _plan_options(config, data)
    _check_budgets(config, data, options)
    corpus_tokens = int(corpus.lengths.sum())
    limits = [] if config.max_tokens is None else [config.max_tokens]
    if config.epochs is not None and math.isfinite(config.epochs):
        limits.append(math.ceil(Fraction(str(config.epochs)) * corpus_tokens))
    tokens = min(limits, default=math.inf if config.epochs or config.max_steps else corpus_tokens)
    if config.max_steps is not None:
        # A step holds no more than its budget or one sample, nor, without weights, more than an epoch.
        step_tokens = max(options.tokens_per_step, longest_piece(data, options))
        step_tokens = step_tokens if options.weights else min(step_tokens, corpus_tokens)
        tokens = min(tokens, config.max_steps * step_tokens)
    if tokens > _MOST_PLANNED_SAMPLES * corpus_tokens // len(corpus):
        raise InputError(
            f"The run would train on over {_MOST_PLANNED_SAMPLES:,} samples, which is too many to plan. "
            "Lower trainer.max_steps, trainer.max_tokens or trainer.epochs."
        )
    excluded = _excluded(config, data)
    trees = find_trees(corpus, in_text=plans_trees(config.packing, data)) if options.cutting == "none" else None
    replay = _replay(data, config.replay_fraction) if data.replay_samples else None
    limit: dict[str, Any] = {"max_steps": config.max_steps, "max_tokens": int(tokens)}
    return make_plan(corpus, options, **limit, excluded=excluded, trees=trees, replay=replay)


def _replay(data: PreparedData, fraction: float | Auto) -> Replay:
    """A long common prompt is computed once in a step. Counted for each sample, it would make replay costly."""
    prompt = int(common_prompt_tokens(data.task))
    return Replay(data.train, len(data.task), fraction, prompt if prompt > _LONG_PROMPT else 0)


def plans_trees(packing: PackingConfig, data: PreparedData) -> bool:
    """A run that began under version 0.1 keeps its plain shuffle."""
    return packing.plan_trees and not packing.cuts_samples and not data.is_from_version_0_1


def _plan_options(config: PlanningConfig, data: PreparedData) -> PlanOptions:
    corpus, buckets, weights = data.task, config.batch.length_buckets, None
    limits = tuple(sorted(set(buckets))) if isinstance(buckets, list) else ()
    if buckets == "auto":
        limits = auto_bucket_limits(np.minimum(corpus.lengths, config.max_length))
    if data.source_weights:
        present = {corpus.sources[source] for source in np.unique(corpus.source_ids)}
        if empty := [name for name in data.source_weights if name not in present]:
            raise NoSamples(
                f"Source '{empty[0]}' has a weight, but no sample to train on. Raise data.max_length, or remove it."
            )
        weights = Weights(data.source_weights, supervised=config.batch.weight_by == "supervised")
    cutting = CUTTING.get(config.packing.strategy, "none")
    if cutting != "none" and data.rendered.has_images:
        raise InputError(f"packing={config.packing.strategy} cuts samples, and so would cut images. Use packing=bfd.")
    pack_length = None if config.pack_length == config.max_length or cutting == "wrapped" else config.pack_length
    return PlanOptions(config.seed, config.max_length, config.tokens_per_step, limits, cutting, weights, pack_length)


def longest_piece(data: PreparedData, options: PlanOptions) -> int:
    """The most tokens that one sample, or piece of one, brings into training or validation."""
    corpora = data.train, data.validation, *data.val_sets.values()
    longest = max(int(corpus.lengths.max(initial=0)) for corpus in corpora)
    replayed = data.train.lengths[len(data.train) - data.replay_samples :]  # these are never cut
    return max(min(longest, options.longest_piece), int(replayed.max(initial=0)))


def _check_budgets(config: PlanningConfig, data: PreparedData, options: PlanOptions) -> None:
    longest = longest_piece(data, options)
    if (whole := config.tokens_per_whole_micro_batch) < longest:
        tokens, ranks = config.tokens_per_micro_batch, config.context_parallel
        raise InputError(
            f"batch.tokens_per_micro_batch={tokens}{f' on each of {ranks} ranks' * (ranks > 1)} is below the longest "
            f"sample, which has {longest} tokens. "
            f"Set batch.tokens_per_micro_batch={-(-longest // ranks)} or more, or data.max_length={whole}. "
            f"Or split each micro-batch over more ranks, with trainer.context_parallel={-(-longest // tokens)}."
        )


def _excluded(config: PlanningConfig, data: PreparedData) -> list[int]:
    """The indices of the samples in `data.exclude`. It accepts ids of dropped samples, which are not trained anyway."""
    indices = []
    for name in config.exclude:
        if (index := data.train.index_of(name)) is not None:
            indices.append(index)
        elif config.replay_fraction and not data.replay_samples and name.startswith(f"{REPLAY}:"):
            continue  # the base model has yet to answer
        elif data.validation.index_of(name) is not None:
            raise InputError(
                f"data.exclude names {name}, which is held out and never trained on. Remove it from the list."
            )
        elif data.rendered.index_of(name) is None:
            raise InputError(
                f"data.exclude names {name}, but no sample has that id. An id looks like {data.train.sample_id(0)}; "
                "`trace` and `preview` list them."
            )
    return indices


def validation_steps(config: PlanningConfig, corpus: Corpus) -> list[Step]:
    """Steps that hold each sample once, whatever the seed. A sample is cut only if no training pack could hold it."""
    if len(corpus) == 0:
        return []
    cutting = CUTTING.get(config.packing.strategy, "none")
    longest = PlanOptions(0, config.max_length, config.tokens_per_step, cutting=cutting).longest_piece
    options = PlanOptions(0, longest, max(config.tokens_per_step, longest), cutting="split")
    if corpus.lengths.max() <= longest:  # their order does not change a validation loss, so trees are always planned
        plan = make_plan(corpus, replace(options, cutting="none"), trees=find_trees(corpus, in_text=True))
    else:
        plan = make_plan(corpus, options)
    return plan.spread_steps(plan.total_steps)


def layout_options(
    config: PlanningConfig,
    *,
    hidden_size: int | None,
    world_size: int,
    mode: str = "packed",
    share_prefixes: bool,
    can_hold: bool = True,
) -> LayoutOptions:
    """`mode` is how the model can run: "packed", in padded "rows", or a "single" sample at a time.

    Its `hidden_size` says how much attention costs beside the weights, for balancing the ranks.
    """
    strategy = config.packing.strategy
    if mode == "single":
        strategy = "single"
    elif mode == "rows" and strategy not in PADDED:
        strategy = "bucket"
    return LayoutOptions(
        strategy=strategy,
        world_size=max(1, world_size // config.context_parallel),
        tokens_per_micro_batch=config.tokens_per_whole_micro_batch,
        pack_length=config.max_length if strategy == "wrapped" else config.pack_length,
        share_prefixes=share_prefixes,
        attention_cost=attention_cost(hidden_size) if hidden_size else LayoutOptions.attention_cost,
        hold_prefixes=can_hold and config.context_parallel == 1,
    )


def sharing_gain(corpus: Corpus, plan: Plan, options: LayoutOptions) -> float:
    """Computed tokens without sharing over those with it. It reads the first steps, which no run length changes."""
    steps = [plan.step(number) for number in range(1, min(plan.total_steps, _SHARING_STEPS) + 1)]

    def computed_tokens(share_prefixes: bool) -> int:
        variant = replace(options, share_prefixes=share_prefixes)
        return sum(lay_out(step, corpus, variant).computed_tokens for step in steps)

    return computed_tokens(False) / computed_tokens(True)


def sharing_pays(corpus: Corpus, plan: Plan, options: LayoutOptions) -> bool:
    return sharing_gain(corpus, plan, options) >= SHARING_PAYS_FROM


def filler_advice(corpus: Corpus, plan: Plan, options: LayoutOptions) -> Notice | None:
    """If fillers take over a tenth of the micro-batches, a warning with a step budget that was tried and avoids it."""
    options = replace(options, hold_prefixes=False)  # its fillers only keep the ranks' passes in one order
    share = _filler_share(plan.spread_steps(_FILLER_STEPS), corpus, options)
    if share <= _FILLER_LIMIT or options.world_size == 1:
        return None
    problem = f"On {options.world_size} ranks, {share:.0%} of the micro-batches would be fillers, which train nothing."
    one_round = options.world_size * (plan.options.pack_length or plan.options.max_length)
    first = plan.options.tokens_per_step // one_round + 1
    planned = corpus.where(np.arange(len(corpus)) < plan.replay.first) if plan.replay else corpus
    for rounds in (first, first + 1, 2 * first + 1, 4 * first + 2):
        budget = rounds * one_round
        if budget > corpus.lengths.sum():
            break
        larger = replace(plan.options, tokens_per_step=budget)
        trial = make_plan(planned, larger, max_steps=_FILLER_STEPS, trees=plan.trees, replay=plan.replay)
        if _filler_share(trial.spread_steps(_FILLER_STEPS), corpus, options) <= _FILLER_LIMIT:
            return warning("fillers", f"{problem} Set batch.tokens_per_step={budget}, or use fewer ranks.")
    fix = "The data is too small for a batch.tokens_per_step that fills them: use fewer ranks."
    return warning("fillers", f"{problem} {fix}")


def _filler_share(steps: Iterable[Step], corpus: Corpus, options: LayoutOptions) -> float:
    layouts = [lay_out(step, corpus, options) for step in steps]
    return sum(layout.fillers for layout in layouts) / sum(len(layout.micro_batches) for layout in layouts)
