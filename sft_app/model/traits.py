"""What a model's config says about it, whatever names its family uses."""

from typing import Any

# "packed": our attention, lean layers and head. "rows": the model's layers on right-padded rows, and our head.
# "single": one sample at a time, through the model's attention and head.
MODES = ("packed", "rows", "single")


class NotPackable(Exception):  # the message completes "the model cannot be packed: ..."
    """The model does something that the packed forward pass does not reproduce."""


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of `names` that is set. Of a value given per layer, the largest."""
    value: Any
    for name in names:
        if name in (getattr(config, "per_layer_attributes", None) or ()):
            value = [own for layer in config.per_layer_config if (own := getattr(layer, name)) is not None]
        else:
            value = getattr(config, name, None)
        if value is not None:
            return max(value, default=default) if isinstance(value, list | tuple) else value
    return default


def head_size(config: Any) -> int:
    heads = setting(config, "num_attention_heads")
    if not heads:
        return 0
    return int(setting(config, "qk_head_dim", "head_dim") or setting(config, "hidden_size", default=0) // heads)


def expert_counts(config: Any) -> tuple[int, int]:
    """Experts in a layer, and how many of them a token uses."""
    experts = setting(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", default=0)
    return int(experts), int(setting(config, "num_experts_per_tok", "moe_k", "moe_topk", default=1))


def aux_loss_weight(config: Any) -> float:
    if not expert_counts(config)[0]:
        return 0.0
    return float(setting(config, "router_aux_loss_coef", "aux_loss_coef", default=0.0))


def rope_variants(config: Any) -> list[dict[str, Any]]:
    """The RoPE settings: none, one, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    nested = [entry for entry in rope.values() if isinstance(entry, dict)]
    return nested or ([rope] if rope else [])


def first_open_mode(obstacles: dict[str, str]) -> str:
    return next(mode for mode in MODES if mode not in obstacles)


def length_obstacles(config: Any, *, longest: int, pack_length: int) -> dict[str, str]:
    """Modes that go wrong only on long inputs, where a short probe cannot see it, each with the reason."""
    obstacles: dict[str, str] = {}
    for rope in rope_variants(config):
        if rope.get("rope_type") == "longrope":
            limit = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            if longest > limit:
                reason = f"LongRoPE changes for a whole batch once one sample is over {limit} tokens"
                obstacles |= {"packed": reason, "rows": reason}
    chunk = setting(config, "attention_chunk_size")
    if chunk and longest > chunk:
        obstacles["packed"] = f"it attends in chunks of {chunk} tokens, and a sample has {longest}"
    if setting(config, "attn_temperature_tuning") and pack_length >= config.floor_scale:
        obstacles["packed"] = f"it scales attention by a token's place in the row from {config.floor_scale} tokens on"
    return obstacles
