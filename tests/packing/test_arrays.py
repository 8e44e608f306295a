from dataclasses import replace

import numpy as np
import pytest

from sft_app.packing.arrays import PackError, validate_pack
from sft_app.packing.assemble import pack_samples

SAMPLES = [("a:1", [11, 12, 13, 14], [0, 0, 1, 1]), ("a:2", [21, 22, 23], [1, 1, 1])]
SHARERS = [("a:1", [1, 2, 3, 4], [0, 1, 1, 1]), ("a:2", [1, 2, 5], [0, 1, 1]), ("a:3", [6, 7], [0, 1])]


def changed(arrays, **values):
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = np.array(value, dtype=getattr(arrays, name).dtype)
    return replace(arrays, **values)


def test_a_pack_keeps_the_three_boundaries():
    arrays = pack_samples(SAMPLES)
    assert arrays.cu_seqlens.tolist() == [0, 4, 7]
    assert arrays.position_ids.tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert arrays.labels.tolist() == [-100, -100, 13, 14, -100, 22, 23]
    assert arrays.target_positions.tolist() == [1, 2, 4, 5]
    assert arrays.target_samples.tolist() == [0, 0, 1, 1]
    assert (arrays.max_seqlen, arrays.rows, arrays.parents.tolist()) == (4, 1, [-1, -1])


def test_padding_is_a_segment_of_no_sample():
    arrays = pack_samples(SAMPLES[::-1], padded=True, pad_id=9)
    assert arrays.input_ids.reshape(arrays.rows, -1).tolist() == [[21, 22, 23, 9], [11, 12, 13, 14]]
    assert (arrays.cu_seqlens.tolist(), arrays.sample_segments.tolist()) == ([0, 3, 4, 8], [0, 2])
    assert arrays.labels[3] == -100


def test_a_filler_has_tokens_but_no_target():
    arrays = pack_samples([], pad_id=9)
    assert (arrays.input_ids.tolist(), arrays.sample_ids, len(arrays.target_ids)) == ([9, 9], (), 0)


def test_a_shared_position_has_one_target_for_each_sample():
    arrays = pack_samples(SHARERS, share_prefixes=True, min_run=2)
    assert (arrays.input_ids.tolist(), arrays.parents.tolist()) == ([1, 2, 3, 4, 5, 6, 7], [-1, 0, 0, -1])
    assert arrays.position_ids.tolist() == [0, 1, 2, 3, 2, 0, 1]
    assert arrays.target_positions.tolist() == [0, 1, 2, 0, 1, 5]
    assert arrays.target_ids.tolist() == [2, 3, 4, 2, 5, 7]


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"labels": [-100] * 6}, "one length"),
        ({"cu_seqlens": np.array([0, 4, 7], dtype=np.int64)}, "int32"),
        ({"cu_seqlens": [1, 4, 7]}, "start at 0"),
        ({"cu_seqlens": [0, 4, 4, 7]}, "rise strictly"),
        ({"cu_seqlens": [0, 4, 6]}, "end at the length"),
        ({"max_seqlen": 3}, "longest segment"),
        ({"rows": 2}, "one width"),
        ({"parents": [-1]}, "one entry for each segment"),
        ({"parents": [1, -1]}, "depth-first"),
        ({"sample_segments": [0, 2]}, "one segment for each sample"),
        ({"position_ids": [0, 1, 2, 3, 4, 5, 6]}, "count from 0"),
        ({"cu_seqlens": [0, 3, 7]}, "count from 0"),
        ({"target_ids": [13, 14, 22]}, "target arrays"),
        ({"target_positions": [1, 2, 4, 7]}, "lie in the micro-batch"),
        ({"target_samples": [0, 0, 1, 2]}, "belong to a sample"),
        ({"target_positions": [1, 2], "target_ids": [13, 14], "target_samples": [0, 0]}, "a:2 has no target"),
        ({"target_positions": [1, 3, 4, 5], "target_ids": [13, 21, 22, 23]}, "a:1 lies across a boundary"),
        ({"target_samples": [0, 1, 1, 1]}, "a:2 lies across a boundary"),
        ({"target_positions": [1, 1, 4, 5], "target_ids": [13, 13, 22, 23]}, "counted twice"),
        ({"target_positions": [0, 2, 4, 5], "target_ids": [12, 14, 22, 23]}, "in its prompt"),
        ({"target_ids": [13, 14, 22, 24]}, "not its next token"),
        ({"labels": [-100, -100, 13, 14, 21, 22, 23]}, "first token"),
        ({"labels": [-100, 12, 13, 14, -100, 22, 23]}, "every label must have a target"),
        ({"labels": [-100, -100, 14, 14, -100, 22, 23]}, "unshifted"),
    ],
)
def test_each_broken_invariant_is_named(fault, named):
    with pytest.raises(PackError, match=named):
        validate_pack(changed(pack_samples(SAMPLES), **fault))


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"position_ids": [0, 1, 0, 1, 0, 0, 1]}, "count from 0"),
        ({"parents": [-1, 0, -1, 0]}, "depth-first"),
        ({"target_positions": [0, 1, 2, 0, 3, 5]}, "a:2 lies across a boundary"),
        ({"target_ids": [2, 3, 4, 2, 3, 7]}, "not its next token"),
    ],
)
def test_broken_sharing_is_named(fault, named):
    with pytest.raises(PackError, match=named):
        validate_pack(changed(pack_samples(SHARERS, share_prefixes=True, min_run=2), **fault))


def test_only_a_cut_piece_may_lack_a_target():
    bare = changed(
        pack_samples(SAMPLES),
        labels=[-100, -100, 13, 14, -100, -100, -100],
        target_positions=[1, 2],
        target_ids=[13, 14],
        target_samples=[0, 0],
    )
    validate_pack(replace(bare, cut_samples=(1,)))
    with pytest.raises(PackError, match="a:2 has no target"):
        validate_pack(replace(bare, cut_samples=(0,)))
