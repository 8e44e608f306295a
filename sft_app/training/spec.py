"""From a config to a model on its device: first all that can be checked without weights, then the weights."""

from dataclasses import dataclass

import torch
from transformers import PretrainedConfig, PreTrainedModel

from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.distributed.agreement import require_same
from sft_app.distributed.parallel import SHARDED, fill_from_rank_zero, named_tensors, shard
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError
from sft_app.hub.models import fetch_model, is_on_hub
from sft_app.model.loading import check_before_loading, load_model, load_model_config
from sft_app.model.lora import add_lora
from sft_app.model.losses import build_token_loss
from sft_app.model.memory import keep_freed_memory
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.traits import hidden_size
from sft_app.notices import Notice
from sft_app.packing.layout import LayoutOptions
from sft_app.packing.plan import Plan
from sft_app.packing.planning import layout_options, longest_piece


@dataclass(frozen=True)
class RunSpec:
    """What a run trains, and where. It holds no weights."""

    config: Config  # with the Hub's commits pinned
    model_config: PretrainedConfig
    data: PreparedData
    plan: Plan
    ranks: Ranks
    strategy: str  # "single", "ddp", "fsdp" or "hsdp"
    precision: str

    @property
    def is_sharded(self) -> bool:
        return self.strategy in SHARDED

    def layout_options(self, mode: str, *, share_prefixes: bool) -> LayoutOptions:
        return layout_options(
            self.config.planning,
            hidden_size=hidden_size(self.model_config),
            world_size=self.ranks.world_size,
            mode=mode,
            share_prefixes=share_prefixes,
        )


def choose_precision(requested: str, strategy: str, device_type: str) -> str:
    precision = resolve_precision(requested, device_type)
    if strategy in SHARDED and precision == "16-mixed":
        raise InputError(
            f"This GPU has no bf16, and trainer={strategy} cannot scale an fp16 loss. "
            "Use trainer.precision=32-true, or trainer=ddp."
        )
    return precision


def prepare_run(
    config: Config, data: PreparedData, plan: Plan, ranks: Ranks, *, strategy: str, precision: str
) -> tuple[RunSpec, list[Notice]]:
    """Makes every check that needs no weights. All ranks have to call this."""

    def check() -> tuple[RunSpec, list[Notice]]:
        spec = RunSpec(config, load_model_config(config.model), data, plan, ranks, strategy, precision)
        longest, device_type = longest_piece(data, plan.options), ranks.device.type
        notices = check_before_loading(
            config.model, spec.model_config, longest=longest, device_type=device_type, precision=precision
        )
        if config.lora.enabled:
            _trainable_model(spec, empty=True)  # shows wrong target modules
        return spec, notices

    require_same(ranks, {"precision": precision}, what="another precision", fix="Give every node the same kind of GPU.")
    return ranks.on_all_ranks(check)


def build_model(spec: RunSpec) -> PackedLM:
    """Loaded, sharded if the strategy says so, and on the device. All ranks have to call this."""
    config, ranks = spec.config, spec.ranks
    if ranks.device.type == "cpu":
        keep_freed_memory()
    if is_on_hub(config.model) and not spec.is_sharded:  # sharded, only rank 0 reads the weights
        ranks.in_turn(lambda: fetch_model(config.model, weights=True))

    def packed_model() -> PackedLM:
        token_loss = build_token_loss(config.loss)
        base = _trainable_model(spec, empty=spec.is_sharded)
        device_type = ranks.device.type
        return PackedLM(base, config.model, precision=spec.precision, device_type=device_type, token_loss=token_loss)

    model = ranks.on_all_ranks(packed_model)
    if not spec.is_sharded:
        return model.to(ranks.device)
    weights = ranks.on_all_ranks(lambda: named_tensors(_trainable_model(spec)) if ranks.rank == 0 else {})
    shard(model, config.trainer, ranks, spec.precision)
    model.to_empty(device=ranks.device)
    fill_from_rank_zero(model.model, weights, ranks.device)
    return model


def _trainable_model(spec: RunSpec, *, empty: bool = False) -> PreTrainedModel:
    """Trained weights are fp32. Frozen ones get no updates to round away, so they are kept as they are computed."""
    config, data = spec.config, spec.data
    dtype = compute_dtype(spec.precision) if config.lora.enabled else torch.float32
    torch.manual_seed(config.seed)
    model = load_model(config.model, dtype=dtype, vocab_size=len(data.tokenizer), empty=empty)
    if config.lora.enabled:
        add_lora(model, config.lora, data.new_token_ids)
    return model
