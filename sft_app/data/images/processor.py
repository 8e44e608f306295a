"""The model's own processor. It does all resizing, and says which tokens stand for an image."""

import inspect
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from PIL import Image

from sft_app.config.model import ModelConfig
from sft_app.data.conversation import BadRow
from sft_app.data.hashing import digest
from sft_app.data.images.files import ImageFile, PlacedImage, open_image
from sft_app.errors import InputError
from sft_app.hub.models import model_folder

PROCESSOR_FILES = "*processor_config.json"
_CACHED_SIZES, _DECODING_THREADS = 4096, 4


class Expansion(NamedTuple):
    """What the processor writes in place of one image's mark."""

    text: str
    ids: list[int]  # from its first special token to its last, which no text around them can change
    pixel_values: int  # how many numbers the tower gets


class ModelInputs(NamedTuple):
    per_token: dict[str, Any]  # NumPy arrays of shape (tokens,), such as the tokens' types
    per_image: dict[str, Any]  # tensors


def processor_folder(model: ModelConfig) -> Path:
    """An adapter that brings a processor was trained with that one."""
    adapter = Path(model.adapter).expanduser() if model.adapter else None
    return adapter if adapter and any(adapter.glob(PROCESSOR_FILES)) else model_folder(model)


def load_processor(folder: Path, model: ModelConfig, **arguments: Any) -> Any:
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=model.trust_remote_code, **arguments)
    except Exception as error:  # each family's processor fails in its own ways
        cause = " ".join(str(error).split())[:300]
        fix = "Install the `vision` extra, which is torchvision." if "torchvision" in cause.lower() else ""
        raise InputError(f"The processor of {model.name} could not be loaded: {cause}\n{fix}".strip()) from error


def split_arguments(processor: Any, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the processor itself, and those of its image processor. transformers would ignore any other."""
    parts = {*processor.get_attributes(), "chat_template", "args", "kwargs"}
    outer = inspect.signature(type(processor)).parameters.keys() - parts
    inner = processor.image_processor.valid_kwargs.__annotations__.keys()
    for key in arguments.keys() - outer - inner:
        known = ", ".join(sorted(outer | inner))
        raise InputError(f"model.processor_args.{key} is not an argument of this model's processor. It has: {known}.")
    return {key: arguments[key] for key in arguments if key in outer}, {
        key: arguments[key] for key in arguments if key in inner
    }


class Processor:
    """Loads on first use, so that a run with no image needs none. `tokenizer` is the run's, with its template."""

    def __init__(self, model: ModelConfig, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._expansions = lru_cache(_CACHED_SIZES)(self._expand)

    @cached_property
    def _files(self) -> list[Path]:
        return sorted(processor_folder(self._model).glob(PROCESSOR_FILES))

    @property
    def exists(self) -> bool:
        """Whether the model has a processor's files. Unlike `loaded`, this is quick."""
        return bool(self._files)

    @property
    def fingerprint(self) -> str:
        return digest([json.loads(path.read_bytes()) for path in self._files], self._model.processor_args)

    @cached_property
    def loaded(self) -> Any:
        """The processor of transformers, or None if the model takes no images."""
        if not self._files:
            return None
        folder, arguments = self._files[0].parent, self._model.processor_args
        published = load_processor(folder, self._model)
        if not hasattr(published, "image_processor"):
            return None
        split_arguments(published, arguments)
        return load_processor(folder, self._model, **arguments) if arguments else published

    @cached_property
    def mark(self) -> str:
        """The token that the chat template writes for an image, and that the processor expands."""
        chat, text = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Qzx"}]}], ""
        with suppress(TemplateError, TypeError, ValueError):
            text = self._tokenizer.apply_chat_template(chat, tokenize=False)
        for name in ("image_token", "boi_token"):
            if (token := getattr(self.loaded, name, None)) and str(token) in text:
                return str(token)
        raise InputError(
            f"The chat template {self._model.chat_template or f'of {self._model.name}'} has no place for an image. "
            f"Use one that writes {getattr(self.loaded, 'image_token', 'the image token')} for a part of type image."
        )

    def expansion(self, file: ImageFile) -> Expansion:
        """A blank image of the same size gives the same tokens, so the file is not read."""
        return self._expansions(file.width, file.height)

    def expanded(self, text: str, files: Sequence[ImageFile]) -> str:
        first, *others = text.split(self.mark)
        return first + "".join(self.expansion(file).text + rest for file, rest in zip(files, others, strict=True))

    def collapsed(self, text: str, files: Sequence[ImageFile]) -> str:
        """The inverse of `expanded`."""
        pieces = []
        for file in files:
            before, _, text = text.partition(self.expansion(file).text)
            pieces.append(before)
        return self.mark.join([*pieces, text])

    def require_same_expansion(self, text: str, files: Sequence[ImageFile]) -> None:
        """A processor that also changes the text around an image would prompt a server unlike the training."""
        blanks = [Image.new("RGB", (file.width, file.height)) for file in files]
        served = self._call([text], [blanks])["input_ids"][0]
        if served.tolist() != self.loaded.tokenizer.encode(
            self.expanded(text, files), add_special_tokens=False, padding=True
        ):
            if len(files) > 1:
                raise BadRow("this model's processor treats several images in a chat unlike each alone; keep one")
            raise InputError(
                f"The processor of {self._model.name} does more to a chat than put tokens in each image's place, "
                "so this model cannot be trained on images. Set model.name to another."
            )

    def place(self, ids: list[int], files: Sequence[ImageFile]) -> list[PlacedImage]:
        """Finds the first of `files` in a sample, for as many as it has."""
        placed, end = [], 0
        for file in files:
            _, wanted, pixel_values = self.expansion(file)
            starts = (at for at in range(end, len(ids)) if ids[at] == wanted[0])
            if (start := next((at for at in starts if ids[at : at + len(wanted)] == wanted), None)) is None:
                break
            placed.append(PlacedImage(start, end := start + len(wanted), file, pixel_values))
        return placed

    def inputs(self, ids: Any, files: Sequence[ImageFile]) -> ModelInputs:
        """The model's further arguments for the tokens `ids`, which hold these images in this order."""
        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            images = list(pool.map(open_image, files))
        found = dict(self._call([self.mark] * len(files), [[image] for image in images]))  # each as in `expansion`
        written, per_token = found.pop("input_ids").numpy(), {}
        found.pop("attention_mask", None)
        for name in [name for name in found if name.endswith("type_ids")]:
            types = found.pop(name).numpy()
            per_token[name] = np.isin(ids, written[types != 0]) * types.max()
        return ModelInputs(per_token, found)

    def _call(self, texts: list[str], images: list[list[Image.Image]]) -> Any:
        # Always padded, since a tokenizer cannot change that setting while another thread uses it.
        return self.loaded(text=texts, images=images, add_special_tokens=False, padding=True, return_tensors="pt")

    def _expand(self, width: int, height: int) -> Expansion:
        mark = self.mark
        try:
            found = self._call([mark], [[Image.new("RGB", (width, height))]])
        except Exception as error:  # such as for an aspect ratio that the family does not take
            cause = " ".join(str(error).split())[:200]
            raise BadRow(f"the model's processor refuses an image of {width} × {height} pixels: {cause}") from None
        tokenizer, ids = self.loaded.tokenizer, found["input_ids"][0].tolist()
        special = np.flatnonzero(np.isin(ids, list(tokenizer.added_tokens_decoder)))
        text = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        pixel_values = sum(value.numel() for name, value in found.items() if name == "pixel_values")
        return Expansion(text, ids[special[0] : special[-1] + 1], pixel_values)
