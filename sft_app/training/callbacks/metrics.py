"""The metrics of a step. docs/metrics.md defines each."""

import resource
import sys
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import LightningModule, Trainer

from sft_app.model.flops import peak_flops, training_flops
from sft_app.training.callbacks.base import StepCallback, sft_module
from sft_app.training.results import StepResult

if TYPE_CHECKING:
    from sft_app.training.module import SftModule


class TokenMetrics(StepCallback):
    def after_update(self, module: "SftModule", result: StepResult) -> None:
        data, state = module.spec.data, module.state
        state.tokens += result.layout.effective_tokens
        metrics = result.layout.metrics() | {
            "tokens/total": state.tokens,
            "data/truncated_token_ratio": data.truncated_token_ratio,
            "data/dropped_token_ratio": data.dropped_token_ratio,
        }
        for domain, tokens in zip(data.train.domains, result.by_domain(data.train, result.step.lengths), strict=True):
            state.domain_tokens[domain] = state.domain_tokens.get(domain, 0) + int(tokens)
            metrics[f"domain_share/{domain}"] = state.domain_tokens[domain] / max(state.tokens, 1)
        module.log_step(metrics)


class ThroughputMetrics(StepCallback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        spec = sft_module(pl_module).spec
        self._peak_flops = peak_flops(spec.ranks.device, spec.precision)

    def after_update(self, module: "SftModule", result: StepResult) -> None:
        layout, ranks = result.layout, module.ranks
        # Rank 0's clock holds for all, so that a callback sees the same figures on every rank.
        peaks, laps = zip(*ranks.gather((peak_memory_bytes(ranks.device), module.clock.lap())), strict=True)
        peak_memory, seconds = max(peaks), laps[0]
        flops = training_flops(
            module.spec.model_config,
            computed_tokens=layout.computed_tokens,
            targets=layout.supervised_tokens,
            attention_pairs=layout.attention_pairs,
            lora=module.spec.config.lora.enabled,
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
        module.log_step({f"throughput/{name}": value for name, value in figures.items()})


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
