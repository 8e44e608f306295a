"""Changes some tokens, and checks that the outputs which must not depend on them stay the same."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sft_app.model.checks.replay import device_of, logit_columns
from sft_app.model.checks.routing import PinnedRouting
from sft_app.model.checks.verdict import Check
from sft_app.model.packed_lm import PackedLM
from sft_app.packing.arrays import PackArrays


def position_errors(found: Tensor, wanted: Tensor) -> Tensor:
    """Each position's error, relative to the usual size of a position's logits. NaN counts as infinite."""
    size = wanted.square().mean().sqrt().clamp_min(torch.finfo().tiny)
    return ((found - wanted).square().mean(-1).sqrt() / size).nan_to_num(nan=torch.inf)


@torch.no_grad()
def check_isolation(model: PackedLM, arrays: PackArrays, routing: PinnedRouting, tolerance: float) -> list[Check]:
    offsets = arrays.cu_seqlens
    leaves = np.setdiff1d(np.arange(len(arrays.parents)), arrays.parents)
    segment_of = np.repeat(np.arange(len(arrays.parents)), np.diff(offsets))
    # Every other sample, and then the rest: each boundary has a changed sample on either side once.
    halves = [np.isin(segment_of, leaves[start::2]) for start in (0, 1)] if len(leaves) > 1 else []
    last_tokens = np.isin(np.arange(len(segment_of)), offsets[leaves + 1] - 1)
    with routing.pinned(arrays):
        *across, backwards = _moves(model, arrays, arrays, [*halves, last_tokens], tolerance)

    def stayed(name: str, move: Check, what: str, cause: str) -> Check:
        return replace(move, name=name, finding=f"{what} {move.finding}", cause=cause)

    checks = []
    if across:
        worst = max(across, key=lambda move: move.value or 0.0)
        checks.append(stayed("isolation", worst, "a changed sample's neighbours", "samples see each other"))
    checks.append(stayed("causality", backwards, "outputs before a changed token", "tokens see later ones"))
    if across and model.mode == "packed":
        with routing.pinned(arrays):
            (leak,) = _moves(model, _without_boundaries(arrays), arrays, halves[:1], tolerance)
        finding = f"with no boundaries, neighbours {leak.finding}"
        cause = "the isolation test is blind: it does not notice missing boundaries"
        checks.append(Check("control", not leak.passed, finding, cause, value=leak.value, tolerance=tolerance))
    return checks


def _without_boundaries(arrays: PackArrays) -> PackArrays:
    length = len(arrays.input_ids)
    return replace(
        arrays,
        cu_seqlens=np.array([0, length], dtype=np.int32),
        max_seqlen=length,
        parents=np.array([-1], dtype=np.int32),
        sample_segments=np.zeros_like(arrays.sample_segments),
    )


def _moves(
    model: PackedLM, given: PackArrays, truth: PackArrays, changes: Sequence[NDArray[np.bool_]], tolerance: float
) -> list[Check]:
    """For each set of changed tokens, whether the other tokens' logits stayed. `truth` says where the samples are."""

    def logits(arrays: PackArrays) -> Tensor:
        batch = model.encode(arrays).to(device_of(model))
        result: Tensor = model(batch, logit_columns=logit_columns(model), every_position=True).logits
        return result.cpu()

    before = logits(given)
    # The replacements come from the pack's text, so none is a placeholder. An image keeps its tokens.
    ids, is_text = given.input_ids, np.ones(len(given.input_ids), bool)
    for image in given.images:
        is_text[image.start : image.end] = False
    common = np.bincount(ids[is_text]).argmax()
    other = next((token for token in ids[is_text][::-1] if token != common), common ^ 1)
    replaced = np.where(is_text, np.where(ids == common, other, common), ids)
    moves = []
    for changed in changes:
        errors = position_errors(logits(replace(given, input_ids=np.where(changed, replaced, ids))), before).numpy()
        errors[changed] = 0
        by_sample = [errors[truth.sample_positions(index)] for index in range(len(truth.sample_ids))]
        size = max(float(sample_errors.max()) for sample_errors in by_sample)
        move = Check("move", size <= tolerance, f"moved by {size:.1e}", value=size, tolerance=tolerance)
        for name, sample_errors in zip(truth.sample_ids, by_sample, strict=True):
            if sample_errors.max() > tolerance:
                move = replace(move, sample=name, token=int(np.argmax(sample_errors > tolerance)))
                break
        moves.append(move)
    return moves
