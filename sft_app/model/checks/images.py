"""The samples with which a forward path is tried on the user's own images."""

import numpy as np

from sft_app.data.corpus import Corpus
from sft_app.data.spacing import evenly_spaced
from sft_app.packing.step import Sample

_SURVEYED, _TAIL = 64, 12


def image_samples(corpus: Corpus) -> list[Sample]:
    """Two samples with different images, one of text between them, and one that shares the first's image.

    Each ends a little after its images. They are the smallest of their kinds, since the reference model is slow.
    """
    if not corpus.has_images:
        return []
    having = np.flatnonzero(corpus.image_tokens)
    by_size = having[np.argsort(corpus.image_tokens[having], kind="stable")]
    spread = by_size[evenly_spaced(len(by_size), _SURVEYED)].tolist()
    first, *others = (_start_of(corpus, index) for index in spread)
    others = [other for other in others if other.images[0].file.hash != first.images[0].file.hash]
    second = max(others, key=lambda other: (len(other.images) > 1, _sizes(other) != _sizes(first)), default=None)

    words, end = corpus.text_tokens(spread[0]), first.images[-1].end
    text = Sample("probe:text", words[-_TAIL:], np.arange(len(words[-_TAIL:])) > 0)
    # The token after an image may close it, so the branch begins one later.
    tokens = np.concatenate([first.tokens[: end + 1], words[::-1][:_TAIL]])
    branch = Sample(f"{first.id} with another question", tokens, np.arange(len(tokens)) >= end, first.images)
    return [first, text, *filter(None, [second]), branch]


def _sizes(sample: Sample) -> list[int]:
    return [image.end - image.start for image in sample.images]


def _start_of(corpus: Corpus, index: int) -> Sample:
    images = tuple(corpus.images(index)[:2])
    later = [image.start for image in corpus.images(index)[2:]]
    tokens = corpus.tokens(index)[: min([images[-1].end + _TAIL, *later])]
    if len(tokens) == images[-1].end:  # the next image follows at once, and the sample needs a target
        tokens = np.concatenate([tokens, corpus.text_tokens(index)[-_TAIL:]])
    return Sample(corpus.sample_id(index), tokens, np.arange(len(tokens)) >= images[-1].end, images)
