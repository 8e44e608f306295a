"""What a model's config says about it, whatever names its family uses."""

from typing import Any


class NotPackable(Exception):  # the message completes "the model cannot be packed: ..."
    """The model does something that the packed forward pass does not reproduce."""


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The value of the first of `names` that is set. If it is given per layer, the largest counts."""
    for name in names:
        if (value := _given(config, name)) is not None:
            return max(value, default=default) if isinstance(value, list | tuple) else value
    return default


def _given(config: Any, name: str) -> Any:
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return [value for layer in config.per_layer_config if (value := getattr(layer, name)) is not None]
    return getattr(config, name, None)


def sliding_windows(config: Any) -> list[int]:
    """The distinct sizes of the layers' sliding windows."""
    sizes = _given(config, "sliding_window")
    return sorted({size for size in (sizes if isinstance(sizes, list | tuple) else [sizes]) if size and size > 0})


def hidden_size(config: Any) -> int | None:
    """The text model's hidden size, also if `config` is a multimodal model's."""
    size: int | None = setting(config.get_text_config(), "hidden_size", "d_model")
    return size


def head_size(config: Any) -> int:
    heads = setting(config, "num_attention_heads")
    if not heads:
        return 0
    return int(setting(config, "qk_head_dim", "head_dim") or setting(config, "hidden_size", default=0) // heads)


def head_sizes(config: Any) -> list[int]:
    """The distinct sizes of the layers' attention heads."""
    sizes = _given(config, "head_dim")
    per_layer = sizes if isinstance(sizes, list | tuple) else ()
    return sorted({*per_layer, head_size(config), setting(config, "global_head_dim", default=0)} - {0})


def layer_widths(config: Any, hidden: int) -> tuple[int, int, int]:
    """The widths of a token's queries, of its keys, and of the MLP or the experts that it passes through."""
    heads, (experts, active) = setting(config, "num_attention_heads", default=0), expert_counts(config)
    inner = setting(config, "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
    if experts:
        inner = active * setting(config, "moe_intermediate_size", default=inner)
    return heads * head_size(config), setting(config, "num_key_value_heads", default=heads) * head_size(config), inner


def max_positions(config: Any) -> int | None:
    return max(0, setting(config, "max_position_embeddings", "max_seq_len", default=0)) or None


def expert_counts(config: Any) -> tuple[int, int]:
    """The number of experts in a layer, and how many of them a token uses."""
    experts = setting(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", default=0)
    return int(experts), int(setting(config, "num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", default=1))


def is_fused_experts(module: Any) -> bool:
    """Whether `module` holds all of a layer's experts, in a form that transformers can run as a grouped product."""
    return all(name in vars(module) for name in ("has_gate", "is_transposed", "config"))


def aux_loss_weight(config: Any) -> float:
    if not expert_counts(config)[0]:
        return 0.0
    return float(setting(config, "router_aux_loss_coef", "aux_loss_coef", default=0.0))


def rope_variants(config: Any) -> list[dict[str, Any]]:
    """The RoPE settings: none, one, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    nested = [entry for entry in rope.values() if isinstance(entry, dict)]
    return nested or ([rope] if rope else [])
