"""Batched generation that computes a common prefix once.

No row is ever padded. The rows of a batch move through the same positions together, and a row whose prompt is
longer than the others' is fed the rest of it while they generate. So each row sees the positions, window and cache
that it would see alone.
"""

import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature, GenerationConfig
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from sft_app.data.images.files import ImageFile
from sft_app.data.images.processor import Processor
from sft_app.model.vision import image_inputs

Tokens = Sequence[int]

# Prompts that start alike form a family, which shares one cached prefix: at least this many prompts, and tokens.
_FAMILY_SIZE = 4
_FAMILY_TOKENS = 64
# Each token by which a batch's prompts differ in length costs one more decoding step.
_LENGTH_SPREAD = 32
# Keys and values held by one batch, in tokens: long prompts get fewer rows.
_CACHED_TOKENS = 65_536


@dataclass(frozen=True)
class Generation:
    tokens: tuple[int, ...]  # without the stop token
    stopped: bool


@dataclass(frozen=True)
class Sampler:
    """Samples the tokens of one answer. It has a separate generator, so the batch and the device do not change them."""

    temperature: float
    top_p: float
    rng: np.random.Generator

    def __call__(self, logits: torch.Tensor) -> int:
        probabilities = (logits.double() / self.temperature).softmax(-1)
        if self.top_p < 1:
            ordered, order = probabilities.sort(descending=True)
            probabilities[order[ordered.cumsum(0) - ordered >= self.top_p]] = 0
        total = probabilities.cumsum(0)
        return min(int(torch.searchsorted(total, total[-1] * self.rng.random(), right=True)), len(total) - 1)


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[Tokens],
    *,
    stop_ids: Collection[int],
    max_new_tokens: int,
    batch_size: int,
    progress: Callable[[int], None] = lambda done: None,
    samplers: Sequence[Sampler | None] = (),
    images: Sequence[Sequence[ImageFile]] = (),
    processor: Processor | None = None,
) -> list[Generation]:
    """Returns what the unmodified model would write for each prompt alone: greedily, or with the prompt's sampler.

    `images` has those of each prompt. A prompt with images is not batched.
    """
    samplers, images = samplers or [None] * len(prompts), images or [()] * len(prompts)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limits = [
        min(max_new_tokens, context - len(prompt)) if context and len(prompt) < context else max_new_tokens
        for prompt in prompts
    ]
    written: dict[int, list[int]] = {}
    # Text comes first, since a model with positions on several axes keeps an offset from its last image.
    texts = [index for index, files in enumerate(images) if not files]
    if texts and can_batch(model, prompts[texts[0]]):
        for family in _families(prompts, texts):
            shared = _common_length([prompts[index] for index in family])
            prefix = _forward(model, [prompts[family[0]][:shared]], None)[1] if shared else None
            for batch in _batches(family, prompts, batch_size, max_new_tokens):
                suffixes = [prompts[index][shared:] for index in batch]
                per_row = [limits[index] for index in batch], [samplers[index] for index in batch]
                rows = _decode(model, copy.deepcopy(prefix), suffixes, *per_row, stop_ids)
                written.update(zip(batch, rows, strict=True))
                progress(len(written))
    for index, prompt in enumerate(prompts):
        if index not in written:
            inputs = prompt_images(model, processor, prompt, images[index])
            written[index] = generate_alone(model, prompt, limits[index], samplers[index], stop_ids, inputs=inputs)
            progress(len(written))
    return [
        Generation(tuple(tokens[:-1]), True) if tokens[-1] in stop_ids else Generation(tuple(tokens), False)
        for _, tokens in sorted(written.items())
    ]


@torch.no_grad()
def can_batch(model: Any, prompt: Tokens) -> bool:
    """Whether a cache of this model can be copied to several rows and continued, with no change in the logits."""
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", None))
    if "dynamic" in rope or "longrope" in rope:
        return False  # a prefix's keys depend on the length of the whole prompt, which a short probe cannot show
    tokens = (list(prompt) * 8)[:8]
    try:
        _, cache = _forward(model, [tokens[:4]], None)
        if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
            return False
        _select_rows(cache, [0, 0], model.device)
        continued, _ = _forward(model, [tokens[4:]] * 2, cache)
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
        return False
    whole, _ = _forward(model, [tokens] * 2, None)
    tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
    return bool((continued - whole).norm() <= tolerance * whole.norm())


