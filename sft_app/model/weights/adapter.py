"""Saved LoRA adapters: running one, and going on from one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sft_app.config.compose.adapter import adapter_settings
from sft_app.config.model import LoraConfig
from sft_app.errors import InputError
from sft_app.model.traits import is_fused_experts
from sft_app.model.weights.bnb import import_bitsandbytes
from sft_app.model.weights.pickles import require_plain_pickles


def attach_adapter(model: Any, folder: Path) -> None:
    """In place, as a user of peft would."""
    from peft import PeftModel  # slow to import

    import_bitsandbytes()
    require_plain_pickles(folder, "adapter_model.bin", "adapter_model.safetensors")
    PeftModel.from_pretrained(model, str(folder), torch_device="cpu")


class SavedAdapter:
    def __init__(self, folder: str) -> None:
        from peft import load_peft_weights

        self.folder, settings = Path(folder).expanduser(), adapter_settings(folder)
        require_plain_pickles(self.folder, "adapter_model.bin", "adapter_model.safetensors")
        try:
            self.weights: dict[str, torch.Tensor] = load_peft_weights(str(self.folder), device="cpu")
        except Exception as error:  # peft, safetensors and pickle share no narrower base
            raise InputError(f"The adapter's weights in {folder} cannot be read: {error}") from error
        self.names = [name.removeprefix("base_model.model.") for name in self.weights]
        rows = settings.get("trainable_token_indices") or []
        self.token_ids: list[int] = list(next(iter(rows.values())) if isinstance(rows, dict) else rows)

    def options_for(self, model: Any, options: LoraConfig) -> LoraConfig:
        """Its weights say which layers it is on, whatever pattern first chose them."""
        layers = {match[1] for name in self.names if (match := re.match(r"(.*?)(\.base_layer)*\.lora_", name))}
        modules = dict(model.named_modules())
        experts = {name for name in layers if name in modules and is_fused_experts(modules[name])}
        fused = ["gate_proj", "up_proj", "down_proj"] * bool(experts)
        return replace(options, target_modules=[*sorted(layers - experts), *fused])

    def load_into(self, adapted: Any) -> None:
        from peft import set_peft_model_state_dict

        try:
            result: Any = set_peft_model_state_dict(adapted, self.weights)
        except (RuntimeError, KeyError) as error:
            raise InputError(f"The adapter in {self.folder} does not fit its base model: {error}") from error
        if odd := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
            raise InputError(f"The adapter in {self.folder} does not fit its base model at {odd[0]}. Merge it first.")
