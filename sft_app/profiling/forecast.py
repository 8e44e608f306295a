"""What `auto` would pick on a named card, whether that fits, and the hours and cost. All of it is estimated."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from sft_app.autotune.cards import CPU, card_like, named_card
from sft_app.autotune.job import Job, ModelShape, Settings, Workload
from sft_app.autotune.remedies import remedies
from sft_app.autotune.search import USABLE_SHARE, describe, gib, open_strategies, sharded_in_fp32_if_needed
from sft_app.autotune.speed import step_seconds
from sft_app.config import Config
from sft_app.distributed.mesh import ParallelDims
from sft_app.distributed.parallelism import choose_parallelism
from sft_app.distributed.placement import Placement
from sft_app.errors import InputError
from sft_app.notices import Notice, warning

# How much slower a real step is than the estimate, which assumes efficient kernels: at least, and at most.
SLOWDOWN = (1.1, 1.7)


@dataclass(frozen=True)
class Forecast:
    gpu: str
    limit_gib: float
    fits: str  # "yes", "barely" (only a trial can tell) or "no"
    settings: Settings
    settings_text: str
    remedies: list[str]  # changes that would make it fit
    hours: tuple[float, float] | None  # of training steps alone
    cost: tuple[float, float] | None
    network_gbps: float | None  # of a node, if there are several


def estimated_job(config: Config, model: Any, workload: Workload) -> Job:
    """The job on an assumed GPU. No device is at hand, so `trainer.precision=auto` means bf16 if that GPU has it."""
    trainer, name = config.trainer, config.profile.gpu
    card = named_card(name) if name else CPU if trainer.accelerator == "cpu" else card_like("")
    without_bf16 = "32-true" if choose_parallelism(trainer, world_size=2).is_sharded else "16-mixed"
    precision = {"auto": "bf16-mixed" if card.has_bf16 else without_bf16}.get(trainer.precision, trainer.precision)
    if precision == "bf16-mixed" and not card.has_bf16:
        raise InputError(f"A {card.name} has no bf16. Use trainer.precision=16-mixed or trainer.precision=32-true.")
    limit_gib = trainer.memory_limit_gib or (card.memory_gib if name else None)
    per_node, nodes = trainer.assumed_layout
    ParallelDims.of(trainer, trainer.strategy, Placement("self", ranks_per_node=per_node, nodes=nodes))
    strategies = open_strategies(trainer, ranks_per_node=per_node, nodes=nodes, precision=precision)
    job = Job(config, ModelShape.of(model), workload, precision, card, limit_gib, per_node, nodes, strategies)
    return sharded_in_fp32_if_needed(job)


def estimate_notices(job: Job) -> list[Notice]:
    """A warning if the model has hybrid layers, for which the estimates are less reliable."""
    if job.mixers.uncounted:
        text = (
            "The estimates take some of this model's layers for plain attention, which they are not. "
            "Memory and time can be several times higher."
        )
    elif job.mixers.counted:
        text = (
            "The memory estimate is for this hybrid in plain PyTorch; its kernels need less. "
            "Without them, a step can take twice the estimated time, and very short samples twice the memory."
        )
    else:
        return []
    return [warning("hybrid_estimate", f"{text} `train` tries its settings first.")]


def forecast(job: Job, settings: Settings, *, computed_tokens: int) -> Forecast:
    """`computed_tokens` are the whole run's, with padding and without the prefixes that are shared."""
    assert job.limit_gib is not None
    share, work = gib(job, settings) / job.limit_gib, job.workload
    fits = "yes" if share <= USABLE_SHARE else "barely" if share <= 1 else "no"
    hours = cost = None
    if fits != "no":
        mean_step = round(computed_tokens * work.sharing_gain / work.steps)
        best = step_seconds(replace(job, workload=replace(work, tokens_per_step=mean_step)), settings) * work.steps
        hours = SLOWDOWN[0] * best / 3600, SLOWDOWN[1] * best / 3600
        if price := job.config.profile.price_per_hour:
            cost = hours[0] * job.ranks * price, hours[1] * job.ranks * price
    changes = [] if fits == "yes" else list(islice(remedies(job), 3))
    network = job.node_network_gbps if job.nodes > 1 else None
    text = describe(settings, job.shape.layers)
    return Forecast(job.card.name, job.limit_gib, fits, settings, text, changes, hours, cost, network)