def _forward(model: Any, rows: Sequence[Tokens], cache: Cache | None) -> tuple[torch.Tensor, Cache]:
    """The logits after each row's last token, and the cache that now holds the rows."""
    input_ids = torch.tensor(rows, device=model.device)
    # The name depends on the version of transformers.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(input_ids=input_ids, use_cache=True, logits_to_keep=1, **{name: cache})
    return output.logits[:, -1].float(), getattr(output, name)


def _select_rows(cache: Any, rows: Sequence[int], device: torch.device) -> None:
    cache.reorder_cache(torch.tensor(rows, device=device))


def _families(prompts: Sequence[Tokens], chosen: list[int]) -> list[list[int]]:
    openings = [tuple(prompts[index][:_FAMILY_TOKENS]) for index in chosen]
    sizes = Counter(openings)
    families: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, opening in zip(chosen, openings, strict=True):
        families[opening if sizes[opening] >= _FAMILY_SIZE else ()].append(index)
    return list(families.values())


def _common_length(prompts: Sequence[Tokens]) -> int:
    """The length of the prompts' common prefix. It leaves out each one's last token, whose logits start the answer."""
    longest = min(map(len, prompts)) - 1
    return next((at for at in range(longest) if any(prompt[at] != prompts[0][at] for prompt in prompts)), longest)


def _batches(family: list[int], prompts: Sequence[Tokens], size: int, max_new_tokens: int) -> Iterator[list[int]]:
    batch: list[int] = []
    for index in sorted(family, key=lambda index: len(prompts[index])):
        length = len(prompts[index])
        full = len(batch) == size or (len(batch) + 1) * (length + max_new_tokens) > _CACHED_TOKENS
        if batch and (full or length - len(prompts[batch[0]]) > _LENGTH_SPREAD):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _decode(
    model: Any,
    cache: Cache | None,
    prompts: Sequence[Tokens],
    limits: Sequence[int],
    samplers: Sequence[Sampler | None],
    stop_ids: Collection[int],
) -> list[list[int]]:
    if cache is not None:
        _select_rows(cache, [0] * len(prompts), model.device)
    written: list[list[int]] = [[] for _ in prompts]
    running = list(range(len(prompts)))
    position = min(map(len, prompts))
    inputs = [prompt[:position] for prompt in prompts]
    while True:
        logits, cache = _forward(model, inputs, cache)
        inputs, kept = [], []
        for slot, (row, choice) in enumerate(zip(running, logits.argmax(-1).tolist(), strict=True)):
            if position < len(prompts[row]):
                token = prompts[row][position]
            else:
                token = sample(logits[slot]) if (sample := samplers[row]) else choice
                written[row].append(token)
                if token in stop_ids or len(written[row]) == limits[row]:
                    continue
            inputs.append([token])
            kept.append(slot)
        if not kept:
            return written
        if len(kept) < len(running):
            _select_rows(cache, kept, model.device)
            running = [running[slot] for slot in kept]
        position += 1


def prompt_images(
    model: Any, processor: Processor | None, prompt: Tokens, files: Sequence[ImageFile]
) -> dict[str, torch.Tensor]:
    """The further `inputs` of `generate_alone` for a prompt with these images."""
    if not (files and processor):
        return {}
    per_token, per_batch = image_inputs(model, processor, np.array(prompt), files)
    inputs = {name: values[None] for name, values in per_token.items()} | per_batch
    return dict(BatchFeature(inputs).to(model.device, model.dtype))


def generate_alone(
    model: Any,
    prompt: Tokens,
    limit: int,
    sample: Sampler | None,
    stop_ids: Collection[int],
    streamer: Any = None,
    inputs: dict[str, torch.Tensor] | None = None,
) -> list[int]:
    """Generates for one prompt with transformers, and keeps the stop token. `streamer` is a transformers streamer."""

    def draw(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        assert sample
        return torch.nn.functional.one_hot(torch.tensor([sample(scores[0])]), scores.shape[1]).to(scores)

    input_ids = torch.tensor([prompt], device=model.device)
    # The model's generation settings would be merged into any that are passed, and may hold a repetition penalty.
    model_settings = model.generation_config
    model.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=limit, eos_token_id=list(stop_ids) or None, pad_token_id=0
    )
    try:
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            logits_processor=[draw] * bool(sample),
            streamer=streamer,
            **inputs or {},
        )
    finally:
        model.generation_config = model_settings
    return [int(token) for token in output[0, len(prompt) :]]
