"""The metrics of a step. docs/monitoring.md defines each."""

import resource
import sys
from statistics import fmean

import torch

from sft_app.checkpoint.state import TrainingState
from sft_app.model.flops import peak_flops, training_flops
from sft_app.run.results import StepResult
from sft_app.run.spec import RunSpec


def token_metrics(spec: RunSpec, state: TrainingState, result: StepResult) -> dict[str, float]:
    """Also adds the step's tokens to `state`."""
    data = spec.data
    state.tokens += result.layout.effective_tokens
    metrics = result.layout.metrics() | {
        "tokens/total": state.tokens,
        "data/truncated_token_ratio": data.truncated_token_ratio,
        "data/dropped_token_ratio": data.dropped_token_ratio,
    }
    for domain, tokens in zip(data.train.domains, result.by_domain(data.train, result.step.lengths), strict=True):
        state.domain_tokens[domain] = state.domain_tokens.get(domain, 0) + int(tokens)
        metrics[f"domain_share/{domain}"] = state.domain_tokens[domain] / max(state.tokens, 1)
    return metrics


def throughput_metrics(spec: RunSpec, result: StepResult, seconds: float) -> dict[str, float]:
    """Rank 0's `seconds` hold for all, so that a callback sees the same figures on every rank."""
    layout, ranks = result.layout, spec.ranks
    peaks, laps = zip(*ranks.gather((peak_memory_bytes(ranks.device), seconds)), strict=True)
    peak_memory, seconds = max(peaks), laps[0]
    flops = training_flops(
        spec.model_config,
        computed_tokens=layout.computed_tokens,
        targets=layout.supervised_tokens,
        attention_pairs=layout.attention_pairs,
        lora=spec.config.lora.enabled,
    )
    flops += spec.job.shape.tower.flops(_pixel_values(spec, result), is_trained=spec.config.model.train_vision)
    device_seconds = seconds * ranks.world_size
    figures = {
        "effective_tokens_per_s": layout.effective_tokens / seconds,
        "supervised_tokens_per_s": layout.supervised_tokens / seconds,
        "samples_per_s": layout.sample_count / seconds,
        "mfu": flops / (device_seconds * peak_flops(ranks.device, spec.precision)),
        "data_wait_fraction": min(max(result.scalars["wait_seconds"]) / seconds, 1.0),
        "rank_imbalance": max(layout.costs) / fmean(layout.costs) - 1,
        "peak_memory_gib": peak_memory / 2**30,
    }
    if layout.effective_tokens:
        figures["device_seconds_per_million_tokens"] = device_seconds / layout.effective_tokens * 1e6
    return {f"throughput/{name}": value for name, value in figures.items()}


def _pixel_values(spec: RunSpec, result: StepResult) -> int:
    """What the tower got in the step, over all ranks. A shared image counts once."""
    corpus, total = spec.data.train, 0
    for batch in result.layout.micro_batches if corpus.has_images else ():
        for sample, shared in zip(result.step.samples[batch.pieces].tolist(), batch.shared.tolist(), strict=True):
            total += sum(image.pixel_values for image in corpus.images(sample) if image.start >= shared)
    return total


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
