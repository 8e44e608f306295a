"""A profile in the terminal, and as a page."""

import shlex
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from markupsafe import Markup

from sft_app.console import console, say, show, show_table
from sft_app.notices import texts
from sft_app.profiling.profile import Profile
from sft_app.report import profile_tables as tables
from sft_app.report.html import write_page
from sft_app.report.plots import bar_plot, histogram_plot, line_plot

_TERMINAL_ROWS, _PAGE_ROWS, _PLOTTED_GROUPS = 20, 500, 7
_COLUMN_GAP = 3


def show_profile(profile: Profile) -> None:
    plan = [*tables.mix_tables(profile), tables.memory_table(profile), *tables.host_tables(profile)]
    for whole in (*tables.length_tables(profile), tables.strategy_table(profile), *plan):
        table = _first_rows(whole, _TERMINAL_ROWS)
        for part, columns in enumerate(_columns_that_fit(table, console().width)):
            rows = [[row[column] for column in columns] for row in table.rows]
            show_table("" if part else table.title, [table.header[column] for column in columns], rows)
        if table.note:
            say(f"{table.note}\n", style="dim")
    say(tables.settings_line(profile), style="bold")
    if profile.picked:
        say(f"  Picked: {profile.picked}")
    for label, value in tables.headline(profile).items():
        say(f"  {value} {label}")
    for lines in (tables.image_lines(profile), tables.forecast_lines(profile)):
        for number, line in enumerate(lines):
            say(f"  {line}" if number else f"\n{line}", style="" if number else "bold")
    for notice in profile.notices:
        show(notice)
    say(f"\nRecommended: {shlex.join(profile.recommendation.overrides)}", style="bold")
    say(f"  {' '.join(profile.recommendation.reasons)}")


def write_profile_page(path: Path, profile: Profile) -> None:
    def section(plots: dict[str, Markup], *parts: tables.Table) -> dict[str, object]:
        return {"plots": plots, "tables": [_first_rows(table, _PAGE_ROWS) for table in parts]}

    write_page(
        path,
        "profile.html",
        settings=tables.settings_line(profile),
        headline=tables.headline(profile),
        images=tables.image_lines(profile),
        forecast=tables.forecast_lines(profile),
        warnings=texts(profile.notices, warnings=True),
        overrides=shlex.join(profile.recommendation.overrides),
        reasons=profile.recommendation.reasons,
        sections={
            "The data": section(_data_plots(profile), *tables.length_tables(profile)),
            "Packing": section(
                _packing_plots(profile), tables.strategy_table(profile), *tables.utilization_tables(profile)
            ),
            "The run": section(
                _run_plots(profile),
                *tables.mix_tables(profile),
                tables.memory_table(profile),
                *tables.host_tables(profile),
            ),
        },
    )


def _first_rows(table: tables.Table, count: int) -> tables.Table:
    if len(table.rows) <= count:
        return table
    return replace(table, rows=table.rows[:count], note=f"{len(table.rows) - count:,} more rows are in profile.json.")


def _columns_that_fit(table: tables.Table, width: int) -> list[list[int]]:
    """Splits a wide table's columns into parts that fit the terminal, since wrapped numbers are hard to read."""
    widths = [_COLUMN_GAP + max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    widths[0] = min(widths[0], width // 2)
    labels = [0] if table.labelled else []
    parts = [[0]]
    for column in range(1, len(widths)):
        if widths[column] + sum(widths[other] for other in parts[-1]) > width:
            parts.append([*labels])
        parts[-1].append(column)
    return parts


def _data_plots(profile: Profile) -> dict[str, Markup]:
    domains = dict(islice(tables.breakdowns(profile)["domain"].items(), _PLOTTED_GROUPS))
    which = "the largest domains" if len(profile.groups["domain"]) > len(domains) else "each domain"
    return {
        f"Sample lengths in {which} (dotted: max_length)": histogram_plot(
            profile.length_edges,
            {name: group.histogram for name, group in domains.items()},
            x_label="tokens",
            y_label="samples",
            log_x=True,
            marks=[profile.max_length],
        ),
        f"Prompt and supervised tokens in {which}": bar_plot(
            list(domains),
            {
                "prompt": [group.prompt_tokens for group in domains.values()],
                "supervised": [group.supervised_tokens for group in domains.values()],
            },
            x_label="tokens",
        ),
    }


def _packing_plots(profile: Profile) -> dict[str, Markup]:
    rows = profile.strategies
    if not rows:
        return {}
    plots = {
        "Token utilization": bar_plot(
            list(rows),
            {"utilization": [row.token_utilization or 0 for row in rows.values()]},
            x_label="effective ÷ computed tokens",
            percent=True,
        )
    }
    if fills := {name: np.array(row.fill_histogram) for name, row in rows.items() if name not in tables.UNPACKED}:
        plots["Fill rate"] = histogram_plot(
            profile.fill_edges,
            {name: 100 * counts / max(counts.sum(), 1) for name, counts in fills.items()},
            x_label="fill of a pack",
            y_label="% of packs",
            percent_x=True,
        )
    return plots


def _run_plots(profile: Profile) -> dict[str, Markup]:
    if (run := profile.run) is None:
        return {}
    steps = [line["step"] for line in run.per_step]
    kinds = {"effective": "per_step", "computed": "computed_per_step", "supervised": "supervised_per_step"}
    series = {kind: (steps, [line[f"tokens/{key}"] for line in run.per_step]) for kind, key in kinds.items()}
    mix = sorted(run.mix, key=lambda row: -row.planned_share)[:_PLOTTED_GROUPS]
    shares = {"planned": [row.planned_share for row in mix]}
    if targets := [row.target_share for row in mix if row.target_share is not None]:
        shares["target"] = targets
    return {
        "Tokens per step": line_plot(series, x_label="step", y_label="tokens", from_zero=True),
        "Mix" if len(mix) == len(run.mix) else "Mix of the largest domains": bar_plot(
            [row.name for row in mix], shares, x_label=f"share of {run.mix_unit} tokens", percent=True
        ),
    }
