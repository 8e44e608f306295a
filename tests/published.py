"""Tiny random checkpoints, stored as their families are published.

Widths, depth, experts and vocabulary are shrunk. The class, the towers, the draft layers, the quantization and every
other feature are the published ones.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.helpers import tiny_tokenizer

WIDTHS = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.08}
TEXT = WIDTHS | IDS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = WIDTHS | IDS | EXPERTS | {
    "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8, "v_head_dim": 16, "n_routed_experts": 4, "n_group": 2, "topk_group": 1,
    "first_k_dense_replace": 1,
}  # fmt: skip
DELTA = TEXT | {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}  # fmt: skip
QWEN_TOWER = {
    "depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64,
    "num_position_embeddings": 16, "patch_size": 4,
}  # fmt: skip
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA_4 = TEXT | {
    "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "global_head_dim": 32,
    "final_logit_softcapping": 30.0, "vocab_size_per_layer_input": 384,
}  # fmt: skip
GEMMA_4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16, "patch_size": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
PROJECTIONS = r".*layers\.\d+\..*(_proj\w*|\.w[123])\.weight"


def in_fp8(tensors, pattern=PROJECTIONS, block=32):
    """The last block of a row or column may be ragged."""
    for name in [name for name, tensor in tensors.items() if re.fullmatch(pattern, name) and tensor.ndim == 2]:
        weight = tensors[name].float()
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
        scales = scales * (1 + 3 * torch.rand_like(scales))  # so that a scale in the wrong place shows
        tensors[name] = (weight / spread(scales, weight.shape, block)).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    return BLOCKS | {"weight_block_size": [block, block]}


def spread(scales, shape, block):
    return scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: shape[0], : shape[1]]


def random_fp4(*shape):
    """Two values in a byte, and an exponent for each 32 of them."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, torch.randint(120, 123, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


def in_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes, tensors[f"{name}_scales"] = random_fp4(*tensors.pop(name).mT.shape)
        tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def in_fp8_with_fp4_experts(tensors):
    for name in [name for name in tensors if re.search(r"\.experts\.\d+\.", name)]:
        codes, exponents = random_fp4(*tensors[name].shape)
        tensors[name], tensors[name.replace(".weight", ".scale")] = (
            codes.view(torch.int8),
            exponents.view(torch.float8_e8m0fnu),
        )
    settings = in_fp8(tensors, r".*attn\.w(q_a|q_b|kv|o_b)\.weight")
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        tensors[name.replace(".weight_scale_inv", ".scale")] = tensors.pop(name).to(torch.float8_e8m0fnu)
    return settings | {"scale_fmt": "ue8m0"}


