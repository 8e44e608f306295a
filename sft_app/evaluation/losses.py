"""Runs samples through a saved model, packed and checked as in training, for their losses."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from sft_app.config import Config
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData
from sft_app.distributed.ranks import Ranks
from sft_app.model.checks.images import image_samples
from sft_app.model.checks.path_choice import choose_path
from sft_app.model.packed_lm import BatchLoss, PackedLM
from sft_app.model.passes import run_passes
from sft_app.model.traits import hidden_size
from sft_app.packing.arrays import PackArrays
from sft_app.packing.assemble import assemble
from sft_app.packing.layout import PADDED, LayoutOptions, lay_out
from sft_app.packing.planning import layout_options
from sft_app.packing.step import Samples, Step

# Prefixes are shared within a step, and with no optimizer a step may be large.
_TOKENS_PER_STEP = 2**18


def for_scoring(config: Config, length: int) -> Config:
    """Resets the run's layout and speed settings, which do not change a loss and may not suit this machine."""
    strategy, config = config.packing.strategy, replace(config, data=replace(config.data, max_length=length))
    return replace(
        config,
        model=replace(config.model, attention="auto", gradient_checkpointing=False, compile=False),
        packing=replace(config.packing, strategy="bfd" if strategy in PADDED else strategy, pack_length=length),
        trainer=replace(config.trainer, context_parallel=1, epochs=None),
        batch=replace(
            config.batch,
            tokens_per_step=max(_TOKENS_PER_STEP, length),
            tokens_per_micro_batch=max(config.tokens_per_micro_batch, length),
        ),
    )


@torch.no_grad()
def checked_layout(config: Config, model: PackedLM, corpus: Corpus, data: PreparedData, ranks: Ranks) -> LayoutOptions:
    """Puts the model on the fastest path that passes the check, in eval mode."""
    choice = choose_path(
        model,
        np.concatenate([corpus.text_tokens(index) for index in range(min(8, len(corpus)))]),
        longest=min(int(corpus.lengths.max()), data.max_length),
        pack_length=config.tokens_per_micro_batch,
        share=config.packing.share_prefixes not in (False, "false"),
        with_images=image_samples(corpus),
    )
    model.eval()
    return layout_options(
        config.planning,
        hidden_size=hidden_size(model.model.config),
        world_size=ranks.world_size,
        mode=choice.mode,
        share_prefixes=choice.can_share,
        can_hold=model.can_hold_prefixes,
    )


@torch.no_grad()
def scored_packs(
    model: PackedLM, steps: Iterable[Step], samples: Samples, options: LayoutOptions, ranks: Ranks
) -> Iterator[tuple[PackArrays, BatchLoss]]:
    """This rank's micro-batches of the steps, each with its losses."""
    for step in steps:
        packs = [assemble(batch, step, samples) for batch in lay_out(step, samples, options).ranks[ranks.rank]]
        batches = (model.encode(arrays).to(ranks.device) for arrays in packs)
        yield from zip(packs, run_passes(model, batches, accuracy=True), strict=True)
