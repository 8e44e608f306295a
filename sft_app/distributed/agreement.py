"""What all ranks of a job must have in common. A difference is refused before step 1."""

import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sft_app.config import Config
from sft_app.distributed.ranks import Ranks
from sft_app.errors import InputError
from sft_app.storage import writing
from sft_app.storage.urls import Location, Url

# These may differ: only rank 0's value counts, or they contain the default run_dir, which each rank names by its clock.
_UNCOMPARED_KEYS = ("name", "run_dir", "data.cache_dir", "logger", "loggers", "callbacks")
# A network file system may show another node's new file late.
VISIBLE_WITHIN_SECONDS = 60.0
_POLL_SECONDS = 0.5
_SHOWN_CHARACTERS = 40


def require_same(ranks: Ranks, values: Mapping[str, str], *, what: str, fix: str) -> None:
    views = ranks.gather((socket.gethostname(), dict(values)), long_timeout=True)
    first = views[0][1]
    for rank, (host, view) in enumerate(views):
        listing = "".join(
            f"\n  {name}: {_shown(view.get(name))}, and on rank 0 {_shown(first.get(name))}"
            for name in sorted(view.keys() | first.keys())
            if view.get(name) != first.get(name)
        )
        if listing:
            raise InputError(f"Rank {rank}, on {host}, has {what} than rank 0:{listing}\n{fix}").as_collective()


def require_same_config(config: Config, ranks: Ranks) -> None:
    fix = "Start every node with the same overrides, recipes and version of sft-app."
    require_same(ranks, dict(_settings(asdict(config))), what="another config", fix=fix)


def require_shared_run_dir(run_dir: Location, ranks: Ranks) -> None:
    """Each rank writes its part of a checkpoint into `run_dir`, and any rank may have to read it."""
    if isinstance(run_dir, Url):
        _require_bucket(run_dir, ranks)
        return
    if ranks.world_size == 1:
        return

    def write_marker() -> Path:
        marker = run_dir / f".shared-{uuid.uuid4().hex}"
        with writing(marker):
            marker.touch()
        return marker

    def find_marker() -> None:
        deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
        # Listing the folder makes NFS look again, where asking for one name may get a cached answer.
        while marker not in run_dir.glob(".shared-*"):
            if time.monotonic() >= deadline:
                raise InputError(
                    f"Rank {ranks.rank}, on {socket.gethostname()}, does not see what rank 0 writes to "
                    f"{run_dir.absolute()}, so no checkpoint could be saved. "
                    "Put run_dir on a disk that all nodes share, under the same path, or in a bucket."
                )
            time.sleep(_POLL_SECONDS)

    marker = ranks.on_rank_zero(write_marker)
    try:
        ranks.share_errors(find_marker)
    finally:
        if ranks.rank == 0:
            marker.unlink(missing_ok=True)


def _require_bucket(run_dir: Url, ranks: Ranks) -> None:
    marker = ranks.on_rank_zero(lambda: run_dir / f".shared-{uuid.uuid4().hex}")
    rank_marker = Url(f"{marker.address}-{ranks.rank}")

    def find_first() -> None:
        if not Url(f"{marker.address}-0").is_file():
            raise InputError(f"Rank {ranks.rank} does not see what rank 0 writes to {run_dir}. Check its endpoint.")

    ranks.share_errors(lambda: rank_marker.write_bytes(b"sft_app"))
    ranks.share_errors(find_first)
    ranks.share_errors(rank_marker.unlink)


def _settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if (key := f"{prefix}{name}") not in _UNCOMPARED_KEYS:
            yield from _settings(value, f"{key}.") if isinstance(value, dict) else [(key, repr(value))]


def _shown(value: str | None) -> str:
    if value is None:
        return "absent"
    return value if len(value) <= _SHOWN_CHARACTERS else f"…{value[-_SHOWN_CHARACTERS:]}"
