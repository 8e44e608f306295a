"""From a config to a model on its device: first all that can be checked without weights, then the weights."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from transformers import PretrainedConfig, PreTrainedModel

from sft_app.autotune.cards import CPU, Card, card_like
from sft_app.autotune.job import GIB, Job, ModelShape, Settings, Workload
from sft_app.autotune.remedies import does_not_fit
from sft_app.autotune.search import SURELY_TOO_LARGE, choose_settings, gib, open_strategies, sharded_in_fp32_if_needed
from sft_app.autotune.speed import network_gbps_of
from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.distributed.agreement import require_same
from sft_app.distributed.network import measure_network
from sft_app.distributed.parallelism import Parallelism, make_parallelism
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError, RunError
from sft_app.hub.models import fetch_model, is_on_hub
from sft_app.model.distillation import Distillation, HiddenStates
from sft_app.model.losses.objective import build_objective
from sft_app.model.memory import keep_freed_memory, limit_kernel_caches
from sft_app.model.mixers.finding import opaque_mixer
from sft_app.model.packability import ruled_out_modes
from sft_app.model.packed_lm import PackedLM
from sft_app.model.patches.float8 import require_float8
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.traits import hidden_size, setting
from sft_app.model.weights.adapter import SavedAdapter
from sft_app.model.weights.configs import check_before_loading, load_model_config
from sft_app.model.weights.lora_checks import require_effective_lora
from sft_app.model.weights.teacher import load_teacher, usable_teacher
from sft_app.model.weights.trainable import Vocabulary, reads_base_weights, trainable_model
from sft_app.notices import Notice, warning
from sft_app.packing.layout import LayoutOptions
from sft_app.packing.plan import Plan
from sft_app.packing.planning import layout_options, longest_piece
from sft_app.run.optim import make_optimizer


@dataclass(frozen=True)
class RunSpec:
    """What a run trains, and where. It holds no weights."""

    config: Config  # with the Hub's commits pinned
    model_config: PretrainedConfig
    data: PreparedData
    plan: Plan
    ranks: Ranks
    precision: str
    job: Job  # the same run, as the estimates see it
    settings: Settings  # the trial before step 1 may replace them, except the strategy
    parallelism: Parallelism
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    saved_weights: frozenset[str] | None = None  # the names in the checkpoint that the run goes on from
    automatic: tuple[str, ...] = ()  # the keys of `config` whose numbers `auto` picked
    ema_decay: float | None = None  # if an average of the weights is kept

    def layout_options(self, mode: str, *, share_prefixes: bool, can_hold: bool = True) -> LayoutOptions:
        options = layout_options(
            self.config.planning,
            hidden_size=hidden_size(self.model_config),
            world_size=self.ranks.world_size,
            mode=mode,
            share_prefixes=share_prefixes,
            can_hold=can_hold,
        )
        return replace(
            options, tokens_per_micro_batch=self.settings.tokens_per_micro_batch * self.config.trainer.context_parallel
        )


def choose_precision(requested: str, kind: type[Parallelism], device_type: str) -> str:
    """`auto` tries fp16 on a card without bf16. `make_spec` and the check before step 1 may go back to fp32."""
    precision = resolve_precision(requested, device_type)
    if (requested, precision, device_type) == ("auto", "32-true", "cuda") and not kind.is_sharded:
        return "16-mixed"
    if kind.is_sharded and precision == "16-mixed":
        raise InputError(
            f"This GPU has no bf16, and trainer={kind.name} cannot scale an fp16 loss. "
            "Use trainer.precision=32-true, or trainer=ddp."
        )
    return precision


def make_spec(
    config: Config, data: PreparedData, plan: Plan, ranks: Ranks, kind: type[Parallelism], precision: str
) -> tuple[RunSpec, list[Notice]]:
    """Makes every check that needs no weights, and settles an automatic `kind`. All ranks have to call this."""
    require_same(ranks, {"precision": precision}, what="another precision", fix="Give every node the same kind of GPU.")
    if config.trainer.precision == "auto" and precision == "16-mixed" and data.is_from_version_0_1:
        precision = "32-true"  # as that run began
    card, limit_gib, notices = _smallest_device(ranks, config.trainer.memory_limit_gib)

    network_gbps = None
    if ranks.placement.nodes > 1 and not config.profile.network_gbps:
        network_gbps = network_gbps_of(rate := measure_network(ranks))
        notices.append(Notice("network", f"An all-reduce over the nodes ran at {8 * rate / 1e9:,.1f} Gb/s."))

    def check() -> RunSpec:
        model_config, longest = load_model_config(config.model), longest_piece(data, plan.options)
        notices.extend(
            check_before_loading(
                config.model, model_config, longest=longest, device_type=ranks.device.type, precision=precision
            )
        )
        require_usable_images(config, data, model_config)
        vocabulary, dtype = vocabulary_of(data, model_config, config.model.adapter), compute_dtype(precision)
        shape = ModelShape.of(trainable_model(config, vocabulary, dtype, empty=True))  # also shows wrong LoRA targets
        nodes = {"ranks_per_node": ranks.placement.ranks_per_node, "nodes": ranks.placement.nodes}
        kind(config, ranks).require_usable(shape.model)  # making it refuses a mesh that does not divide the ranks
        require_splittable(config, shape.model, longest)
        if config.model.float8:
            require_float8(shape.model, precision=precision, device_type=ranks.device.type)
        trainer = replace(config.trainer, strategy=kind.name)
        strategies = open_strategies(trainer, **nodes, precision=precision) if ranks.world_size > 1 else (kind.name,)
        work = workload_of(config, data, plan)
        job = Job(config, shape, work, precision, card, limit_gib, strategies=strategies, **nodes)  # type: ignore[arg-type]
        job = replace(job, teacher=teacher_shape(config, data, longest), network_gbps=network_gbps)
        job = sharded_in_fp32_if_needed(job) if kind.is_auto else job
        settings = choose_settings(job)
        if limit_gib and (needed := gib(job, settings)) > SURELY_TOO_LARGE * limit_gib:
            raise RunError(does_not_fit(job, f"an estimated {needed:.3g} GiB at the least"))
        job = replace(job, strategies=(settings.strategy,), expert_ways=settings.expert_ways)
        parallelism = make_parallelism(config, ranks, settings.strategy, settings.expert_ways)
        return RunSpec(config, model_config, data, plan, ranks, job.precision, job, settings, parallelism, vocabulary)

    return ranks.share_errors(check), notices


def in_fp32(spec: RunSpec) -> RunSpec:
    job = replace(spec.job, precision="32-true", can_pack=True)
    return replace(spec, precision=job.precision, job=job, settings=choose_settings(job))


def require_splittable(config: Config, model: PreTrainedModel, longest: int) -> None:
    if config.trainer.context_parallel == 1:
        return
    pack_length = config.planning.tokens_per_whole_micro_batch
    reason = ruled_out_modes(model, longest=longest, pack_length=pack_length).get("packed")
    if mixer := opaque_mixer(model):
        reason = f"its {mixer} mixes tokens outside our attention, and needs all of a sample"
    if reason:
        raise InputError(
            f"{config.model.name} cannot be split over ranks: {reason}. Set trainer.context_parallel=1. "
            "For long samples, trainer.cpu_offload=true and lora=qlora leave more of each card free."
        )


def require_usable_images(config: Config, data: PreparedData, model_config: PretrainedConfig) -> None:
    if config.model.train_vision and not data.train.has_images:
        raise InputError("model.train_vision=true needs rows with images, and the data has none. Leave it out.")
    if config.model.processor_args and not data.processor:
        raise InputError("model.processor_args is for rows with images, and the data has none. Leave it out.")
    if data.processor and model_config.get_text_config() is model_config:
        raise InputError(
            f"The data has images, and {config.model.name} has no vision tower. Set model.name to another."
        )
    if data.processor and config.trainer.context_parallel > 1:
        raise InputError("Samples with images cannot be split over ranks. Set trainer.context_parallel=1.")


def teacher_shape(config: Config, data: PreparedData, longest: int) -> ModelShape | None:
    teacher = usable_teacher(config, data, longest)
    return None if teacher is None else ModelShape.of(teacher)


def workload_of(config: Config, data: PreparedData, plan: Plan) -> Workload:
    tokens, longest = min(plan.step_budget, plan.total_tokens), longest_piece(data, plan.options)
    return Workload.of(data.train, steps=plan.total_steps, tokens_per_step=tokens, longest=longest)


def _smallest_device(ranks: Ranks, asked_gib: float | None) -> tuple[Card, float | None, list[Notice]]:
    """The same on every rank, so that all pick the same settings."""
    device = ranks.device
    if device.type != "cuda":
        return CPU, asked_gib, []
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free_gib, name = min(ranks.gather((free / GIB, torch.cuda.get_device_name(device))))
    if asked_gib is None or asked_gib <= free_gib:
        return card_like(name), asked_gib or free_gib, []
    text = f"trainer.memory_limit_gib={asked_gib:g} is more than the {free_gib:.1f} GiB that are free, which count."
    return card_like(name), free_gib, [warning("memory_limit", text)]


def vocabulary_of(data: PreparedData, model_config: PretrainedConfig, adapter: str | None = None) -> Vocabulary:
    """A tokenizer may have spare tokens past the embeddings. Those grow only for one that the run uses."""
    size, rows = len(data.tokenizer), setting(model_config.get_text_config(), "vocab_size", default=0)
    if size > rows and not data.is_from_version_0_1:
        highest = (int(source.store.tokens.max(initial=0)) for source in data.rendered.stored)
        size = max(rows - 1, *data.new_token_ids, *data.stop_ids, *highest) + 1
        size = max(size, SavedAdapter(adapter).vocabulary_size if adapter else 0)
    return Vocabulary(size, data.new_token_ids, data.token_pieces)


def _build_teacher(spec: RunSpec) -> PackedLM:
    """It is spread over the ranks as the student is."""
    options, ranks, parallelism = spec.config.teacher, spec.ranks, spec.parallelism
    assert options
    if is_on_hub(options) and not parallelism.is_sharded:
        ranks.in_turn(lambda: fetch_model(options, weights=True))
    load = partial(load_teacher, spec.config, compute_dtype(spec.precision))
    where = {"precision": spec.precision, "device_type": ranks.device.type}
    base = ranks.share_errors(lambda: load(empty=parallelism.is_sharded))
    teacher = PackedLM(base, options, **where, objective=HiddenStates()).eval()  # type: ignore[arg-type]
    parallelism.wrap(teacher)
    parallelism.place(teacher, lambda send: load(take=send))
    return teacher


def build_model(spec: RunSpec) -> PackedLM:
    """Loaded, sharded if the strategy says so, and on the device. All ranks have to call this."""
    config, ranks, parallelism = spec.config, spec.ranks, spec.parallelism
    if config.lora.enabled and not config.model.adapter and spec.saved_weights is None:  # a resume goes on as it began
        require_effective_lora(spec.job.shape.model, config.lora)
    if is_on_hub(config.model) and not parallelism.is_sharded:  # sharded, only rank 0 reads the weights
        ranks.in_turn(lambda: fetch_model(config.model, weights=True))
    load = partial(trainable_model, config, spec.vocabulary, compute_dtype(spec.precision), saved=spec.saved_weights)

    objective = Distillation(_build_teacher(spec), config.distill) if config.teacher else build_objective(config.loss)

    def packed_model() -> PackedLM:
        base = load(empty=parallelism.is_sharded)
        where = {"precision": spec.precision, "device_type": ranks.device.type}
        return PackedLM(base, config.model, **where, objective=objective, processor=spec.data.processor)

    model = ranks.share_errors(packed_model)
    parallelism.wrap(model)
    streams, optimizer = not reads_base_weights(model.model, config), partial(make_optimizer, model, config.optimizer)
    parallelism.place(model, lambda send: load(take=send if streams else None), optimizer)
    if ranks.device.type == "cpu":
        keep_freed_memory()
        limit_kernel_caches(spec.settings.tokens_per_micro_batch * config.trainer.context_parallel)
    return model
