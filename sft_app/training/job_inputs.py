"""A job's config, data and model on every rank. Rank 0 resolves them, and the others fetch only what they lack."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sft_app.checkpoint.identity import data_identity, model_identity, with_pinned_revisions
from sft_app.config import Config
from sft_app.console import ProgressCallback
from sft_app.data.sources.files import Source, find_sources
from sft_app.data.store.format import digest
from sft_app.distributed.agreement import require_same, require_same_config
from sft_app.distributed.ranks import Ranks
from sft_app.hub.calls import turn_off_telemetry
from sft_app.hub.models import fetch_model
from sft_app.training.build import RunSpec, prepare_run


def prepare_job(
    config: Config, ranks: Ranks, progress: ProgressCallback | None, saved: Mapping[str, Any] | None = None
) -> RunSpec:
    """`draw_up` on all ranks, which have to agree. `saved` is the config whose Hub commits rank 0 keeps."""
    if ranks.rank > 0:
        turn_off_telemetry()
    require_same_config(config, ranks)
    pinned = ranks.on_rank_zero(lambda: with_pinned_revisions(config, saved))
    sources = _hashed(_find_sources(pinned, ranks), ranks)
    require_same(
        ranks,
        {f"data of source '{source.name}'": source.fingerprint for source in sources},
        what="other data",
        fix="Put the data and any system prompt file on a disk that all nodes share, or copy them to each node again.",
    )
    spec = ranks.on_all_ranks(lambda: prepare_run(pinned, ranks, progress, sources))
    if ranks.world_size > 1:
        require_same(
            ranks,
            ranks.on_all_ranks(lambda: _identity(spec)),
            what="another model, corpus or plan",
            fix="Give every node the same model folder, template, library versions and kind of GPU.",
        )
    return spec


def _find_sources(config: Config, ranks: Ranks) -> list[Source]:
    first = ranks.on_all_ranks(lambda: find_sources(config.data) if ranks.rank == 0 else [])
    resolutions = ranks.on_rank_zero(lambda: {source.name: source.resolution for source in first if source.resolution})

    def fetch() -> list[Source]:
        fetch_model(config.model)
        return first or find_sources(config.data, resolutions)

    return ranks.in_turn(fetch)


def _hashed(sources: list[Source], ranks: Ranks) -> list[Source]:
    """Each copy of the files is hashed in full, by the first rank that sees it: on a shared disk, by rank 0 alone."""
    copies = [digest(source.name, source.stamps) for source in sources]
    taken = {copy for earlier in ranks.gather(copies, long_timeout=True)[: ranks.rank] for copy in earlier}
    own = {copy: source for copy, source in zip(copies, sources, strict=True) if copy not in taken}
    shares = ranks.gather(ranks.on_all_ranks(lambda: {copy: source.hash_files() for copy, source in own.items()}))
    hashes = {copy: found for share in shares for copy, found in share.items()}
    return [replace(source, hashes=hashes[copy]) for copy, source in zip(copies, sources, strict=True)]


def _identity(spec: RunSpec) -> dict[str, str]:
    data, plan = spec.data, spec.plan
    return {
        **model_identity(spec.config),
        **data_identity(data, plan),
        "training tokens": data.train.fingerprint,
        "validation tokens": data.validation.fingerprint,
        "total steps": str(plan.total_steps),
        "precision": spec.precision,
    }
