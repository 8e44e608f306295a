"""The run's length, its hardware, the optimizer and what is saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import Auto, option


@dataclass
class TrainerConfig:
    strategy: str = option("auto", "Set by `trainer=`.", choices=("auto", "ddp", "fsdp", "hsdp"))
    accelerator: str = option(
        "auto", "The kind of device. `auto` takes CUDA where there is any.", choices=("auto", "cpu", "gpu", "cuda")
    )
    devices: int | None = option(
        None, "Ranks per node. Default: the launcher's count, or every GPU.", at_least=1, below=10**4
    )
    num_nodes: int | None = option(None, "Nodes. Default: the launcher's count, or 1.", at_least=1)
    shard_size: int | None = option(
        None, "Under `hsdp`, how many ranks share one copy of the model. Default: a node's.", at_least=1
    )
    context_parallel: int = option(
        1, "Split each micro-batch over so many ranks, for samples that one cannot hold.", at_least=1, below=10**4
    )
    cpu_offload: bool = option(False, "Keep sharded weights, gradients and optimizer state in the host's memory.")
    precision: str = option("auto", "Precision.", choices=("auto", "bf16-mixed", "16-mixed", "32-true"))
    memory_limit_gib: float | None = option(
        None,
        "What `auto` may use on each rank. Default: the card's free memory. On a CPU, setting it turns `auto` on.",
        above=0,
        below=10**6,
    )
    deterministic: bool = option(False, "Use only deterministic kernels.")
    max_steps: int | None = option(None, "Run length in optimizer steps.", at_least=1)
    max_tokens: int | None = option(None, "Run length in effective tokens.", at_least=1)
    epochs: float | Auto | None = option(
        "auto", "Run length in epochs. `auto` applies where no other length is given: one to four.", above=0
    )
    val_every_steps: int | Auto | None = option(
        "auto",
        "Validate every so many steps, before the first and after the last. `auto` is 100, or an automatic epoch.",
        at_least=1,
    )
    profiler: str | None = option(
        None, "One of Lightning's profilers. It writes into `run_dir`.", choices=("simple", "advanced", "pytorch")
    )
    timeout_minutes: float = option(30.0, "How long a rank waits for the others during training.", above=0, below=10**7)

    @property
    def assumed_layout(self) -> tuple[int, int]:
        """Ranks per node, and nodes, where no launcher or device is at hand."""
        nodes = self.num_nodes or 1
        return self.devices or -(-self.context_parallel // nodes), nodes

    def problems(self) -> Iterator[str]:
        if self.strategy in ("fsdp", "hsdp") and self.precision == "16-mixed":
            yield (
                f"trainer={self.strategy} cannot scale an fp16 loss. "
                "Use trainer.precision=bf16-mixed or 32-true, or trainer=ddp."
            )
        if self.cpu_offload and (self.strategy == "ddp" or self.precision == "16-mixed"):
            yield "trainer.cpu_offload needs FSDP. Use trainer=fsdp, and trainer.precision=bf16-mixed or 32-true."
        if self.shard_size is not None and self.strategy != "hsdp":
            yield "trainer.shard_size is for trainer=hsdp. Add trainer=hsdp, or set trainer.shard_size=null."


@dataclass
class OptimizerConfig:
    _target_: str = option("torch.optim.AdamW", "Any torch optimizer. Its own arguments are further keys.")
    lr: float | Auto = option(
        "auto", "Peak learning rate. `auto` follows the model's width and the method.", above=0, below=float("inf")
    )
    weight_decay: float = option(0.0, "AdamW's decay; norms and biases have none.", at_least=0)
    max_grad_norm: float | None = option(1.0, "Clip the global gradient norm to this.", above=0)
    beta1: float = option(0.9, "AdamW's decay of the mean gradient.", at_least=0, below=1)
    beta2: float = option(0.999, "AdamW's decay of the squared gradient.", at_least=0, below=1)
    eps: float = option(1e-8, "AdamW's epsilon.", above=0)
    arguments: dict[str, Any] = option({}, "Holds the further keys: `optimizer.momentum=0.9` arrives here.")


@dataclass
class SchedulerConfig:
    name: str = option("cosine", "Set by `scheduler=`.", choices=("cosine", "linear", "constant", "wsd"))
    warmup_steps: int | None = option(None, "Steps of linear warm-up. Default: 3% of the run.", at_least=0)
    warmup_ratio: float | None = option(None, "The warm-up as a share of the run.", at_least=0, below=1)
    min_lr_ratio: float = option(0.1, "Where the decay ends, as a share of `optimizer.lr`.", at_least=0, below=1)
    decay_fraction: float = option(0.2, "Under `wsd`, the last share of the run, which decays.", above=0, below=1)
    _target_: str | None = option(
        None, "Any torch scheduler, in place of the keys above. Its arguments are further keys."
    )
    arguments: dict[str, Any] = option({}, "Holds the further keys: `scheduler.gamma=0.99` arrives here.")

    def problems(self) -> Iterator[str]:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            yield "scheduler.warmup_steps and scheduler.warmup_ratio are both set. Set one of them to null."


@dataclass
class CheckpointConfig:
    every_steps: int | None = option(None, "Save every so many steps.", at_least=1)
    every_minutes: float | None = option(30.0, "Save every so many minutes.", above=0)
    keep: int = option(2, "How many of the newest checkpoints stay, beside the best.", at_least=1)
    keep_best: bool = option(True, "Also save, and keep, the step with the lowest validation loss.")
    background: bool = option(False, "Copy the state to the host's memory, and write it while training goes on.")
    resume_from: str | None = option(
        None, "A checkpoint of another run, as a folder or a URL, to branch into this `run_dir`."
    )


@dataclass
class ExportConfig:
    checkpoint: str | None = option(
        "auto",
        "`last`, `best` or a checkpoint's name. `auto` is the best after early stopping or an automatic length.",
    )
    dtype: str | None = option(
        None, "The exported weights' type. Default: the base model's.", choices=("float32", "bfloat16", "float16")
    )
    path: str | None = option(None, "A folder or URL to write to. Default: `export` in `run_dir`.")
    hub_id: str | None = option(None, "A Hub repository, such as `me/my-model`, to upload the export to.")
    overwrite: bool = option(False, "Consent to replace another run's export, in a folder or on the Hub.")
    hub_private: bool = option(True, "Whether that repository has to be private.")
    check: bool = option(True, "Load the export with plain transformers, and compare it with the trained model.")
    merge_lora: bool = option(True, "Merge LoRA into the weights. `false` exports the adapter alone.")
    gguf: str | None = option(None, "Also write a GGUF file of this type, and a Modelfile.", choices=("f16", "q8_0"))
    llama_cpp: str | None = option(None, "The folder with llama.cpp's `convert_hf_to_gguf.py`. Default: on the PATH.")
