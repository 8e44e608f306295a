"""The planned mix of domains."""

from collections.abc import Sequence

from sft_app.console import say, show, show_table
from sft_app.packing.plan import MixRow, Plan

MIX_HEADER = ("domain", "target share", "planned share", "repeats")
_MAX_DOMAINS = 20


def mix_table(rows: Sequence[MixRow]) -> list[list[str]]:
    return [
        [
            row.name,
            "-" if row.target_share is None else f"{row.target_share:.1%}",
            f"{row.planned_share:.1%}",
            f"{row.repeats:.2f}",
        ]
        for row in sorted(rows, key=lambda row: -row.planned_share)
    ]


def show_mix(plan: Plan) -> None:
    """The table, unless there is only one domain, and then the plan's notices."""
    if len(plan.mix) > 1:
        show_table(f"Mix, in {plan.mix_unit} tokens", MIX_HEADER, mix_table(plan.mix)[:_MAX_DOMAINS])
    if len(plan.mix) > _MAX_DOMAINS:
        say(f"and {len(plan.mix) - _MAX_DOMAINS:,} smaller domains; `profile` lists them all.")
    for notice in plan.notices:
        show(notice)
