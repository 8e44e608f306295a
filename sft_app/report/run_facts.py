"""What the loggers and the report say about a run, beside its metrics."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, fields
from typing import Any, NamedTuple

from sft_app.config import Config
from sft_app.profiling.lengths import length_table
from sft_app.report.samples import Comparison
from sft_app.training.events import RunStart

# Config keys whose values may be the user's own prose.
_TEXT_KEYS = ("system", "template_args")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


def start_tables(start: RunStart) -> dict[str, Table]:
    mix = [(row.name, row.target_share, row.planned_share, row.repeats) for row in start.plan.mix]
    return {
        "mix": Table(("domain", "target_share", "planned_share", "repeats"), mix),
        "profile": Table(*length_table(start.data.train)),
    }


def generation_table(rows: Sequence[Comparison]) -> Table:
    return Table([spec.name for spec in fields(Comparison)], [astuple(row) for row in rows])


def logged_config(config: Config) -> dict[str, Any]:
    return asdict(config) if config.logger.send_text else _without_text(asdict(config))


def _without_text(settings: dict[str, Any]) -> dict[str, Any]:
    def shown(key: str, value: Any) -> Any:
        if key in _TEXT_KEYS and value:
            return "(withheld)"
        return _without_text(value) if isinstance(value, dict) else value

    return {key: shown(key, value) for key, value in settings.items()}
