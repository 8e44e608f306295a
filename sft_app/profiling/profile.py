"""Profiles a run before it starts: lengths, waste under each packing strategy, the plan and the memory."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from sft_app.autotune.host import HostEstimate, estimate_host
from sft_app.autotune.hyperparameters import automatic_keys, context_length, describe_choices, with_hyperparameters
from sft_app.autotune.job import Job, Workload
from sft_app.autotune.memory import MemoryEstimate, estimate_memory
from sft_app.autotune.search import choose_settings
from sft_app.config import Config
from sft_app.data.prepare import PreparedData, prepare_data
from sft_app.data.transform import Transform
from sft_app.errors import InputError
from sft_app.model.packability import first_open_mode, ruled_out_modes
from sft_app.model.traits import hidden_size
from sft_app.model.weights.configs import load_model_config
from sft_app.model.weights.trainable import trainable_model
from sft_app.notices import Notice, texts, warning
from sft_app.packing.plan import MixRow, Plan
from sft_app.packing.planning import (
    CUTTING,
    NoSamples,
    filler_advice,
    layout_options,
    longest_piece,
    plan_run,
    sharing_gain,
)
from sft_app.packing.replay import USUAL_FRACTION
from sft_app.profiling.advice import Recommendation, recommend, step_advice
from sft_app.profiling.forecast import Forecast, estimate_notices, estimated_job, forecast
from sft_app.profiling.images import ImageProfile, profile_images
from sft_app.profiling.layouts import FILL_EDGES, Simulation, StrategyProfile
from sft_app.profiling.lengths import Group, LengthSurvey, groups_by
from sft_app.run.spec import require_splittable, teacher_shape, vocabulary_of, workload_of
from sft_app.run.startup import reason_not_to_share

FORMAT_VERSION = 1
SHARING = "bfd + shared prefixes"
_STRATEGIES = ("pad", "bucket", "bfd", SHARING, "bfd_split", "wrapped")


@dataclass(frozen=True)
class RunProfile(StrategyProfile):
    """The run as configured."""

    strategy: str
    share_prefixes: bool
    sharing_gain: float  # computed tokens without sharing ÷ those with it, whether or not this run shares
    mix: list[MixRow]
    mix_unit: str
    per_step: list[dict[str, float]]  # under the names of metrics.jsonl


@dataclass(frozen=True)
class Profile:
    format_version: int
    model: str
    max_length: int
    tokens_per_step: int
    tokens_per_micro_batch: int
    ranks: int
    picked: str  # what `auto` stands for, in words
    rows: dict[str, int]  # how many were read, and how many each stage dropped
    groups: dict[str, dict[str, Group]]  # by "overall", "domain", "source" and "column:<name>", then by value
    length_edges: list[int]  # of each group's histogram
    fill_edges: list[float]
    strategies: dict[str, StrategyProfile]
    run: RunProfile | None  # None if `max_length` leaves nothing to train on
    images: ImageProfile | None  # None if the data has none
    memory: MemoryEstimate
    host: HostEstimate | None  # None if there is nothing to train on
    forecast: Forecast | None  # on the card that `profile.gpu` names
    recommendation: Recommendation
    notices: list[Notice]

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        del content["notices"]
        return content | {"warnings": texts(self.notices, warnings=True)}


def profile_run(config: Config, data: PreparedData) -> Profile:
    for name in config.profile.group_by:
        if not any(data.rendered.column(name)):
            raise InputError(f"profile.group_by names '{name}', but no row has a short value in such a column.")
    automatic, config = automatic_keys(config), with_hyperparameters(config, data)
    planning = config.planning
    vocabulary = vocabulary_of(data, load_model_config(config.model), config.model.adapter)
    model = trainable_model(config, vocabulary, torch.float32, empty=True)
    notices: list[Notice] = []
    if config.retain.replays:
        share = USUAL_FRACTION if config.retain.fraction == "auto" else config.retain.fraction
        notices.append(
            warning(
                "no_replay",
                f"These figures leave out retain=replay, which usually adds {share / (1 - share):.0%} of tokens.",
            )
        )
    try:
        plan = plan_run(config.planning, data)
    except NoSamples as error:
        plan = None
        notices.append(warning("no_samples", str(error)))

    job, asked = _job(config, data, plan, model), config.batch
    notices += estimate_notices(job)
    settings = choose_settings(job)
    config = replace(config, batch=replace(asked, tokens_per_micro_batch=settings.tokens_per_micro_batch))

    keys = ["overall", "domain", "source", *(f"column:{name}" for name in config.profile.group_by)]
    members = {key: groups_by(data.rendered, key) for key in keys}
    survey = LengthSurvey(data.rendered, planning.max_length)
    groups = {
        key: {name: survey.describe(samples) for name, samples in by_name.items()} for key, by_name in members.items()
    }
    strategies = {}
    for strategy, simulation in _simulations(config, data, model, job.ranks, notices):
        strategies[strategy] = simulation.overall()
        for key, by_name in members.items():
            for name, samples in by_name.items():
                groups[key][name].strategies[strategy] = simulation.of_group(samples)

    run, recommendation = None, recommend(asked, automatic, data.rendered, context_length(config.model))
    if plan is not None:
        gain = strategies["bfd"].computed_tokens / strategies[SHARING].computed_tokens if SHARING in strategies else 1.0
        run = _as_configured(config, data, plan, model, job.ranks, gain, notices)
        width, allowed = hidden_size(model.config), 1 / (1 - groups["overall"]["all"].shared_prefix_share)
        options = layout_options(config.planning, hidden_size=width, world_size=job.ranks, share_prefixes=True)
        if (
            run.share_prefixes
            and config.packing.plan_trees
            and (advice := step_advice(data.train, plan, options, allowed))
        ):
            recommendation.reasons.append(advice)
    return Profile(
        format_version=FORMAT_VERSION,
        model=config.model.name,
        max_length=planning.max_length,
        tokens_per_step=planning.tokens_per_step,
        tokens_per_micro_batch=config.tokens_per_micro_batch,
        ranks=job.ranks,
        picked=describe_choices(automatic, config, data, plan) if plan else "",
        rows=data.rows,
        groups=groups,
        length_edges=survey.histogram_edges.tolist(),
        fill_edges=FILL_EDGES.tolist(),
        strategies=strategies,
        run=run,
        images=profile_images(config.model, data),
        memory=estimate_memory(job, settings),
        host=estimate_host(job, settings, plan, validates=bool(len(data.validation))) if plan else None,
        forecast=forecast(job, settings, computed_tokens=run.computed_tokens) if run and config.profile.gpu else None,
        recommendation=recommendation,
        notices=notices,
    )


def _job(config: Config, data: PreparedData, plan: Plan | None, model: Any) -> Job:
    if plan is None:
        return estimated_job(config, model, Workload(1, config.planning.tokens_per_step, data.max_length))
    job = estimated_job(config, model, workload_of(config, data, plan))
    job = replace(job, teacher=teacher_shape(config, data, job.workload.longest))
    if job.limit_gib is None or not job.is_packed(job.workload.longest):
        return job
    options = layout_options(
        config.planning, hidden_size=hidden_size(model.config), world_size=job.ranks, share_prefixes=True
    )
    options = replace(options, tokens_per_micro_batch=choose_settings(job).tokens_per_micro_batch * job.context)
    if reason_not_to_share(config, data, plan, model, options):
        return job
    return replace(job, workload=replace(job.workload, sharing_gain=sharing_gain(data.train, plan, options)))


def _simulations(
    config: Config, data: PreparedData, model: Any, world_size: int, notices: list[Notice]
) -> Iterator[tuple[str, Simulation]]:
    """Simulates each strategy. Those that cut samples get a second corpus, which keeps the overlong samples."""
    corpora = {config.packing.cuts_samples: data}
    transform = Transform(config.data.transform, data.identity)
    plans: dict[str, Plan] = {}
    left_out: dict[str, list[str]] = {}
    for name in _STRATEGIES:
        strategy = "bfd" if name == SHARING else name
        variant = replace(config.planning, packing=replace(config.packing, strategy=strategy))
        cuts, cutting = variant.packing.cuts_samples, CUTTING.get(strategy, "none")
        if cuts and data.rendered.has_images and cuts not in corpora:
            continue
        if cuts not in corpora:
            corpora[cuts] = prepare_data(
                config.data, config.model, keep_long=cuts, enforce_limits=False, transform=transform
            )
        try:
            plans[cutting] = plans.get(cutting) or plan_run(variant, corpora[cuts])
        except InputError as error:
            # `profile_run` already warns if the configured corpus is empty.
            if not (isinstance(error, NoSamples) and corpora[cuts] is data):
                left_out.setdefault(str(error), []).append(name)
            continue
        options = layout_options(
            variant, hidden_size=hidden_size(model.config), world_size=world_size, share_prefixes=name == SHARING
        )
        yield name, Simulation(corpora[cuts], plans[cutting], options)
    notices += [warning("no_figures", f"No figures for {', '.join(names)}: {why}") for why, names in left_out.items()]


def _as_configured(
    config: Config, data: PreparedData, plan: Plan, model: Any, world_size: int, gain: float, notices: list[Notice]
) -> RunProfile:
    """Simulates the configured run. It picks the mode as the start-up check does, and assumes that the check passes."""
    longest = longest_piece(data, plan.options)
    ruled_out = ruled_out_modes(model, longest=longest, pack_length=config.planning.tokens_per_whole_micro_batch)
    require_splittable(config, model, longest)
    mode = first_open_mode(ruled_out)
    if mode != "packed":
        notices.append(warning("not_packable", f"{config.model.name} cannot be packed exactly: {ruled_out['packed']}."))
    options = layout_options(
        config.planning, hidden_size=hidden_size(model.config), world_size=world_size, mode=mode, share_prefixes=False
    )
    share = mode == "packed" and not reason_not_to_share(config, data, plan, model, options)
    options = replace(options, share_prefixes=share)
    notices += plan.notices
    if advice := filler_advice(data.train, plan, options):
        notices.append(advice)
    simulation = Simulation(data, plan, options)
    return RunProfile(
        **vars(simulation.overall()),
        strategy=options.strategy,
        share_prefixes=share,
        sharing_gain=gain,
        mix=plan.mix,
        mix_unit=plan.mix_unit,
        per_step=simulation.step_metrics,
    )
