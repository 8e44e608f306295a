"""The typed config. Defaults live here; `conf/` holds the groups and recipes that change them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sft_app.config.data import DataConfig, PrepareConfig, PreviewConfig
from sft_app.config.fields import option, picked
from sft_app.config.model import LoraConfig, ModelConfig, VerifyConfig
from sft_app.config.packing import BatchConfig, PackingConfig, PlanningConfig, ProfileConfig, micro_batch_tokens
from sft_app.config.reporting import AuditConfig, ChatConfig, EvaluateConfig, LoggerConfig
from sft_app.config.training import (
    CheckpointConfig,
    DistillConfig,
    ExportConfig,
    OptimizerConfig,
    RetainConfig,
    SchedulerConfig,
    TrainerConfig,
)
from sft_app.storage.mirror import working_folder
from sft_app.storage.urls import location


@dataclass
class Config:
    name: str = option("sft", "Names the default `run_dir` and the W&B run.")
    run_dir: str = option("", "Folder or URL for results. Default: `runs/<name>/<time>`.")
    seed: int = option(0, "Seeds data order, new weights and dropout.", at_least=0, below=2**32)
    step: int | None = option(None, "Step whose samples `trace` lists.", at_least=1)
    sample: str | None = option(None, "Sample id whose steps `trace` finds.")
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    packing: PackingConfig = field(default_factory=PackingConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    retain: RetainConfig = field(default_factory=RetainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    prepare: PrepareConfig = field(default_factory=PrepareConfig)
    loss: dict[str, Any] = option(
        {}, "`_target_`: a function from target log-probabilities to losses. Default: cross-entropy."
    )
    callbacks: dict[str, Any] = option({}, "Lightning callbacks: `callbacks.<name>._target_` and its arguments.")
    loggers: dict[str, Any] = option({}, "Lightning loggers, in the same form.")
    preview: PreviewConfig = field(default_factory=PreviewConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    verify: VerifyConfig = field(default_factory=VerifyConfig)
    evaluate: EvaluateConfig = field(default_factory=EvaluateConfig)
    audit: AuditConfig = field(default_factory=AuditConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    chat: ChatConfig = field(default_factory=ChatConfig)

    @property
    def tokens_per_micro_batch(self) -> int:
        return micro_batch_tokens(self.batch, picked(self.data.max_length), self.trainer.context_parallel)

    @property
    def teacher(self) -> ModelConfig | None:
        """How to load and run `distill.teacher`."""
        if (name := self.distill.teacher) is None:
            return None
        return ModelConfig(
            name=str(Path(name).expanduser()) if name.startswith("~") else name,
            revision=self.distill.revision,
            quantize=self.distill.quantize,
            trust_remote_code=self.model.trust_remote_code,
            gradient_checkpointing=False,
            compile=False,
        )

    @property
    def run_folder(self) -> Path:
        """Where this process writes results. For a URL, a temporary folder that is copied there."""
        return working_folder(self.run_dir)

    def shown(self, path: Path) -> str:
        """The path or URL under `run_dir` of a file in `run_folder`, for messages."""
        return str(location(self.run_dir) / path.relative_to(self.run_folder).as_posix())

    @property
    def planning(self) -> PlanningConfig:
        """The settings that the planner reads. `with_hyperparameters` must have replaced each `auto` first."""
        trainer, max_length = self.trainer, picked(self.data.max_length)
        return PlanningConfig(
            seed=self.seed,
            batch=self.batch,
            packing=self.packing,
            tokens_per_step=picked(self.batch.tokens_per_step),
            pack_length=min(picked(self.packing.pack_length), max_length),
            max_length=max_length,
            exclude=self.data.exclude,
            max_steps=trainer.max_steps,
            max_tokens=trainer.max_tokens,
            epochs=picked(trainer.epochs),
            context_parallel=trainer.context_parallel,
            replay_fraction=self.retain.fraction if self.retain.replays else 0.0,
        )

    def problems(self) -> Iterator[str]:
        if self.model.quantize and not self.lora.enabled:
            yield "model.quantize freezes the weights, so only adapters can be trained. Use lora=qlora."
        if self.model.float8 and self.model.quantize:
            yield "model.float8 does not work on 4-bit weights. Use lora=default, or model.float8=false."
        if self.model.offload_activations is True and self.model.gradient_checkpointing is False:
            yield "model.offload_activations recomputes the layers. Set model.gradient_checkpointing=auto."
        if self.model.config and self.lora.enabled and not self.export.merge_lora:
            yield "An adapter's folder cannot hold the changes of model.config. Use export.merge_lora=true."
        if self.export.gguf and self.lora.enabled and not self.export.merge_lora:
            yield "export.gguf converts a whole model, and not an adapter. Use export.merge_lora=true."
        if self.distill.teacher and self.loss.get("_target_") not in (None, "sft_app.model.losses.cross_entropy"):
            yield "distill.teacher mixes the KL divergence with cross-entropy. Leave out the other loss."
        for key in ("sources", "val_sets") if self.retain.replays else ():
            if "replay" in getattr(self.data, key):
                yield f"retain=replay adds a source named replay. Give data.{key}.replay another name."
        if self.model.adapter and not self.lora.enabled:
            yield "model.adapter needs the adapter's LoRA settings. Name its folder as model.name instead."
        for key, slots in (("callbacks", self.callbacks), ("loggers", self.loggers)):
            for name in (name for name, slot in slots.items() if not isinstance(slot, dict)):
                yield f"{key}.{name} is not a section. Set {key}.{name}._target_=CLASS, with its arguments beside it."
