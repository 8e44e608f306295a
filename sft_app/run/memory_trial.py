"""Runs the largest micro-batches beside all that a step holds, so that a lack of memory shows before step 1."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from sft_app.autotune.live_memory import LiveMemory
from sft_app.data.corpus import Corpus
from sft_app.distributed.loading import named_tensors
from sft_app.model.checks.probe import preserving_state
from sft_app.model.packed_lm import PackedLM
from sft_app.model.passes import run_passes
from sft_app.packing.arrays import Ints, PackArrays
from sft_app.packing.assemble import assemble, in_two_passes, pack_samples
from sft_app.packing.layout import LayoutOptions, lay_out
from sft_app.packing.planning import longest_piece
from sft_app.packing.step import MicroBatch, Sample, Step
from sft_app.run.optim import local_bytes, state_bytes
from sft_app.run.spec import RunSpec

_SURVEYED_STEPS = 32
# Sixteen branches gather more keys than a kernel call takes, which is when sharing needs the most.
_BRANCHES = 16


def run_memory_trial(spec: RunSpec, model: PackedLM, tokens: Ints, *, share_prefixes: bool) -> int:
    """The peak in bytes, or 0 on a CPU with no limit. `tokens` are any real ones."""
    options = spec.layout_options(model.mode, share_prefixes=share_prefixes, can_hold=model.can_hold_prefixes)
    packs, device = list(_largest_micro_batches(spec, model.mode, options, tokens)), spec.ranks.device
    if model.switch.mixers.found:  # a recurrence keeps a state for each sample, so many short ones can need the most
        packs.append(_most_samples(spec, options))
    if spec.data.train.has_images and (device.type == "cuda" or spec.job.limit_gib):
        packs.append(_most_pixels(spec, model.mode, options))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        _run(spec, model, options, packs)
        return torch.cuda.max_memory_allocated(device)
    if spec.job.limit_gib is None or model.path.compiled:
        _run(spec, model, options, packs)
    if spec.job.limit_gib is None:
        return 0
    # Compiled code allocates unseen. The lean layers keep about as much.
    lean = [patch for patch in model.switch.paths(model.mode)[0].patches if patch.is_lean]
    visible = replace(model.path, compiled=False, patches=(*model.path.patches, *lean))
    memory = LiveMemory(device.type)
    for one in (model, *model.objective.other_models):
        spec.parallelism.release_weights(one)
        for tensor in named_tensors(one).values():
            memory.follow(tensor)
    with memory, memory.following_resizes(), model.using(visible if model.path.compiled else model.path):
        _run(spec, model, options, packs)
    return memory.peak_bytes


def _run(spec: RunSpec, model: PackedLM, options: LayoutOptions, packs: list[PackArrays]) -> None:
    """DDP keeps the gradients in its buckets, so those need no memory of their own here."""
    config, parallelism, budget = spec.config, spec.parallelism, options.tokens_per_micro_batch
    has_one_pass = spec.ranks.world_size == 1 and options.packs and spec.plan.step_budget <= budget
    parallelism.release_weights(model)
    # An engine holds the gradients and the optimizer's state already.
    trained = [weight for weight in model.parameters() if weight.requires_grad and not model.engine]
    state_size = state_bytes(config.optimizer, trained) + (local_bytes(trained) if spec.ema_decay else 0)
    with preserving_state(model):
        state = torch.empty(state_size, dtype=torch.uint8, device=trained[0].device if trained else None)
        for arrays in packs:
            for weight in trained:
                weight.grad = None if has_one_pass else torch.zeros_like(weight)
            with model.cached_weight_casts(), parallelism.trial_pass(model, keep_gathered=spec.settings.keep_gathered):
                batches = [model.encode(part) for part in (in_two_passes(arrays) if arrays.held else [arrays])]
                list(run_passes(model, [batch.to(spec.ranks.device) for batch in batches]))
        del state


def _largest_micro_batches(spec: RunSpec, mode: str, options: LayoutOptions, tokens: Ints) -> Iterator[PackArrays]:
    """The longest samples, all supervised; and, if prefixes are shared, as many tokens in one tree."""
    longest = longest_piece(spec.data, spec.plan.options)
    budgets = options.tokens_per_micro_batch, spec.plan.step_budget, spec.plan.total_tokens
    budget = max(min(budgets), longest)
    whole, rest = divmod(budget, longest)
    lengths = [longest] * (1 if mode == "single" else whole) + [rest] * (mode == "packed" and rest > 1)
    yield pack_samples([_sample(np.resize(tokens, length)) for length in lengths], padded=mode == "rows")

    if not options.share_prefixes:
        return
    surveyed = list(_surveyed(spec, options))
    most_held = max(part.held for part, _ in surveyed)
    prefix = min(longest - 1, budget - _BRANCHES, max(most_held, budget // 2))
    if prefix < 1:
        return
    branch = min(longest - prefix, (budget - prefix) // _BRANCHES)
    pool = np.unique(tokens)
    branches = [np.resize(np.roll(pool, number), branch) for number in range((budget - prefix) // branch)]
    start = np.resize(tokens, prefix)
    tree = pack_samples([_sample(np.concatenate([start, rest])) for rest in branches], share_prefixes=True, min_run=1)
    # A supervised prefix is a target once for each branch, so there can be more targets than tokens.
    count = max(1, *(_targets(spec.data.train, *pair) for pair in surveyed))
    lasts = np.flatnonzero(np.diff(tree.target_samples, append=-1))  # or the branches would be left out as tails
    chosen = np.append(lasts, np.arange(count - len(lasts)) % len(tree.target_ids))
    positions, ids, owners = (a[chosen] for a in (tree.target_positions, tree.target_ids, tree.target_samples))
    held = int(tree.cu_seqlens[1]) if most_held and 0 in tree.parents else 0
    yield replace(tree, target_positions=positions, target_ids=ids, target_samples=owners, held=held)


def _sample(tokens: Ints) -> tuple[str, Ints, np.typing.NDArray[np.bool_]]:
    return "largest", tokens, np.ones(len(tokens), dtype=bool)


def _surveyed(spec: RunSpec, options: LayoutOptions) -> Iterator[tuple[MicroBatch, Step]]:
    """Real micro-batches, of all ranks, so that each rank picks the same."""
    for step in spec.plan.spread_steps(_SURVEYED_STEPS):
        yield from ((part, step) for part in lay_out(step, spec.data.train, options).micro_batches)


def _most_samples(spec: RunSpec, options: LayoutOptions) -> PackArrays:
    part, step = max(_surveyed(spec, options), key=lambda pair: len(pair[0].pieces))
    return replace(assemble(part, step, spec.data.train), held=0)


def _most_pixels(spec: RunSpec, mode: str, options: LayoutOptions) -> PackArrays:
    """As many copies as fit of the sample that then gives the tower most to do."""
    corpus, budget = spec.data.train, min(options.tokens_per_micro_batch, spec.plan.step_budget)
    copies = np.maximum(1, budget // corpus.lengths * (mode != "single"))
    index = int((copies * corpus.image_totals("pixel_values")).argmax())
    sample = Sample("largest", corpus.tokens(index), corpus.loss_mask(index), tuple(corpus.images(index)))
    return pack_samples([sample] * int(copies[index]), padded=mode == "rows")


def _targets(corpus: Corpus, part: MicroBatch, step: Step) -> int:
    pieces = zip(*(column[part.pieces].tolist() for column in (step.samples, step.starts, step.lengths)), strict=True)
    return sum(int(corpus.loss_mask(sample)[start : start + length].sum()) for sample, start, length in pieces)
