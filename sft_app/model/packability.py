"""Why a model cannot be packed, as far as its config and its modules tell. Needs no weights."""

import re
from typing import Any

from transformers import PreTrainedModel

from sft_app.internals.transformers import is_stateful, uses_attention_interface
from sft_app.model.forward_path import MODES
from sft_app.model.mixers.finding import find_mixers
from sft_app.model.traits import rope_variants, setting

_STATEFUL_LAYER = re.compile("linear|mamba|conv|recurrent")


def ruled_out_modes(model: Any, *, longest: int, pack_length: int) -> dict[str, str]:
    """Each mode that is known to be wrong for this model, with the reason. These are ruled out without a probe."""
    reason = obstacle_in_modules(model)
    by_length = obstacles_at_length(model.config.get_text_config(), longest, pack_length)
    return by_length | ({"packed": reason} if reason else {})


def first_open_mode(ruled_out: dict[str, str]) -> str:
    return next(mode for mode in MODES if mode not in ruled_out)


def obstacle_in_modules(model: Any) -> str | None:
    kinds = " ".join(map(str, getattr(model.config.get_text_config(), "layer_types", None) or []))
    mixers = find_mixers(model)
    if not mixers and (_STATEFUL_LAYER.search(kinds) or is_stateful(model)):
        return "it has recurrent layers of an unknown kind, which carry one sample's state into the next"
    # Any part will do: a multimodal model's outer class may lack the interface that its text model has.
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    attends = not mixers or any("Attention" in type(part).__name__ for part in model.modules())
    if attends and not any(map(uses_attention_interface, parts)):
        return "its layers do not use the attention interface of transformers"
    if any(
        "position" in name and getattr(module, "padding_idx", None) is not None
        for name, module in model.named_modules()
    ):
        return "its positions do not count from 0"
    return None


def obstacles_at_length(config: Any, longest: int, pack_length: int) -> dict[str, str]:
    """The modes that go wrong only on long inputs, where a short probe cannot see it, each with the reason."""
    ruled_out: dict[str, str] = {}
    for rope in rope_variants(config):
        if rope.get("rope_type") == "longrope":
            limit = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            if longest > limit:
                reason = f"LongRoPE changes for a whole batch once one sample is over {limit} tokens"
                ruled_out |= {"packed": reason, "rows": reason}
    chunk = setting(config, "attention_chunk_size")
    if chunk and longest > chunk:
        ruled_out["packed"] = f"it attends in chunks of {chunk} tokens, and a sample has {longest}"
    if setting(config, "attn_temperature_tuning") and pack_length >= config.floor_scale:
        ruled_out["packed"] = f"it scales attention by a token's place in the row from {config.floor_scale} tokens on"
    return ruled_out
