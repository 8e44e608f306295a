"""From a config to a `Runtime`: first all that can be checked without weights, then the model."""

from dataclasses import dataclass

import torch
from transformers import PretrainedConfig, PreTrainedModel

from sft_app.config import Config
from sft_app.console import ProgressCallback
from sft_app.data.prepare import PreparedData, prepare_data
from sft_app.data.sources.files import Source
from sft_app.distributed.parallel import SHARDED, fill_from_first_rank, named_tensors, shard, strategy_name
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError
from sft_app.hub.models import fetch_model, is_on_hub
from sft_app.model.loading import check_before_loading, load_model, load_model_config
from sft_app.model.lora import add_lora
from sft_app.model.memory import keep_freed_memory
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.packing.plan import Plan
from sft_app.packing.planning import longest_piece, plan_run
from sft_app.training.runtime import Runtime


@dataclass(frozen=True)
class RunSpec:
    """A run that has passed every check that needs no weights."""

    config: Config
    model_config: PretrainedConfig
    data: PreparedData
    plan: Plan
    strategy: str
    precision: str
    warnings: list[str]


def prepare_run(
    config: Config, ranks: Ranks, progress: ProgressCallback | None, sources: list[Source] | None = None
) -> RunSpec:
    strategy = strategy_name(config.trainer, ranks.world_size)
    precision = resolve_precision(config.trainer.precision, ranks.device.type)
    if strategy in SHARDED and precision == "16-mixed":
        raise InputError(
            f"This GPU has no bf16, and trainer={strategy} cannot scale an fp16 loss. "
            "Use trainer.precision=32-true, or trainer=ddp."
        )
    model_config = load_model_config(config.model)
    data = prepare_data(config, progress=progress if ranks.rank == 0 else None, sources=sources)
    plan = plan_run(config, data)
    warnings = check_before_loading(
        config.model,
        model_config,
        longest=longest_piece(data, plan.options),
        device_type=ranks.device.type,
        precision=precision,
    )
    spec = RunSpec(config, model_config, data, plan, strategy, precision, warnings)
    if config.lora.enabled:
        _trainable_model(spec, empty=True)  # shows wrong target modules before any weights load
    return spec


def build_runtime(spec: RunSpec, ranks: Ranks) -> Runtime:
    config, sharded = spec.config, spec.strategy in SHARDED
    if ranks.device.type == "cpu":
        keep_freed_memory()
    if is_on_hub(config.model) and not sharded:  # sharded, only rank 0 reads the weights
        ranks.in_turn(lambda: fetch_model(config.model, weights=True))

    def packed_model() -> PackedLM:
        base = _trainable_model(spec, empty=sharded)
        return PackedLM(base, config.model, precision=spec.precision, device_type=ranks.device.type)

    model = ranks.on_all_ranks(packed_model)
    if sharded:
        weights = ranks.on_all_ranks(lambda: named_tensors(_trainable_model(spec)) if ranks.rank == 0 else {})
        shard(model, config.trainer, ranks, spec.precision)
        model.to_empty(device=ranks.device)
        fill_from_first_rank(model.model, weights, ranks.device)
    else:
        model.to(ranks.device)
    return Runtime(
        config=config,
        data=spec.data,
        plan=spec.plan,
        model=model,
        device=ranks.device,
        precision=spec.precision,
        rank=ranks.rank,
        world_size=ranks.world_size,
        sharded=sharded,
    )


def _trainable_model(spec: RunSpec, *, empty: bool = False) -> PreTrainedModel:
    """Trained weights are fp32. Frozen ones get no updates to round away, so they are kept as they are computed."""
    config, data = spec.config, spec.data
    dtype = compute_dtype(spec.precision) if config.lora.enabled else torch.float32
    torch.manual_seed(config.seed)
    model = load_model(config.model, dtype=dtype, vocab_size=len(data.tokenizer), empty=empty)
    if config.lora.enabled:
        add_lora(model, config.lora, data.new_token_ids)
    return model
