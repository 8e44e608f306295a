"""Recommends a `max_length`, a packing strategy and a step size that suit the data and the model."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from sft_app.config.fields import picked
from sft_app.config.packing import BatchConfig
from sft_app.data.corpus import Corpus
from sft_app.packing.layout import LayoutOptions, lay_out
from sft_app.packing.plan import Plan, make_plan
from sft_app.profiling.lengths import groups_by, percentiles

# Shorter packs than this leave gaps that no sample fits, and make micro-batches too small to keep a device busy.
_SHORTEST_PACK = 512
# A larger step is advised while sharing gains less than this part of what the data allow, and this much is left.
_ENOUGH_OF_THE_GAIN, _WORTH_SAYING = 0.8, 1.25
_LAID_OUT_STEPS, _LAID_OUT_TOKENS = 32, 2**23


@dataclass(frozen=True)
class Recommendation:
    max_length: int
    strategy: str
    overrides: list[str]
    reasons: list[str]


def recommend(batch: BatchConfig, automatic: Collection[str], rendered: Corpus, context: int | None) -> Recommendation:
    """Picks the smallest power of two that keeps 99% of every source, or twice that if it then keeps all.

    `automatic` holds the keys that the user has left at `auto`.
    """
    needed = max(percentiles(rendered.lengths[members])[-1] for members in groups_by(rendered, "source").values())
    longest = int(rendered.lengths.max())
    max_length = max(_SHORTEST_PACK, 1 << (needed - 1).bit_length())
    if max_length < longest <= 2 * max_length:
        max_length *= 2
    if "data.max_length" in automatic and max_length >= longest and longest <= (context or longest):
        reason = "Every sample is kept. bfd pads nothing and cuts none."
        return Recommendation(longest, "bfd", ["packing=bfd"], [reason])
    max_length = min(max_length, context or max_length)
    over = rendered.lengths > max_length
    kept = f"{len(over) - int(over.sum()):,} of the {len(over):,} samples" if over.any() else "every sample"
    at_context = ", and are the model's context" if max_length == context else ""
    reasons = [f"{max_length:,} tokens hold {kept}{at_context}."]

    strategy, extra = "bfd", []
    if needed > max_length and (rendered.supervised[over] == rendered.lengths[over] - 1).all():
        strategy, extra = "bfd_split", ["packing.allow_split=true"]
        reasons.append("The longer samples are plain text with no prompt, so bfd_split can train them in pieces.")
    else:
        reasons.append("bfd pads nothing and cuts no sample.")
        if needed > max_length:
            reasons.append("To keep more, use a model with a longer context, or data.overflow=trim_turns or truncate.")
    if "batch.tokens_per_step" not in automatic and (step := picked(batch.tokens_per_step)) % max_length:
        extra.append(f"batch.tokens_per_step={max(1, round(step / max_length)) * max_length}")
        reasons.append("A step of whole packs keeps the packs full.")
    if isinstance(batch.tokens_per_micro_batch, int) and batch.tokens_per_micro_batch < min(longest, max_length):
        extra.append(f"batch.tokens_per_micro_batch={max_length}")
    overrides = [f"data.max_length={max_length}", f"packing={strategy}", *extra]
    return Recommendation(max_length, strategy, overrides, reasons)


def step_advice(corpus: Corpus, plan: Plan, options: LayoutOptions, allowed: float) -> str | None:
    """Enlarges the step until sharing comes close to the `allowed` gain. That changes the run, so it is only advice."""

    def gain_of(trial: Plan) -> float:
        count = min(_LAID_OUT_STEPS, _LAID_OUT_TOKENS // trial.options.tokens_per_step)
        layouts = [lay_out(step, corpus, options) for step in trial.spread_steps(max(1, count))]
        return sum(one.effective_tokens for one in layouts) / sum(one.computed_tokens for one in layouts)

    best, total = plan, int(corpus.lengths.sum())
    gain = before = gain_of(plan)
    while gain < _ENOUGH_OF_THE_GAIN * allowed and allowed > _WORTH_SAYING * before:
        tokens = (best.options.tokens_per_step * 4 // 3 // 1024 + 1) * 1024
        if tokens > min(total // 4, _LAID_OUT_TOKENS // 4):
            break
        larger = replace(plan.options, tokens_per_step=tokens)
        best = make_plan(corpus, larger, max_tokens=plan.total_tokens, trees=plan.trees)
        gain = gain_of(best)
    if gain < _WORTH_SAYING * before:
        return None
    return (
        f"batch.tokens_per_step={best.options.tokens_per_step} would raise the gain from shared prefixes from "
        f"{before:.1f}× to {gain:.1f}×, of {allowed:.1f}× that the data allow. The run would have "
        f"{best.total_steps:,} steps instead of {plan.total_steps:,}, and fewer steps can give a worse model."
    )
