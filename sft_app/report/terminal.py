"""What `train` says in the terminal beside its progress: the plan, each validation, and where the results are."""

from lightning.pytorch import LightningModule, Trainer

from sft_app.autotune.hyperparameters import describe_choices
from sft_app.console import say
from sft_app.report.data_summary import show_data_summary, show_mix
from sft_app.storage.mirror import push
from sft_app.storage.urls import location
from sft_app.training.callbacks.rank_zero import RankZeroCallback
from sft_app.training.module import SftModule

_RESULTS = {"Model": "export", "Report": "report.html", "Metrics": "metrics.jsonl", "Checkpoints": "checkpoints"}


class RunSummary(RankZeroCallback):
    def on_run_start(self, module: SftModule) -> None:
        show_data_summary(module.spec.data)
        show_mix(module.spec.plan)
        _show_plan(module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_active:
            loss, accuracy = (float(trainer.callback_metrics[name]) for name in ("val/loss", "val/token_accuracy"))
            when = f"step {trainer.global_step}" if trainer.global_step else "before training"
            say(f"{when}: validation loss {loss:.4f}, token accuracy {accuracy:.1%}")

    def on_run_end(self, module: SftModule) -> None:
        say(f"{self.checkpointing.outcome.capitalize()} after step {module.state.step:,}.", style="bold")


class ResultPaths(RankZeroCallback):
    """The last lines of a run. It follows the callbacks that write the results, and sends those to a bucket."""

    def on_run_end(self, module: SftModule) -> None:
        config = module.spec.config
        push(config.run_dir)
        for label, name in _RESULTS.items():
            path = self.checkpointing.export_dir if name == "export" else location(config.run_dir) / name
            if path is not None and path.exists():
                say(f"{label:<12}{path}")


def _show_plan(module: SftModule) -> None:
    spec, attention = module.spec, module.model.attention
    config, plan, world_size, device = spec.config, spec.plan, spec.ranks.world_size, spec.ranks.device.type
    ranks = f"{world_size} ranks on {device} ({spec.strategy})" if world_size > 1 else device
    if (split := config.trainer.context_parallel) > 1:
        ranks += f", each micro-batch split over {split}"
    ranks += ", offloaded to the host" * config.trainer.cpu_offload
    resumed = f", resuming after step {module.state.step:,}" if module.state.step else ""
    lines = {
        "Model": config.model.name + (f", LoRA of rank {config.lora.rank}" if config.lora.enabled else ""),
        "Plan": f"{plan.total_tokens:,} tokens in {plan.total_steps:,} steps"
        f" of up to {config.batch.tokens_per_step:,}{resumed}",
        "Picked": describe_choices(spec.automatic, config, spec.data, plan),
        "Running": f"{ranks}, {spec.precision}, {attention} attention, packing={config.packing.strategy}",
        "Folder": config.run_dir,
    }
    for label, text in lines.items():
        if text:
            say(f"{label:<12}{text}")
