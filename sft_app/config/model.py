"""Settings for the model, LoRA and the packing check."""

from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import Auto, option


@dataclass
class ModelConfig:
    name: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or folder.")
    revision: str | None = option(None, "Hub branch, tag or commit.")
    adapter: str | None = option(None, "LoRA adapter to continue. Set by naming it as `model.name`.")
    trust_remote_code: bool = option(False, "Let the model's repository run its Python code.")
    chat_template: str | None = option(None, "Jinja file, or `chatml`. Default: the tokenizer's.")
    template_args: dict[str, Any] = option({}, "Template arguments, such as `enable_thinking`.")
    processor_args: dict[str, Any] = option({}, "Image processor arguments, such as `max_pixels`.")
    train_vision: bool = option(False, "Train the vision tower and its projector too.")
    attention: str = option("auto", "Attention backend.", choices=("auto", "flash", "varlen", "portable"))
    dropout: float | None = option(0.0, "Replaces the model's dropout rates; `null` keeps them.", at_least=0, below=1)
    gradient_checkpointing: bool | Auto = option("auto", "Recompute layers to save memory. `auto`: as few as needed.")
    offload_activations: bool | Auto = option(
        "auto", "Recompute all layers, and keep their inputs on the host. `auto`: if nothing else fits."
    )
    float8: bool = option(False, "Train with float8 products in the linear layers. It changes the rounding.")
    lean_layers: bool = option(True, "Use memory-saving norms, MLPs and embeddings.")
    compile: bool | Auto = option("auto", "Compile the decoder layers. `auto`: where it saves time.")
    quantize: str | None = option(None, "4-bit base weights. Set by `lora=qlora`.", choices=("nf4",))
    freeze: list[str] = option([], "Weights to freeze, such as `[embed_tokens,'layers.[0-3]']`.")
    add_tokens: list[str] = option([], "New tokens. Their embeddings train under LoRA too.")
    config: dict[str, Any] = option({}, "Model config overrides, such as `rope_parameters`.")


@dataclass
class LoraConfig:
    enabled: bool = option(False, "Train LoRA adapters only. Set by `lora=`.")
    rank: int = option(16, "Adapter rank.", at_least=1)
    alpha: float = option(32.0, "Updates are scaled by `alpha / rank`.", above=0)
    dropout: float = option(0.0, "Dropout on the adapter's input.", at_least=0, below=1)
    target_modules: list[str] | None = option(None, "Default: every linear layer and expert except the head.")
    options: dict[str, Any] = option({}, "More arguments of peft's `LoraConfig`, such as `use_dora`.")


@dataclass
class VerifyConfig:
    packs: int = option(2, "Micro-batches that `verify` replays.", at_least=1)
    at_start: bool = option(True, "Check packing before step 1.")
