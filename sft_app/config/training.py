"""Settings for hardware, run length, the optimizer, checkpoints and export."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import All, Auto, option


@dataclass
class TrainerConfig:
    strategy: str = option(
        "auto", "Parallelism over devices. Set by `trainer=`.", choices=("auto", "ddp", "fsdp", "hsdp", "deepspeed")
    )
    accelerator: str = option("auto", "Device type. `auto` prefers CUDA.", choices=("auto", "cpu", "gpu", "cuda"))
    devices: int | None = option(
        None, "Ranks per node. Default: the launcher's count, or every GPU.", at_least=1, below=10**4
    )
    num_nodes: int | None = option(None, "Nodes. Default: the launcher's count, or 1.", at_least=1)
    shard_size: int | None = option(None, "Ranks per model copy under `hsdp`. Default: one node.", at_least=1)
    context_parallel: int = option(1, "Split each micro-batch over this many ranks.", at_least=1, below=10**4)
    expert_parallel: int | Auto = option(
        "auto", "Spread each layer's experts over this many ranks. `auto`: where it is faster.", at_least=1, below=10**4
    )
    zero_stage: int | None = option(None, "ZeRO stage under `deepspeed`: 1, 2 or 3. Default: 2.", at_least=1, below=4)
    cpu_offload: bool = option(False, "Keep sharded weights, gradients and optimizer state in CPU memory.")
    precision: str = option("auto", "Compute precision.", choices=("auto", "bf16-mixed", "16-mixed", "32-true"))
    memory_limit_gib: float | None = option(
        None,
        "Memory per rank for `auto` settings. Default: free GPU memory. A CPU has no default.",
        above=0,
        below=10**6,
    )
    deterministic: bool = option(False, "Use only deterministic kernels.")
    max_steps: int | None = option(None, "Run length in optimizer steps.", at_least=1)
    max_tokens: int | None = option(None, "Run length in tokens, without padding.", at_least=1)
    epochs: float | Auto | None = option(
        "auto", "Run length in epochs. `auto`: one to four, unless another length is set.", above=0
    )
    stop_at_step: int | None = option(
        None, "Validate, save and stop at this step, as a signal would. The schedule stays whole.", at_least=1
    )
    val_every_steps: int | Auto | None = option(
        "auto", "Steps between validations. `auto`: 100, or each epoch if that has under 150.", at_least=1
    )
    val_every_epochs: float | None = option(
        None, "Epochs between validations, in place of `auto` steps.", above=0, below=10**6
    )
    profiler: str | None = option(
        None, "Lightning profiler. It writes to `run_dir`.", choices=("simple", "advanced", "pytorch")
    )
    timeout_minutes: float = option(30.0, "How long a rank waits for the others.", above=0, below=10**7)

    @property
    def assumed_layout(self) -> tuple[int, int]:
        """The ranks per node and the nodes that estimates assume, without asking a launcher or a device."""
        nodes = self.num_nodes or 1
        return self.devices or -(-max(self.context_parallel, self.least_expert_parallel) // nodes), nodes

    @property
    def least_expert_parallel(self) -> int:
        return 1 if self.expert_parallel == "auto" else self.expert_parallel

    @property
    def deepspeed_stage(self) -> int:
        """It is 0 under any other strategy."""
        return (self.zero_stage or 2) if self.strategy == "deepspeed" else 0

    def problems(self) -> Iterator[str]:
        if self.strategy in ("fsdp", "hsdp", "deepspeed") and self.precision == "16-mixed":
            yield (
                f"trainer={self.strategy} cannot scale an fp16 loss. "
                "Use trainer.precision=bf16-mixed or 32-true, or trainer=ddp."
            )
        if self.cpu_offload and (self.strategy == "ddp" or self.precision == "16-mixed"):
            yield "trainer.cpu_offload needs sharding. Use trainer=fsdp, and trainer.precision=bf16-mixed or 32-true."
        if self.least_expert_parallel > 1 and (self.strategy in ("ddp", "deepspeed") or self.precision == "16-mixed"):
            yield "trainer.expert_parallel needs FSDP. Use trainer=fsdp, and trainer.precision=bf16-mixed or 32-true."
        if self.zero_stage is not None and not self.deepspeed_stage:
            yield "trainer.zero_stage is for trainer=deepspeed. Add trainer=deepspeed, or set trainer.zero_stage=null."
        if self.shard_size is not None and self.strategy != "hsdp":
            yield "trainer.shard_size is for trainer=hsdp. Add trainer=hsdp, or set trainer.shard_size=null."


@dataclass
class OptimizerConfig:
    _target_: str = option("torch.optim.AdamW", "Any torch optimizer, with its arguments beside it.")
    lr: float | Auto = option(
        "auto", "Peak learning rate. `auto` follows model width and method.", above=0, below=float("inf")
    )
    weight_decay: float = option(0.0, "Weight decay, except on norms and biases.", at_least=0)
    max_grad_norm: float | None = option(1.0, "Global gradient norm to clip to.", above=0)
    beta1: float = option(0.9, "AdamW's first beta.", at_least=0, below=1)
    beta2: float = option(0.999, "AdamW's second beta.", at_least=0, below=1)
    eps: float = option(1e-8, "AdamW's epsilon.", above=0)
    arguments: dict[str, Any] = option({}, "Collects other keys, such as `optimizer.momentum`.")


@dataclass
class SchedulerConfig:
    name: str = option(
        "cosine", "Learning rate schedule. Set by `scheduler=`.", choices=("cosine", "linear", "constant", "wsd")
    )
    warmup_steps: int | None = option(None, "Linear warm-up steps. Default: 3% of the run.", at_least=0)
    warmup_ratio: float | None = option(None, "Warm-up as a fraction of the run.", at_least=0, below=1)
    min_lr_ratio: float = option(0.1, "Final rate as a fraction of `optimizer.lr`.", at_least=0, below=1)
    decay_fraction: float = option(0.2, "Fraction of the run that decays under `wsd`.", above=0, below=1)
    _target_: str | None = option(
        None, "Any torch scheduler, with its arguments beside it. It replaces the keys above."
    )
    arguments: dict[str, Any] = option({}, "Collects other keys, such as `scheduler.gamma`.")

    def problems(self) -> Iterator[str]:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            yield "scheduler.warmup_steps and scheduler.warmup_ratio are both set. Set one of them to null."


@dataclass
class DistillConfig:
    teacher: str | None = option(None, "Hub id or folder of a model with the same vocabulary, to learn from.")
    revision: str | None = option(None, "The teacher's Hub branch, tag or commit.")
    weight: float = option(0.5, "The KL divergence's share of the loss. The rest is cross-entropy.", above=0)
    temperature: float = option(1.0, "Softens both models' distributions.", above=0, below=100)
    quantize: str | None = option(None, "Load the teacher in 4 bits.", choices=("nf4",))

    def problems(self) -> Iterator[str]:
        if self.weight > 1:
            yield f"distill.weight={self.weight} is too large. Use 1 for the KL divergence alone, or less."
        if self.teacher is not None and not self.teacher.strip():
            yield "distill.teacher is empty. Name a Hub id or a folder, or use null."


@dataclass
class RetainConfig:
    method: str = option("none", "How to keep what the base model knew. Set by `retain=`.", choices=("none", "replay"))
    fraction: float | Auto = option(
        "auto",
        "Replay's share of the tokens. `auto`: 0.2, or a sample for each step if that is more.",
        above=0,
        below=1,
    )
    path: str | None = option(None, "Your general prompts, in place of the shipped ones.")

    @property
    def replays(self) -> bool:
        return self.method == "replay"


@dataclass
class CheckpointConfig:
    every_steps: int | None = option(None, "Steps between checkpoints.", at_least=1)
    every_epochs: float | None = option(None, "Epochs between checkpoints.", above=0, below=10**6)
    every_minutes: float | None = option(30.0, "Minutes between checkpoints.", above=0)
    keep: int | All = option(2, "Newest checkpoints to keep, besides the best, or `all`.", at_least=1)
    keep_best: bool = option(True, "Keep the step with the lowest validation loss.")
    background: bool = option(False, "Write from CPU memory while training continues.")
    resume_from: str | None = option(None, "Another run's checkpoint to branch from: folder or URL.")


@dataclass
class ExportConfig:
    checkpoint: str | None = option(
        "auto", "`last`, `best` or a name. `auto`: the best after early stopping or an automatic length, else the last."
    )
    dtype: str | None = option(None, "Default: the base model's.", choices=("float32", "bfloat16", "float16"))
    path: str | None = option(None, "Folder or URL. Default: `<run_dir>/export`.")
    hub_id: str | None = option(None, "Hub repository to upload to, such as `me/my-model`.")
    overwrite: bool = option(False, "Replace another run's export, also on the Hub.")
    hub_private: bool = option(True, "Require a private repository.")
    check: bool = option(True, "Reload the export with transformers and compare outputs.")
    merge_lora: bool = option(True, "`false` exports the adapter alone.")
    gguf: str | None = option(None, "Also write a GGUF file and an Ollama Modelfile.", choices=("f16", "q8_0"))
    llama_cpp: str | None = option(None, "Folder with llama.cpp's `convert_hf_to_gguf.py`. Default: on PATH.")