def in_int4(tensors, pattern=r".*\.experts\.\d+\..*weight"):
    for name in [name for name in tensors if re.fullmatch(pattern, name)]:
        rows, columns = tensors.pop(name).shape
        tensors[f"{name}_packed"] = torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32)
        tensors[f"{name}_scale"] = ((1 + torch.rand(rows, columns // 32)) / 100).bfloat16()
        tensors[f"{name}_shape"] = torch.tensor([rows, columns])
    return {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}}, "ignore": ["lm_head"],
    }  # fmt: skip


def in_awq(tensors):
    for name in [name for name in tensors if re.fullmatch(PROJECTIONS, name)]:
        (rows, columns), owner = tensors.pop(name).shape, name.removesuffix(".weight")
        tensors[f"{owner}.qweight"] = torch.randint(-(2**31), 2**31, (columns, rows // 8), dtype=torch.int32)
        tensors[f"{owner}.qzeros"] = torch.randint(-(2**31), 2**31, (columns // 32, rows // 8), dtype=torch.int32)
        tensors[f"{owner}.scales"] = ((1 + torch.rand(columns // 32, rows)) / 100).half()
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


# For each family: its model type, its config, the name of a draft layer's matrix, and how it is quantized.
FAMILIES = {
    "Llama 3.1": ("llama", TEXT, None, None),
    "Llama 3.2 Vision": ("mllama", {
        "text_config": TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": {
            "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_global_layers": 1,
            "attention_heads": 2, "image_size": 28, "intermediate_layers_indices": [0], "vision_output_dim": 64,
        },
    }, None, None),
    "Llama 4": ("llama4", {
        "text_config": TEXT | {"intermediate_size_mlp": 96, "num_local_experts": 2, "no_rope_layers": [1, 0]},
        "vision_config": TOWER | {
            "image_size": 28, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32,
        },
    }, None, None),
    "Mixtral": ("mixtral", TEXT | {"num_local_experts": 4, "router_aux_loss_coef": 0.02}, None, None),
    "Phi-3.5-MoE": ("phimoe", TEXT | {"num_local_experts": 4}, None, None),
    "Qwen2.5 AWQ": ("qwen2", TEXT, None, in_awq),
    "Qwen3": ("qwen3", TEXT, None, None),
    "Qwen3-MoE": ("qwen3_moe", TEXT | EXPERTS | {"num_experts": 4}, None, None),
    "Qwen3-MoE FP8": ("qwen3_moe", TEXT | EXPERTS | {"num_experts": 4}, None, in_fp8),
    "Qwen3-VL": ("qwen3_vl", {
        "text_config": TEXT | {
            "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]},
        },
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    }, None, None),
    "Qwen3.5": ("qwen3_5", {"text_config": DELTA, "vision_config": QWEN_TOWER}, "mtp.fc.weight", None),
    "Qwen3.5-MoE": ("qwen3_5_moe", {
        "text_config": DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
        "vision_config": QWEN_TOWER,
    }, "mtp.fc.weight", None),
    "Gemma 2": ("gemma2", TEXT | {"sliding_window": 8, "query_pre_attn_scalar": 16}, None, None),
    "Gemma 3": ("gemma3", {
        "text_config": TEXT | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": TOWER | {"image_size": 32, "patch_size": 8}, "mm_tokens_per_image": 4,
    }, None, None),
    "Gemma 4 E2B": ("gemma4", {
        "text_config": GEMMA_4 | {
            "num_hidden_layers": 4, "layer_types": GEMMA_4["layer_types"] * 2, "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 8, "use_double_wide_mlp": True,
        },
        "vision_config": GEMMA_4_TOWER,
    }, "model.language_model.layers.3.self_attn.k_proj.weight", None),
    "Gemma 4 26B-A4B": ("gemma4", {
        "text_config": GEMMA_4 | {
            "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
            "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
            "use_bidirectional_attention": "vision",
        },
        "vision_config": GEMMA_4_TOWER | {"standardize": True},
    }, None, None),
    "gpt-oss": ("gpt_oss", TEXT | {
        "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8, "router_aux_loss_coef": 0.9,
    }, None, in_mxfp4),
    "DeepSeek-V3": ("deepseek_v3", LATENT | {"rope_parameters": YARN}, "model.layers.2.eh_proj.weight", in_fp8),
    "DeepSeek-V4": ("deepseek_v4", WIDTHS | IDS | EXPERTS | {
        "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1, "num_attention_heads": 4,
        "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2,
        "n_routed_experts": 4, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 4, "sliding_window": 8,
    }, "mtp.0.e_proj.weight", in_fp8_with_fp4_experts),
    "Kimi-K2.5": ("kimi_k25", {
        "text_config": LATENT | {"model_type": "deepseek_v3", "rope_parameters": YARN},
        "vision_config": TOWER | {"patch_size": 4, "pos_emb_height": 4, "pos_emb_width": 4},
        "projection_hidden_size": 32,
    }, None, in_int4),
    "GLM-5": ("glm_moe_dsa", LATENT | {
        "index_n_heads": 2, "index_head_dim": 16, "index_topk": 2048,
    }, "model.layers.2.eh_proj.weight", None),
    "MiniMax-M2.5": ("minimax_m2", TEXT | {
        "num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 8,
    }, None, in_fp8),
    "Nemotron 3": ("nemotron_h", {key: TEXT[key] for key in TEXT.keys() - {"num_hidden_layers"}} | EXPERTS | {
        "hybrid_override_pattern": "ME*E", "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "chunk_size": 16,
        "ssm_state_size": 8, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32,
    }, None, None),
}  # fmt: skip
GENERATION = {"eos_token_id": 2, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05}


def save_published(folder, family, *, quantize="as published", **settings):
    model_type, published, draft, published_quantize = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(published | settings)))
    has_tower = "vision_config" in published
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.bfloat16)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # each token's experts, where a layer routes by the token alone
            table.copy_(torch.rand(len(table), 4).argsort(1)[:, : table.shape[1]])
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {draft: torch.randn(32, 64).bfloat16()} if draft else {}
    if quantize := published_quantize if quantize == "as published" else quantize:
        edit_json(folder / "config.json", quantization_config=quantize(tensors))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    if has_tower:
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True, "patch_size": 4}))
    return folder


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
