"""Which model is trained, and how it runs."""

from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import Auto, option


@dataclass
class ModelConfig:
    name: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or folder.")
    revision: str | None = option(None, "Hub branch, tag or commit. A run saves the commit it used.")
    adapter: str | None = option(None, "A LoRA adapter's folder to go on from. Set by naming that as `model.name`.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own Python code.")
    chat_template: str | None = option(None, "A Jinja file, or `chatml`. Default: the tokenizer's.")
    template_args: dict[str, Any] = option({}, "Arguments for the template, such as `enable_thinking`.")
    attention: str = option("auto", "Attention back end.", choices=("auto", "flash", "varlen", "portable"))
    dropout: float | None = option(
        0.0, "Replaces every dropout rate in the model's config; `null` keeps the model's own.", at_least=0, below=1
    )
    gradient_checkpointing: bool | Auto = option(
        "auto", "Recompute layers in the backward pass, to save memory: all, none, or with `auto` as few as will fit."
    )
    lean_layers: bool = option(True, "Run norms, gated MLPs and embeddings with less memory and fewer copies.")
    compile: bool | Auto = option("auto", "Compile each decoder layer. `auto` does so where the run repays it.")
    quantize: str | None = option(None, "Keep the base weights in 4 bits. Set by `lora=qlora`.", choices=("nf4",))
    freeze: list[str] = option([], "Weights that are not trained, by name, such as `[embed_tokens,'layers.[0-3]']`.")
    add_tokens: list[str] = option([], "New tokens for the tokenizer. Their rows are trained under LoRA too.")
    config: dict[str, Any] = option({}, "Overrides of the model's config, such as `rope_parameters`.")


@dataclass
class LoraConfig:
    enabled: bool = option(False, "Set by `lora=none`, `lora=default` or `lora=qlora`.")
    rank: int = option(16, "Rank of the update.", at_least=1)
    alpha: float = option(32.0, "The update is scaled by `alpha / rank`.", above=0)
    dropout: float = option(0.0, "Dropout on the adapters' input.", at_least=0, below=1)
    target_modules: list[str] | None = option(
        None, "Module names. Default: every linear layer and expert, but the head."
    )
    options: dict[str, Any] = option({}, "Further arguments of peft's `LoraConfig`, such as `use_dora`.")


@dataclass
class VerifyConfig:
    packs: int = option(2, "How many real micro-batches `verify` replays.", at_least=1)
    at_start: bool = option(True, "Check packing before step 1. Without the check, packing is taken on trust.")
