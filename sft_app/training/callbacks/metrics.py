"""The metrics of a step. docs/metrics.md defines each."""

import resource
import sys
from statistics import fmean

import torch
from lightning.pytorch import LightningModule, Trainer
from transformers import PretrainedConfig

from sft_app.model.flops import peak_flops, training_flops
from sft_app.training.callbacks.base import StepCallback, StepClock
from sft_app.training.module import SftModule
from sft_app.training.results import StepResult
from sft_app.training.runtime import Runtime


class LossMetrics(StepCallback):
    def after_step(self, module: SftModule, result: StepResult) -> None:
        corpus, metrics = module.runtime.data.train, result.metrics
        metrics |= {"train/loss": result.loss, "train/grad_norm": result.scalars["grad_norm"][0], "train/lr": result.lr}
        losses, targets = result.by_domain(corpus, result.losses), result.by_domain(corpus, result.targets)
        for domain, loss, count in zip(corpus.domains, losses, targets, strict=True):
            if count:
                metrics[f"train/loss/{domain}"] = float(loss / count)
        if "aux_loss" in result.scalars and result.targets.any():
            metrics["train/aux_loss"] = sum(result.scalars["aux_loss"]) / int(result.targets.sum())
        if result.skipped:
            metrics["train/skipped"] = 1


class TokenMetrics(StepCallback):
    def after_step(self, module: SftModule, result: StepResult) -> None:
        data, progress = module.runtime.data, module.progress
        progress.tokens += result.layout.effective_tokens
        result.metrics |= result.layout.metrics() | {
            "tokens/total": progress.tokens,
            "data/truncated_token_ratio": data.truncated_token_ratio,
            "data/dropped_token_ratio": data.dropped_token_ratio,
        }
        for domain, tokens in zip(data.train.domains, result.by_domain(data.train, result.step.lengths), strict=True):
            progress.domain_tokens[domain] = progress.domain_tokens.get(domain, 0) + int(tokens)
            result.metrics[f"domain_share/{domain}"] = progress.domain_tokens[domain] / max(progress.tokens, 1)


class ThroughputMetrics(StepCallback):
    def __init__(self, runtime: Runtime, model_config: PretrainedConfig, clock: StepClock) -> None:
        self._model_config, self._clock = model_config, clock
        self._peak_flops = peak_flops(runtime.device, runtime.precision)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock.lap()

    def after_step(self, module: SftModule, result: StepResult) -> None:
        layout, ranks = result.layout, module.ranks
        peak_memory = max(ranks.gather(peak_memory_bytes(ranks.device)))
        seconds = self._clock.lap()
        flops = training_flops(
            self._model_config,
            computed_tokens=layout.computed_tokens,
            targets=layout.supervised_tokens,
            attention_pairs=layout.attention_pairs,
            lora=module.runtime.config.lora.enabled,
        )
        device_seconds = seconds * ranks.world_size
        figures = {
            "effective_tokens_per_s": layout.effective_tokens / seconds,
            "supervised_tokens_per_s": layout.supervised_tokens / seconds,
            "samples_per_s": layout.sample_count / seconds,
            "mfu": flops / (device_seconds * self._peak_flops),
            "data_wait_fraction": min(max(result.scalars["wait_seconds"]) / seconds, 1.0),
            "rank_imbalance": max(layout.costs) / fmean(layout.costs) - 1,
            "peak_memory_gib": peak_memory / 2**30,
        }
        if layout.effective_tokens:
            figures["device_seconds_per_million_tokens"] = device_seconds / layout.effective_tokens * 1e6
        result.metrics |= {f"throughput/{name}": value for name, value in figures.items()}


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
