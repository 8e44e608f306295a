"""`auto`: the fastest settings that fit, among those that the user left open."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse, islice, product

from sft_app.autotune.cards import CPU
from sft_app.autotune.job import Job, Settings
from sft_app.autotune.memory import estimate_memory
from sft_app.autotune.speed import step_seconds
from sft_app.config.training import TrainerConfig
from sft_app.distributed.expert_parallel import spreading_obstacle
from sft_app.errors import InputError

# The fraction of the memory limit that tensors may take. The rest is for fragmentation and CUDA's libraries.
USABLE_SHARE = 0.9
# An estimate has to exceed the limit by this much before a job is refused without a trial.
SURELY_TOO_LARGE = 1.1
_COMPILE_SECONDS = {"cpu": 120, "gpu": 60}
# DDP also serves generation and every optimizer, so sharding has to be this much faster to replace it.
_SHARDING_MARGIN = 1.1
# Settings that are this close to the fastest count as equal, and the leanest of them is taken.
_EQUALLY_FAST = 1.01
_ROUNDS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_MOST_TOKENS = 2**16


def open_strategies(trainer: TrainerConfig, *, ranks_per_node: int, nodes: int, precision: str) -> tuple[str, ...]:
    if trainer.deepspeed_stage:
        return (trainer.strategy,)
    if trainer.cpu_offload or trainer.least_expert_parallel > 1:
        return ("hsdp",) if trainer.strategy == "hsdp" else ("fsdp",)
    if ranks_per_node * nodes == 1:
        return ("single",)
    if trainer.strategy != "auto":
        return (trainer.strategy,)
    if precision == "16-mixed":  # FSDP cannot scale a loss
        return ("ddp",)
    has_groups = min(nodes, ranks_per_node) > 1 and ranks_per_node % trainer.context_parallel == 0
    return ("ddp", "hsdp", "fsdp") if has_groups else ("ddp", "fsdp")


def with_open_strategies(job: Job) -> Job:
    layout = {"ranks_per_node": job.ranks_per_node, "nodes": job.nodes}
    return replace(job, strategies=open_strategies(job.config.trainer, **layout, precision=job.precision))


def sharded_in_fp32_if_needed(job: Job) -> Job:
    """FSDP cannot scale an fp16 loss, so an automatic precision becomes fp32 if the model does not fit under DDP."""
    trainer = job.config.trainer
    is_open = (trainer.precision, trainer.strategy, job.precision) == ("auto", "auto", "16-mixed") and job.ranks > 1
    if not (is_open and job.limit_gib and gib(job, choose_settings(job)) > USABLE_SHARE * job.limit_gib):
        return job
    return with_open_strategies(replace(job, precision="32-true"))


def choose_settings(job: Job, allowance_gib: float | None = None) -> Settings:
    """The fastest settings within `allowance_gib` (by default the usable part of the limit), or else the leanest."""
    model = job.config.model
    offloads = model.offload_activations is True
    if job.limit_gib is None:
        strategy, recomputed = job.strategies[0], job.shape.layers * (offloads or model.gradient_checkpointing is True)
        tokens, ways = job.config.tokens_per_micro_batch, _expert_ways(job, strategy)[0]
        return Settings(strategy, tokens, recomputed, False, model.compile is True, ways, offloads)
    allowance = USABLE_SHARE * job.limit_gib if allowance_gib is None else allowance_gib
    best = _compiled_if_it_pays(job, allowance, offloads=offloads)
    may_offload = model.offload_activations == "auto" and job.card is not CPU and best.recomputed_layers
    if may_offload and gib(job, best) > allowance:
        return _compiled_if_it_pays(job, allowance, offloads=True)
    return best


def _compiled_if_it_pays(job: Job, allowance: float, *, offloads: bool) -> Settings:
    asked = job.config.model.compile
    best = _fastest(job, allowance, compile=asked is True, offloads=offloads)
    if asked != "auto" or not job.is_packed(best.tokens_per_micro_batch):
        return best
    compiled = _fastest(job, allowance, compile=True, offloads=offloads)
    # This counts the whole run and not what is left of it, so that a resumed run makes the same choice.
    saved = (step_seconds(job, best) - step_seconds(job, compiled)) * job.workload.steps
    pays = saved > _COMPILE_SECONDS["cpu" if job.card is CPU else "gpu"]
    return compiled if pays and gib(job, compiled) <= max(allowance, gib(job, best)) else best


def gib(job: Job, settings: Settings) -> float:
    return estimate_memory(job, settings).total_gib


def describe(settings: Settings, layers: int) -> str:
    recomputed = settings.recomputed_layers
    parts = [
        f"micro-batches of {settings.tokens_per_micro_batch:,} tokens",
        f"{recomputed} of {layers} layers recomputed" if recomputed else "no recomputation",
        "compiled" if settings.compile else "not compiled",
    ]
    parts += ["activations offloaded"] * settings.offload_activations
    if settings.strategy != "single":
        name = "DeepSpeed" if settings.strategy == "deepspeed" else settings.strategy.upper()
        parts.append(name + " with weights kept gathered" * settings.keep_gathered)
    parts += [f"experts spread over {settings.expert_ways} ranks"] * (settings.expert_ways > 1)
    return ", ".join(parts)


def _fastest(job: Job, allowance: float, *, compile: bool, offloads: bool) -> Settings:
    candidates = [_with_least_recomputation(job, allowance, option) for option in _layouts(job, compile, offloads)]
    sizes = {option: gib(job, option) for option in candidates}
    seconds = {
        option: step_seconds(job, option) * (1 if option.strategy == job.strategies[0] else _SHARDING_MARGIN)
        for option in candidates
        if sizes[option] <= allowance
    }
    fast = [option for option in seconds if seconds[option] <= _EQUALLY_FAST * min(seconds.values())]
    # The estimate assumes that all-gathers overlap well. On a slow link they do not, so fewer of them win a tie.
    gathered = [option for option in fast if option.keep_gathered]
    return min(gathered or fast or candidates, key=sizes.__getitem__)


def _layouts(job: Job, compile: bool, offloads: bool) -> Iterator[Settings]:
    ways = {strategy: _expert_ways(job, strategy) for strategy in job.strategies}
    for tokens, strategy in product(_micro_batch_sizes(job), job.strategies):
        can_keep = job.shards(strategy) > 1 and not job.config.trainer.deepspeed_stage
        for keep_gathered, expert_ways in product((False, True)[: 1 + can_keep], ways[strategy]):
            yield Settings(strategy, tokens, 0, keep_gathered, compile, expert_ways, offloads)


def _expert_ways(job: Job, strategy: str) -> list[int]:
    """`auto` spreads experts within a node, where exchanging every token is fast."""
    if job.expert_ways:
        return [job.expert_ways]
    asked, shards = job.config.trainer.expert_parallel, job.shards(strategy)
    obstacle = partial(spreading_obstacle, job.config, job.shape.model, shards=shards)
    if asked != "auto":
        if asked > 1 and (reason := obstacle(asked)):
            raise InputError(f"trainer.expert_parallel={asked} cannot be used: {reason}. Change it, or leave it out.")
        return [asked]
    if job.card is CPU or job.config.trainer.deepspeed_stage or not job.shape.experts.layers:
        return [1]
    in_node = (ways for ways in range(job.ranks_per_node, 1, -1) if job.ranks_per_node % ways == 0)
    return [1, *islice(filterfalse(obstacle, in_node), 1)]


def _micro_batch_sizes(job: Job) -> list[int]:
    """Sizes that divide a rank's share of a step evenly, in whole packs where they hold one."""
    config, longest = job.config, max(2, -(-job.workload.longest // job.context))
    if config.batch.tokens_per_micro_batch != "auto":
        return [config.tokens_per_micro_batch]
    pack, share = -(-job.pack_length // job.context), -(-job.workload.tokens_per_step // job.ranks)
    sizes = {longest, max(longest, pack)}
    for rounds in _ROUNDS:
        tokens = -(-share // rounds)
        unit = pack if tokens > pack // 2 else 256
        sizes.add(max(longest, -(-tokens // unit) * unit))
    # A larger batch of padded rows has more padding, and some models can be packed only up to a length.
    most = max(longest, pack, _MOST_TOKENS) if job.is_packed(longest) else max(longest, pack)
    allowed = sorted(size for size in sizes if size <= most)
    if job.is_packed(longest):
        allowed = allowed[: bisect_left(allowed, True, key=lambda size: not job.is_packed(size))]
    return allowed


def _with_least_recomputation(job: Job, allowance: float, settings: Settings) -> Settings:
    asked, layers = job.config.model.gradient_checkpointing, job.shape.layers
    if asked is False or not job.shape.model.supports_gradient_checkpointing:
        return settings
    counts = [layers] if asked is True or settings.offload_activations else range(layers + 1)
    options = [replace(settings, recomputed_layers=count) for count in counts]
    return next((option for option in options if gib(job, option) <= allowance), options[-1])
