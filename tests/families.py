"""Tiny random models of any family in the installed transformers."""

import contextlib
import copy
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY = 384
MAX_WEIGHTS = 60_000_000

# Every key that a config has is shrunk, under any of the names that families give it.
SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim "
    "attention_hidden_size lru_width",
    96: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads",
    16: "head_dim v_head_dim qk_head_dim kv_channels global_head_dim linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input mamba_d_head mamba_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads "
    "mamba_num_heads sliding_window",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "pad_token_id",
}
SMALL = [(name, value) for value, names in SMALL.items() for name in names.split()]
NOISE = re.compile("dropout|pdrop|jitter|layerdrop")
DERIVED = (
    "attention_layers",
    "layer_types",
    "mlp_layer_types",
    "layers_block_type",
    "no_rope_layers",
    "moe_layers",
    "per_layer_config",
)
SPECIAL = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4, "window_size": 8},
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 4},
}


def _shrunk(config):
    given = config.to_dict()
    settings = {name: value for name, value in given.items() if name not in (*DERIVED, "model_type")}
    layers = given.get("num_hidden_layers")
    settings |= {
        name: value[:4] for name, value in settings.items() if isinstance(value, list) and len(value) == layers
    }
    settings |= {
        name: value for name, value in SMALL if name in given and (given[name] is not None or "window" not in name)
    }
    settings |= {name: 1 for name in ("bos_token_id", "eos_token_id", "decoder_start_token_id") if given.get(name)}
    settings |= {name: 0.0 for name, value in given.items() if NOISE.search(name) and isinstance(value, float)}
    if "qk_rope_head_dim" in given:  # latent attention has one key head per query head
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if given.get("num_kv_shared_layers"):
        settings |= {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    if "is_decoder" in given:
        settings["is_decoder"] = True
    if "initializer_range" in given:  # large enough for attention to be uneven, and so for a fault to show
        settings["initializer_range"] = 0.08
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            settings[name] = _shrunk(part) | {"model_type": part.model_type}
    return settings | SPECIAL.get(config.model_type, {})


def tiny_config(model_type, **settings):
    default = AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default) | settings)


def tiny_family_model(model_type, **settings):
    config = tiny_config(model_type, **settings)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_WEIGHTS:
        raise ValueError(f"{size} weights is not tiny")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with contextlib.suppress(AttributeError):
        model.generation_config.pad_token_id = 0
    return model
