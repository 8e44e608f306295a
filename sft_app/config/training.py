"""The run's length, its hardware, the optimizer and what is saved."""

from dataclasses import dataclass

from sft_app.config.fields import option


@dataclass
class TrainerConfig:
    strategy: str = option("auto", "Set by `trainer=`.", choices=("auto", "ddp", "fsdp", "hsdp"))
    devices: int | None = option(None, "Ranks per node. Default: the launcher's count, or every GPU.", at_least=1)
    num_nodes: int | None = option(None, "Nodes. Default: the launcher's count, or 1.", at_least=1)
    precision: str = option("auto", "Precision.", choices=("auto", "bf16-mixed", "16-mixed", "32-true"))
    deterministic: bool = option(False, "Use only deterministic kernels.")
    max_steps: int | None = option(None, "Run length in optimizer steps.", at_least=1)
    max_tokens: int | None = option(None, "Run length in effective tokens.", at_least=1)
    epochs: float | None = option(None, "Run length in epochs. With no length given, a run lasts one.", above=0)
    val_every_steps: int | None = option(100, "Also validate every so many steps.", at_least=1)


@dataclass
class OptimizerConfig:
    lr: float = option(2e-5, "Peak learning rate.", above=0)
    weight_decay: float = option(0.0, "AdamW's decay; norms and biases have none.", at_least=0)
    max_grad_norm: float | None = option(1.0, "Clip the global gradient norm to this.", above=0)


@dataclass
class SchedulerConfig:
    name: str = option("cosine", "Set by `scheduler=`.", choices=("cosine", "linear", "constant", "wsd"))


@dataclass
class CheckpointConfig:
    every_steps: int | None = option(None, "Save every so many steps.", at_least=1)
    every_minutes: float | None = option(30.0, "Save every so many minutes.", above=0)
    keep: int = option(2, "How many of the newest checkpoints stay, beside the best.", at_least=1)
    resume_from: str | None = option(None, "A checkpoint of another run, to branch into this `run_dir`.")


@dataclass
class ExportConfig:
    checkpoint: str | None = option(None, "A checkpoint folder, or `best`. Default: the newest.")
