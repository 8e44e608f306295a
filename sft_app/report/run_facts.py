"""What the loggers and the report say about a run, beside its metrics."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import Any, NamedTuple

from sft_app.profiling.lengths import length_table
from sft_app.report.samples import Comparison
from sft_app.training.events import RunStart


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
