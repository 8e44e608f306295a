"""Asks a saved model for a sample's last answer, and compares what it writes with the answer in the data."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sft_app.config.model import ModelConfig
from sft_app.data.corpus import Corpus
from sft_app.data.images.files import PlacedImage
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError
from sft_app.evaluation.generate import generate
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.trainable import Vocabulary, start_added_tokens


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


@dataclass(frozen=True)
class SavedModel:
    options: ModelConfig
    adapter: Path | None = None

    @classmethod
    def find(cls, options: ModelConfig) -> "SavedModel":
        """`options.name` is a model, or a folder with a LoRA adapter whose config names its base model."""
        path = Path(options.name) / "adapter_config.json"
        if not path.is_file():
            return cls(options)
        try:
            settings = json.loads(path.read_text(encoding="utf-8"))
            base = replace(options, name=settings["base_model_name_or_path"], revision=settings.get("revision"))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} does not name a base model ({error}). Export the adapter again.") from error
        return cls(base, path.parent)

    def load(self, vocabulary: Vocabulary, dtype: torch.dtype, device: torch.device) -> Any:
        adapter = SavedAdapter(self.adapter) if self.adapter else None
        size = max(vocabulary.size, adapter.vocabulary_size if adapter else 0)

        def adapt(model: Any) -> None:
            start_added_tokens(model, vocabulary.pieces if self.options.add_tokens else {})
            if adapter:
                adapter.attach(model)

        model: Any = load_model(self.options, dtype=dtype, vocab_size=size, adapt=adapt)
        return model.to(device).eval()


def before_and_after(base: ModelConfig, export_dir: Path) -> dict[str, SavedModel]:
    is_adapter = (export_dir / "adapter_config.json").is_file()
    full_model = SavedModel(
        replace(base, name=str(export_dir), revision=None, quantize=None, add_tokens=[], config={}, adapter=None)
    )
    return {
        "base": SavedModel(base, Path(base.adapter) if base.adapter else None),
        "tuned": SavedModel(base, export_dir) if is_adapter else full_model,
    }


def draw(corpus: Corpus, count: int | None, seed: int) -> list[int]:
    """The indices of a seeded random sample, in file order. Files are often sorted, so their first rows are biased."""
    return sorted(np.random.default_rng(seed).permutation(len(corpus))[:count].tolist())


def questions_in(
    corpus: Corpus, indices: Sequence[int], stop_ids: Collection[int], *, earlier: bool = False
) -> list[Question]:
    """A question for each sample's last answer, or for each of its `earlier` ones. Raw text gives no question."""
    questions = []
    for index in indices:
        tokens, mask = corpus.tokens(index).tolist(), corpus.loss_mask(index)
        runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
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
