"""A job's config, data and model on every rank. Rank 0 resolves them, and the others fetch only what they lack."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sft_app.config import Config
from sft_app.data.sources import Source, find_sources
from sft_app.data.store import digest
from sft_app.hub.calls import turn_off_telemetry
from sft_app.hub.models import fetch_model
from sft_app.training.agreement import require_same, require_same_config
from sft_app.training.build import Blueprint, TokenizingProgress, draw_up
from sft_app.training.identity import data_identity, model_identity, with_pinned_revisions
from sft_app.training.ranks import Ranks


def prepare_job(
    config: Config, ranks: Ranks, progress: TokenizingProgress | None, saved: Mapping[str, Any] | None = None
) -> Blueprint:
    """`draw_up` on all ranks, which have to agree. `saved` is the config whose Hub commits rank 0 keeps."""
    if ranks.rank > 0:
        turn_off_telemetry()
    require_same_config(config, ranks)
    pinned = ranks.on_first(lambda: with_pinned_revisions(config, saved))
    sources = _hashed(_find_sources(pinned, ranks), ranks)
    require_same(
        ranks,
        {f"data of source '{source.name}'": source.fingerprint for source in sources},
        what="other data",
        fix="Put the data and any system prompt file on a disk that all nodes share, or copy them to each node again.",
    )
    blueprint = ranks.together(lambda: draw_up(pinned, ranks, progress, sources))
    if ranks.world_size > 1:
        require_same(
            ranks,
            ranks.together(lambda: _identity(blueprint)),
            what="another model, corpus or plan",
            fix="Give every node the same model folder, template, library versions and kind of GPU.",
        )
    return blueprint


def _find_sources(config: Config, ranks: Ranks) -> list[Source]:
    first = ranks.together(lambda: find_sources(config.data) if ranks.rank == 0 else [])
    resolutions = ranks.on_first(lambda: {source.name: source.resolution for source in first if source.resolution})

    def fetch() -> list[Source]:
        fetch_model(config.model)
        return first or find_sources(config.data, resolutions)

    return ranks.in_turn(fetch)


def _hashed(sources: list[Source], ranks: Ranks) -> list[Source]:
    """Each copy of the files is hashed in full, by the first rank that sees it: on a shared disk, by rank 0 alone."""
    copies = [digest(source.name, source.stamps) for source in sources]
    taken = {copy for earlier in ranks.gather(copies, patient=True)[: ranks.rank] for copy in earlier}
    own = {copy: source for copy, source in zip(copies, sources, strict=True) if copy not in taken}
    shares = ranks.gather(ranks.together(lambda: {copy: source.hash_files() for copy, source in own.items()}))
    hashes = {copy: found for share in shares for copy, found in share.items()}
    return [replace(source, hashes=hashes[copy]) for copy, source in zip(copies, sources, strict=True)]


def _identity(blueprint: Blueprint) -> dict[str, str]:
    data, plan = blueprint.data, blueprint.plan
    return {
        **model_identity(blueprint.config),
        **data_identity(data, plan),
        "training tokens": data.train.fingerprint,
        "validation tokens": data.validation.fingerprint,
        "total steps": str(plan.total_steps),
        "precision": blueprint.precision,
    }
