"""Faults planted between a validated pack and the model, where nothing but `verify` can see them."""

import os
from dataclasses import replace
from datetime import timedelta

import numpy as np
from transformers import AttentionMaskInterface

from sft_app.model.attention import interface, portable
from sft_app.model.batch import PackedBatch
from sft_app.model.checks import probe
from sft_app.model.patches import layers
from sft_app.model.patches.norm import NormFormula, norm_formula


def _in_every_batch(monkeypatch, corrupt):
    build = PackedBatch.from_arrays

    def from_arrays(arrays):  # the reference has one sample at a time, and stays right
        return build(corrupt(arrays) if len(arrays.parents) > 1 and arrays.rows == 1 else arrays)

    monkeypatch.setattr(PackedBatch, "from_arrays", from_arrays)


def _joined(arrays):
    length = len(arrays.input_ids)
    return replace(arrays, cu_seqlens=np.int32([0, length]), max_seqlen=length, parents=np.int32([-1]))


def no_boundaries(monkeypatch):
    _in_every_batch(monkeypatch, _joined)


def _shifted(offsets, by):
    return np.int32([*offsets[:-2], offsets[-2] + by, offsets[-1]])


def boundary_off_by_one(monkeypatch):
    _in_every_batch(monkeypatch, lambda arrays: replace(arrays, cu_seqlens=_shifted(arrays.cu_seqlens, 1)))


def positions_not_reset(monkeypatch):
    _in_every_batch(monkeypatch, lambda arrays: replace(arrays, position_ids=np.arange(len(arrays.input_ids)) % 1024))


def label_across_a_boundary(monkeypatch):
    def corrupt(arrays):
        ends = [arrays.sample_positions(sample)[-1] for sample in range(len(arrays.sample_ids))]
        return replace(
            arrays,
            target_positions=np.append(arrays.target_positions, min(ends)),
            target_ids=np.append(arrays.target_ids, arrays.input_ids[min(ends) + 1]),
            target_samples=np.append(arrays.target_samples, np.argmin(ends)),
        )

    _in_every_batch(monkeypatch, corrupt)


def lost_window(monkeypatch):
    masks = AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, interface.IMPLEMENTATION, lambda **_: interface.MaskRequest(None))


def _in_the_kernel(monkeypatch, corrupt):
    """The batch is right, and the kernel misreads it: only the model's behaviour shows this."""
    build = portable.build_tiles

    def build_tiles(segments, *settings):
        if len(segments.parents) > 1:
            corrupt(segments)
        return build(segments, *settings)

    monkeypatch.setattr(portable, "build_tiles", build_tiles)


def kernel_ignores_boundaries(monkeypatch):
    _in_the_kernel(monkeypatch, lambda segments: vars(segments).update(offsets=[0, segments.offsets[-1]], parents=[-1]))


def kernel_off_by_one(monkeypatch):
    _in_the_kernel(monkeypatch, lambda segments: vars(segments).update(offsets=_shifted(segments.offsets, -1).tolist()))


def wrong_lean_norm(monkeypatch, epsilon=0.1):
    monkeypatch.setattr(layers, "norm_formula", lambda module: norm_formula(module) and NormFormula(epsilon, 0.0))


def crash_on_rank_one(monkeypatch):
    def crash(*_, **__):
        raise ValueError("only on this rank")

    monkeypatch.setattr(probe, "CRASH_TIMEOUT", timedelta(seconds=4))
    if os.environ["SLURM_PROCID"] == "1":
        monkeypatch.setattr(NormFormula, "__call__", _in_training_only(crash, NormFormula.__call__))


def _in_training_only(faulty, sound):
    """The lean norm is also called on a probe, with no gradient, when it is recognised."""
    return lambda self, inputs, *args, **kwargs: (faulty if inputs.requires_grad else sound)(
        self, inputs, *args, **kwargs
    )


# Each fault, with the words that have to name it.
BATCH_FAULTS = {
    no_boundaries: "no boundaries",
    boundary_off_by_one: "off by 1",
    positions_not_reset: "positions are not reset",
    label_across_a_boundary: "a label across a boundary",
}
KERNEL_FAULTS = {kernel_ignores_boundaries: "samples see each other", kernel_off_by_one: "samples see each other"}
