"""Questions on one image meet in a step and share it. Different images never do."""

import numpy as np
import pytest

from sft_app.data.images.files import ImageFile, PlacedImage
from sft_app.packing.assemble import pack_samples
from sft_app.packing.mix import Weights
from sft_app.packing.plan import PlanOptions, make_plan
from sft_app.packing.step import Sample
from tests.packing.corpora import FakeCorpus


def sample(image, question):
    tokens = np.array([1] * 10 + [9] * 20 + [question] * 4)
    placed = PlacedImage(10, 30, ImageFile(image, image, 8, 8))
    return Sample(f"{image}:{question}", tokens, np.arange(34) > 31, (placed,))


def test_only_equal_images_are_shared():
    samples = [sample("a", 2), sample("b", 2), sample("a", 3), sample("b", 2)]
    pack = pack_samples(samples, share_prefixes=True)
    assert len(pack.input_ids) == 10 + 2 * 20 + 3 * 4
    for index, wanted in enumerate(samples):
        places = pack.sample_positions(index)
        assert [image.file for image in pack.images if image.start in places] == [wanted.images[0].file]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_bundle_is_in_one_step_and_no_step_is_too_large(seed, is_mixed):
    rng = np.random.default_rng(seed)
    prefixes = rng.integers(0, 150, 400).astype(np.uint64)
    prefixes[:60] = 1  # more than a step holds
    prefixes[60:100] = 0
    lengths, sources = rng.integers(20, 60, 400).astype(np.int32), (prefixes % 2).astype(np.int32)
    corpus = FakeCorpus(lengths, source_ids=sources)
    options = PlanOptions(seed, 128, 768, weights=Weights({"a": 3, "b": 1}) if is_mixed else None)
    plan = make_plan(corpus, options, max_tokens=8 * int(lengths.sum()), prefixes=prefixes)
    steps = plan.spread_steps(plan.total_steps)
    for step in steps:
        assert step.lengths.sum() <= 768
        assert step.lengths.tolist() == lengths[step.samples].tolist()
        for prefix in set(prefixes[step.samples].tolist()) - {0, 1}:
            assert set(np.flatnonzero(prefixes == prefix)) <= set(step.samples)
    if is_mixed:
        assert plan.mix[0].planned_share == pytest.approx(0.75, abs=0.01)
    else:
        assert set(np.bincount(np.concatenate([step.samples for step in steps]))) == {8}
