"""Questions on one image share it. Different images never do."""

import numpy as np

from sft_app.data.images.files import ImageFile, PlacedImage
from sft_app.packing.assemble import pack_samples
from sft_app.packing.step import Sample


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


def test_questions_on_one_image_meet_in_a_step(image_run, image_file):
    run = image_run("llava", "batch.tokens_per_step=160", "trainer.max_steps=null", "trainer.epochs=1")
    assert run.train("verify.at_start=false", "export.check=false") == 0
    steps = [set(line["samples"]["id"]) for line in run.lines("samples.jsonl")]
    for first in (2, 8):
        assert any({f"data:{first + number}" for number in range(3)} <= step for step in steps)
