"""Tiny models and small data sets that need no download."""

from qualify.data import CHAT_TEMPLATE, WORDS, random_chats, read_jsonl, tiny_tokenizer, write_jsonl

__all__ = ["CHAT_TEMPLATE", "WORDS", "random_chats", "read_jsonl", "save_tiny_model", "tiny_tokenizer", "write_jsonl"]


def save_tiny_model(folder, *, dtype="float32", template=CHAT_TEMPLATE, **settings):
    """A random two-layer Llama with its tokenizer, as a Hugging Face folder."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = tiny_tokenizer(template)
    defaults = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**defaults | settings)).to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
