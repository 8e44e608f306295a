"""What a corpus's images cost in tokens, and what a lower resolution would save."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from sft_app.config.model import ModelConfig
from sft_app.data.conversation import BadRow
from sft_app.data.images.processor import Processor
from sft_app.data.prepare import PreparedData
from sft_app.data.spacing import evenly_spaced
from sft_app.errors import InputError

_SURVEYED_SAMPLES, _SHOWN = 12, 3
_SMALLEST_AREA = 10_000  # a larger `longest_edge` is a count of pixels, as in Qwen


@dataclass(frozen=True)
class Resolution:
    """Figures for the whole corpus under other arguments of the processor, from a few of its samples."""

    override: str
    tokens: int
    tokens_saved: float  # the share of all tokens
    pixels_saved: float  # the share of the tower's input


@dataclass(frozen=True)
class ImageProfile:
    images: int
    samples: int  # with images
    tokens: int  # that stand for images
    token_share: float
    lower_resolutions: list[Resolution]


def profile_images(model: ModelConfig, data: PreparedData) -> ImageProfile | None:
    corpus, current = data.rendered, data.processor
    if current is None:
        return None
    having, tokens, total = np.flatnonzero(corpus.image_tokens), int(corpus.image_tokens.sum()), corpus.lengths.sum()
    surveyed = having[evenly_spaced(len(having), _SURVEYED_SAMPLES)]
    files = [image.file for index in surveyed.tolist() for image in corpus.images(index)[:2]]

    def cost(processor: Processor) -> Any:
        expansions = map(processor.expansion, files)
        return np.sum([(len(expansion.ids), expansion.pixel_values) for expansion in expansions], axis=0)

    def savings() -> Iterator[Resolution]:
        before, area = cost(current), max(file.width * file.height for file in files)
        for arguments in _lower_settings(current.loaded.image_processor, area):
            lowered = Processor(replace(model, processor_args=model.processor_args | arguments), data.tokenizer)
            try:
                token_share, pixel_share = (1 - cost(lowered) / before).tolist()
            except (BadRow, InputError):  # the family does not take that value
                continue
            if (saved := round(token_share * tokens)) > 0:
                words = (f"model.processor_args.{key}={_spelled(value)}" for key, value in arguments.items())
                yield Resolution(" ".join(words), int(total) - saved, saved / float(total), pixel_share)

    count = int(corpus.image_totals(None).sum())
    return ImageProfile(count, len(having), tokens, tokens / float(total), list(islice(savings(), _SHOWN)))


def _lower_settings(processor: Any, area: int) -> Iterator[dict[str, Any]]:
    """The arguments by which processors limit an image. `area` is the largest surveyed image's, in pixels."""
    size = dict(getattr(processor, "size", None) or {})
    if longest := size.get("longest_edge"):
        is_area = longest > _SMALLEST_AREA or "max_pixels" in processor.valid_kwargs.__annotations__
        for halvings in (1, 2):
            if is_area:
                pixels = min(longest, area) // 2**halvings
                yield {"min_pixels": min(pixels, size["shortest_edge"]), "max_pixels": pixels}
            else:
                yield {"size": size | {"longest_edge": longest // 2**halvings}}
    if most := getattr(processor, "max_soft_tokens", None):
        yield from ({"max_soft_tokens": most // share} for share in (2, 4))
    for switch in ("do_image_splitting", "do_pan_and_scan", "crop_to_patches"):
        if getattr(processor, switch, None):
            yield {switch: False}


def _spelled(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":")).replace('"', "")
    return f"'{text}'" if isinstance(value, dict) else text
