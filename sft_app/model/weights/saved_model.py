"""A model on disk or on the Hub, to be loaded whole on one device for inference."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.loading import load_model
from sft_app.model.weights.trainable import Vocabulary, start_added_tokens

_USABLE_MEMORY = 0.85  # the rest is for keys, values and activations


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

    @classmethod
    def base(cls, options: ModelConfig) -> "SavedModel":
        """The model that a run with these options starts from."""
        return cls(options, Path(options.adapter) if options.adapter else None)

    def lack_of_room(self, dtype: torch.dtype, device: torch.device) -> str | None:
        """Says so if the weights do not fit on this GPU. It loads none."""
        if device.type != "cuda":
            return None
        torch.cuda.empty_cache()
        needed = sum(weight.nbytes for weight in load_model(self.options, dtype=dtype, empty=True).parameters())
        if needed <= _USABLE_MEMORY * (free := torch.cuda.mem_get_info(device)[0]):
            return None
        return f"the model needs {needed / 2**30:.0f} GiB on one GPU, and {free / 2**30:.0f} GiB are free"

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
        "base": SavedModel.base(base),
        "tuned": SavedModel(base, export_dir) if is_adapter else full_model,
    }
