"""Checks that an export, with the processor in its folder, sees an image as the trained model did."""

import base64
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoProcessor

from sft_app.config.model import ModelConfig
from sft_app.data.images.files import decode
from sft_app.export.loss_check import check_losses
from sft_app.export.tensor_check import Mismatch


def check_images(
    folder: Path, model: Any, options: ModelConfig, stored_as: torch.dtype, saved_losses: dict[str, Any]
) -> str:
    """Returns the end of a summary, or raises Mismatch."""
    sample = saved_losses["with_images"]
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    images = [decode(base64.b64decode(content)) for content in sample["images"]]
    text = " ".join([sample["mark"]] * len(images))
    inputs = dict(processor(text=[text] * 2, images=[images] * 2, add_special_tokens=False, return_tensors="pt"))
    written, trained = inputs.pop("input_ids")[0].numpy(), np.concatenate(sample["image_ids"])
    special = np.intersect1d(trained, list(processor.tokenizer.added_tokens_decoder))
    if not np.array_equal(written[np.isin(written, special)], trained[np.isin(trained, special)]):
        raise Mismatch("its processor gives an image other tokens than those that were trained")
    inputs.pop("attention_mask", None)
    for name in [name for name in inputs if name.endswith("type_ids")]:
        types = inputs.pop(name)[0].numpy()
        if name in inspect.signature(model.forward).parameters:
            inputs[name] = torch.from_numpy(np.isin([sample["ids"]] * 2, written[types != 0]) * types.max())
    inputs["logits_to_keep"] = len(sample["losses"]) + 1
    only_this = saved_losses | {"samples": [sample], "losses_before": None}
    closeness = check_losses(model, stored_as, only_this, [], **inputs)
    return f"on a sample with an image, read by its own processor {closeness}"
