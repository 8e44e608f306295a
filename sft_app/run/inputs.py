"""A job's config, data and model on every rank. Rank 0 resolves them, and the others fetch only what they lack."""

from dataclasses import replace
from typing import Any

from sft_app.autotune.hyperparameters import context_length, prepare_for, with_hyperparameters, with_saved_choices
from sft_app.checkpoint.checkpoints import has_begun
from sft_app.checkpoint.identity import run_identity, with_pinned_revisions
from sft_app.checkpoint.run_folder import require_record
from sft_app.config import Config
from sft_app.config.saved import read_saved
from sft_app.console import tokenizing_progress
from sft_app.data.general.replay import prompts_fingerprint, with_replay
from sft_app.data.hashing import digest
from sft_app.data.prepare import PreparedData
from sft_app.data.sources.files import Source, find_sources
from sft_app.data.transform import Transform
from sft_app.distributed.agreement import require_same, require_same_config
from sft_app.distributed.ranks import Ranks
from sft_app.hub.calls import turn_off_telemetry
from sft_app.hub.models import fetch_model
from sft_app.packing.plan import Plan
from sft_app.packing.planning import plan_run
from sft_app.run.replay import base_answers, saved_answers
from sft_app.storage.urls import Location, location


def prepare_inputs(config: Config, ranks: Ranks) -> tuple[Config, PreparedData, Plan]:
    """The config with its Hub commits and its numbers, the corpus and the plan. All ranks have to call this."""
    if ranks.rank > 0:
        turn_off_telemetry()
    require_same_config(config, ranks)
    pinned = ranks.on_rank_zero(lambda: with_pinned_revisions(with_saved_settings(config), _earlier_config(config)))
    sources = _hashed(_find_sources(pinned, ranks), ranks)
    require_same(
        ranks,
        {f"data of source '{source.name}'": source.fingerprint for source in sources},
        what="other data",
        fix="Put the data and any system prompt file on a disk that all nodes share, or copy them to each node again.",
    )

    context = ranks.share_errors(lambda: context_length(pinned.model))  # a wrong model is named before any tokenizing
    data = _prepared(pinned, sources, context, ranks)
    pinned = ranks.share_errors(lambda: with_hyperparameters(pinned, data))
    if pinned.retain.replays:
        data = _with_replay(pinned, data, ranks)
    plan = ranks.share_errors(lambda: plan_run(pinned.planning, data))
    if ranks.world_size > 1:
        require_same(
            ranks,
            ranks.share_errors(lambda: _identity(pinned, data, plan)),
            what="another model, corpus or plan",
            fix="Give every node the same model folder, template, and library versions.",
        )
    return pinned, data, plan


def _prepared(config: Config, sources: list[Source], context: int | None, ranks: Ranks) -> PreparedData:
    def prepare(transform: Transform) -> PreparedData:
        with tokenizing_progress() as progress:
            return prepare_for(
                config,
                context=context,
                progress=progress if ranks.rank == 0 else None,
                sources=sources,
                transform=transform,
                saved_identity=saved_identity,
            )

    transform, saved_identity = (
        Transform(config.data.transform),
        ranks.on_rank_zero(lambda: read_saved_identity(config)),
    )
    if not transform:
        return ranks.share_errors(lambda: prepare(transform))
    # Rank 0 runs the transform. Another rank does so only if its own cache lacks that output.
    first = ranks.share_errors(lambda: prepare(transform) if ranks.rank == 0 else None)
    recorded = ranks.gather(first.identity if first else {})[0]
    return ranks.in_turn(lambda: first or prepare(replace(transform, recorded=recorded)))


def _with_replay(config: Config, data: PreparedData, ranks: Ranks) -> PreparedData:
    def answers() -> str:
        plan_run(config.planning, data)  # a wrong setting is named before any weights load
        return saved_answers(_earlier_run(config)) or base_answers(config, data, ranks.device)

    prompts = ranks.on_rank_zero(lambda: prompts_fingerprint(config.retain.path, config.data))
    text = ranks.on_rank_zero(answers)
    return ranks.share_errors(lambda: with_replay(data, config.data, text, prompts))


def _earlier_config(config: Config) -> dict[str, Any] | None:
    return read_saved(folder) if (folder := _earlier_run(config)) else None


def with_saved_settings(config: Config) -> Config:
    """With the numbers that `auto` stood for in the run that this one goes on with, if there is one."""
    return with_saved_choices(config, _earlier_config(config))


def read_saved_identity(config: Config) -> dict[str, str]:
    """Of the run that this one goes on with. Empty for a new one."""
    return require_record(folder).identity if (folder := _earlier_run(config)) else {}


def _earlier_run(config: Config) -> Location | None:
    """The run that this one resumes or branches, if any."""
    folders = [location(config.run_dir)]
    if config.checkpoint.resume_from:
        folders.append(location(config.checkpoint.resume_from).resolve().parent.parent)
    return next(filter(has_begun, folders), None)


def _find_sources(config: Config, ranks: Ranks) -> list[Source]:
    first = ranks.share_errors(lambda: find_sources(config.data) if ranks.rank == 0 else [])
    resolutions = ranks.on_rank_zero(lambda: {source.name: source.resolution for source in first if source.resolution})

    def fetch() -> list[Source]:
        for model in filter(None, (config.model, config.teacher)):
            fetch_model(model)
        return first or find_sources(config.data, resolutions)

    return ranks.in_turn(fetch)


def _hashed(sources: list[Source], ranks: Ranks) -> list[Source]:
    """Each copy of the files is hashed in full, by the first rank that sees it: on a shared disk, by rank 0 alone."""
    copies = [digest(source.name, source.stamps) for source in sources]
    taken = {copy for earlier in ranks.gather(copies, long_timeout=True)[: ranks.rank] for copy in earlier}
    unhashed = {copy: source for copy, source in zip(copies, sources, strict=True) if copy not in taken}
    shares = ranks.gather(ranks.share_errors(lambda: {copy: source.hash_files() for copy, source in unhashed.items()}))
    hashes = {copy: found for share in shares for copy, found in share.items()}
    return [replace(source, hashes=hashes[copy]) for copy, source in zip(copies, sources, strict=True)]


def _identity(config: Config, data: PreparedData, plan: Plan) -> dict[str, str]:
    return {
        **run_identity(config, data, plan),
        "training tokens": data.train.fingerprint,
        "validation tokens": data.validation.fingerprint,
        **{f"data.val_sets.{name}": corpus.fingerprint for name, corpus in data.val_sets.items()},
        "total steps": str(plan.total_steps),
    }
