"""Asks a saved model for a sample's last answer, and compares what it writes with the answer in the data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sft_app.data.corpus import Corpus
from sft_app.data.images.files import PlacedImage
from sft_app.data.prepare import PreparedData
from sft_app.model.generate import generate


@dataclass(frozen=True)
class Question:
    id: str
    domain: str
    prompt: list[int]
    reference: list[int]  # without the stop token
    images: tuple[PlacedImage, ...] = ()  # those of the prompt


@dataclass(frozen=True)
class Answer:
    text: str
    stopped: bool
    exact: bool


def draw(corpus: Corpus, count: int | None, seed: int) -> list[int]:
    """The indices of a seeded random sample, in file order. Files are often sorted, so their first rows are biased."""
    return sorted(np.random.default_rng(seed).permutation(len(corpus))[:count].tolist())


def answer_spans(corpus: Corpus, index: int) -> list[list[int]]:
    """The start and end of each run of a sample's supervised tokens."""
    edges = np.flatnonzero(np.diff(corpus.loss_mask(index), prepend=False, append=False))
    return [[int(start), int(end)] for start, end in edges.reshape(-1, 2)]


def questions_in(
    corpus: Corpus, indices: Sequence[int], stop_ids: Collection[int], *, earlier: bool = False
) -> list[Question]:
    """A question for each sample's last answer, or for each of its `earlier` ones. Raw text gives no question."""
    questions = []
    for index in indices:
        tokens, runs = corpus.tokens(index).tolist(), answer_spans(corpus, index)
        for number, (start, end) in enumerate(runs[:-1] if earlier else runs[-1:], 1):
            if start > 1:
                reference = tokens[start : end - (tokens[end - 1] in stop_ids)]
                name = corpus.sample_id(index) + f"#{number}" * earlier
                domain = corpus.domains[corpus.domain_ids[index]]
                images = tuple(image for image in corpus.images(index) if image.end <= start)
                questions.append(Question(name, domain, tokens[:start], reference, images))
    return questions


def text_of(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def prompt_text(tokenizer: Any, question: Question) -> str:
    """With a short mark for each image's tokens."""
    edges = [0, *(edge for image in question.images for edge in image[:2]), len(question.prompt)]
    pieces = zip(edges[::2], edges[1::2], strict=True)
    return "<image>".join(text_of(tokenizer, question.prompt[start:end]) for start, end in pieces)


def ask(model: Any, questions: Sequence[Question], data: PreparedData, **options: Any) -> list[Answer]:
    """Generates an answer to each question. `options` are passed to `generate`."""
    prompts, images = [one.prompt for one in questions], [[image.file for image in one.images] for one in questions]
    generations = generate(model, prompts, stop_ids=data.stop_ids, images=images, processor=data.processor, **options)
    answers = []
    for question, generation in zip(questions, generations, strict=True):
        text = text_of(data.tokenizer, generation.tokens)
        # An answer that was cut off might have gone on to say anything.
        exact = generation.stopped and text.strip() == text_of(data.tokenizer, question.reference).strip()
        answers.append(Answer(text, generation.stopped, exact))
    return answers
