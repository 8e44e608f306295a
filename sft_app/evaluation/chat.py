"""A conversation with saved models, prompted as a server would prompt the export."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TextStreamer

from sft_app.config import Config
from sft_app.data.chat.chat_format import load_chat_format
from sft_app.data.chat.serving import has_system_prompt
from sft_app.data.chat.template import USE_CHATML
from sft_app.data.chat.tokenizer import generation_stop_ids
from sft_app.data.conversation import IMAGE, BadRow, Conversation, Message
from sft_app.data.images.files import ImageFile
from sft_app.data.images.finding import ImageFinder
from sft_app.data.sources.files import cache_folder, system_prompt
from sft_app.errors import InputError
from sft_app.evaluation.answers import text_of
from sft_app.model.generate import Sampler, generate_alone, prompt_images
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.traits import setting
from sft_app.model.weights.saved_model import SavedModel
from sft_app.model.weights.trainable import Vocabulary


class Chat:
    """Keeps a separate history for each model. `typed` holds the keys that were given on the command line."""

    def __init__(
        self, config: Config, saved: Mapping[str, SavedModel], typed: Collection[str], device: torch.device
    ) -> None:
        self._options, tuned = config.chat, [*saved.values()][-1]
        labels = {"tuned": [*saved][-1:], "base": ["base"], "both": ["base", "tuned"]}[config.chat.model]
        if not saved.keys() >= {*labels}:
            raise InputError(f"chat.model={config.chat.model} needs a run, which knows its base. Set run_dir.")
        # The export's tokenizer has the run's template and tokens.
        options = replace(tuned.options, adapter=str(tuned.adapter) if tuned.adapter else None, add_tokens=[])
        keeps_template = "model.chat_template" in typed or "base" not in saved
        self._format = load_chat_format(options if keeps_template else replace(options, chat_template=None))
        if not self._format.renderers:
            raise InputError(f"{config.model.name} has no chat template. Set {USE_CHATML}.")
        self._template = self._format.renderers["default"].template
        self._stop_ids = (generation_stop_ids(options) if "base" in saved else ()) or self._format.stop_ids
        sends_system = "data.system" in typed or not has_system_prompt(self._template.source)
        system = system_prompt(config.data.default_source(), "data", []) if sends_system else None
        self._opening = [Message("system", system)] if system else []
        dtype = compute_dtype(resolve_precision(config.trainer.precision, device.type))
        vocabularies = {"base": Vocabulary(len(self._format.tokenizer))}
        self._models = {
            label: saved[label].load(vocabularies.get(label, Vocabulary()), dtype, device) for label in labels
        }
        self._rng = np.random.default_rng(config.seed)
        self._finder = ImageFinder(str(Path.cwd()), cache_folder(config.data))
        self.reset()

    @property
    def labels(self) -> list[str]:
        return list(self._models)

    def reset(self) -> None:
        self._histories = {label: list(self._opening) for label in self._models}

    def find_image(self, source: str) -> ImageFile:
        """From a path or a URL."""
        if not self._format.processor.loaded:
            raise InputError("This model takes no images.")
        try:
            file = self._finder.find(os.path.expanduser(source.strip("'\"")))  # noqa: PTH111 (Path would mangle a URL)
            self._format.processor.expansion(file)
        except BadRow as error:
            raise InputError(f"That cannot be shown to the model: {error}.") from None
        return file

    def answer(self, label: str, question: str, show: Callable[[str], None], images: Sequence[ImageFile] = ()) -> bool:
        """Streams the answer to `show`. Returns whether it ended with a stop token."""
        model, tokenizer, options = self._models[label], self._format.tokenizer, self._options
        messages = [*self._histories[label], Message("user", IMAGE * len(images) + question, images=tuple(images))]
        processor, files = self._format.processor, Conversation(messages).images
        try:
            text = self._template.probe(messages, prompt=True)
            if files and text.count(processor.mark) != len(files):
                raise BadRow(f"its text spells {processor.mark}, which stands for an image")
        except BadRow as error:
            raise InputError(f"This chat cannot go on: {error}") from None
        prompt = tokenizer.encode(processor.expanded(text, files) if files else text, add_special_tokens=False)
        context = setting(model.config.get_text_config(), "max_position_embeddings", default=0)
        limit = min(options.max_new_tokens, context - len(prompt)) if context > 0 else options.max_new_tokens
        if limit < 1:
            raise InputError(f"This chat is past the model's context of {context:,} tokens. Type /reset to start anew.")
        sampler = Sampler(options.temperature, 1.0, self._rng) if options.temperature else None
        streamer = _Streamer(tokenizer, self._stop_ids, show)
        inputs = prompt_images(model, processor, prompt, files)
        tokens = generate_alone(model, prompt, limit, sampler, self._stop_ids, streamer, inputs)
        has_stopped = tokens[-1] in self._stop_ids
        answer = text_of(tokenizer, tokens[:-1] if has_stopped else tokens)
        self._histories[label] = [*messages, Message("assistant", answer)]
        return has_stopped


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._stop_ids, self._show = stop_ids, show

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value) not in self._stop_ids:
            super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)
