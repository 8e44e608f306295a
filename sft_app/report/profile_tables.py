"""A profile as tables of text, which the terminal and the page both show."""

from dataclasses import dataclass

from sft_app.profiling.lengths import Group
from sft_app.profiling.profile import Profile
from sft_app.report.data_summary import MIX_HEADER, formatted, mix_table

UNPACKED = ("pad", "bucket")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    labelled: bool = True  # whether the first column names the rows


def percent(share: float | None) -> str:
    return formatted(share, ".1%")


def breakdowns(profile: Profile) -> dict[str, dict[str, Group]]:
    """The groups of each breakdown, largest first, under its title. Sources are left out if they repeat the domains."""
    by_title = {}
    for key, groups in profile.groups.items():
        if key != "overall" and (key != "source" or (len(groups) > 1 and groups != profile.groups["domain"])):
            title = key.removeprefix("column:") + (" column" if key in ("column:domain", "column:source") else "")
            by_title[title] = dict(sorted(groups.items(), key=lambda entry: -entry[1].tokens))
    return by_title


def length_tables(profile: Profile) -> list[Table]:
    header = ["samples", "tokens", "P50", "P90", "P95", "P99", "longest", f"over {profile.max_length:,}"]
    header += ["prompt", "supervised", "duplicates", "in shared prefixes"]
    tables = []
    for key, groups in breakdowns(profile).items():
        named = list(groups.items())
        if key == "domain" and len(groups) > 1:
            named.insert(0, ("(all)", profile.groups["overall"]["all"]))
        tables.append(Table(f"Lengths by {key}", [key, *header], [[name, *_lengths(group)] for name, group in named]))
    return tables


def _lengths(group: Group) -> list[str]:
    counts = (group.samples, group.tokens, group.p50, group.p90, group.p95, group.p99, group.longest)
    shares = (group.over_max_length, group.prompt_tokens / group.tokens, group.supervised_tokens / group.tokens)
    cells = [*(f"{n:,}" for n in counts), *map(percent, shares)]
    return [*cells, f"{group.duplicates:,}", percent(group.shared_prefix_share)]


def image_lines(profile: Profile) -> list[str]:
    if (images := profile.images) is None:
        return []
    lines = [
        f"Images: {images.images:,} in {images.samples:,} samples, as {images.tokens:,} tokens "
        f"({images.tokens / images.images:,.0f} each, {images.token_share:.0%} of all tokens)"
    ]
    for lower in images.lower_resolutions:
        saved = f"{lower.tokens_saved:.0%} of all tokens and {lower.pixels_saved:.0%} of the tower's input"
        lines.append(f"{lower.override} saves {saved}")
    return lines + ["The processor has no setting that gives these images fewer tokens"] * (len(lines) == 1)


def strategy_table(profile: Profile) -> Table:
    header = ["strategy", "steps", "token utilization", "fill rate", "fill P10", "fill P50", "padded", "truncated"]
    header += ["dropped", "cut", "cut samples", *(["fillers", "slowest rank"] if profile.ranks > 1 else [])]
    rows = [
        [
            name,
            f"{row.steps:,}",
            percent(row.token_utilization),
            *("---" if name in UNPACKED else map(percent, (row.fill_rate, row.fill_rate_p10, row.fill_rate_p50))),
            *(f"{n:,}" for n in (row.padded_tokens, row.truncated_tokens, row.dropped_tokens, row.cut_tokens)),
            f"{row.cut_samples:,}",
            *([percent(row.filler_share), f"{row.slowest_rank - 1:+.1%}"] if profile.ranks > 1 else []),
        ]
        for name, row in profile.strategies.items()
    ]
    note = "The fill rate is that of packs. Padded, truncated, dropped and cut are counted in tokens."
    if any(row.steps_laid_out < row.steps for row in profile.strategies.values()):
        note += " Utilization, fill and padding are estimated from evenly spaced steps."
    return Table("Strategies", header, rows, note)


def utilization_tables(profile: Profile) -> list[Table]:
    def row(name: str, group: Group) -> list[str]:
        return [name, *(percent(waste.token_utilization) for waste in group.strategies.values())]

    return [
        Table(f"Token utilization by {key}", [key, *profile.strategies], [row(*item) for item in groups.items()])
        for key, groups in breakdowns(profile).items()
        if len(groups) > 1
    ]


def mix_tables(profile: Profile) -> list[Table]:
    run = profile.run
    return [Table(f"Mix, in {run.mix_unit} tokens", list(MIX_HEADER), mix_table(run.mix))] if run else []


def memory_table(profile: Profile) -> Table:
    memory = profile.memory
    sharded = f", sharded over {memory.shards} ranks" if memory.shards > 1 else ""
    return Table(
        "Memory per device, estimated",
        [*memory.parts_gib, "total"],
        [[f"{size:,.2f} GiB" for size in (*memory.parts_gib.values(), memory.total_gib)]],
        f"{memory.parameters:,} parameters, {memory.trained_parameters:,} of them trained, in {memory.precision}"
        f"{sharded}. On a GPU, leave room beside this for the CUDA context and for fragmentation.",
        labelled=False,
    )


def host_tables(profile: Profile) -> list[Table]:
    if (host := profile.host) is None:
        return []
    header = ["memory of each node", "a checkpoint", "the export", "disk at most"]
    sizes = [f"{size:,.2f} GiB" for size in (host.memory_gib, host.checkpoint_gib, host.export_gib, host.disk_gib)]
    return [Table("On the host, estimated", header, [sizes], "", labelled=False)]


def forecast_lines(profile: Profile) -> list[str]:
    if (forecast := profile.forecast) is None:
        return []
    verdict = {"yes": "it fits", "barely": "it may just fit", "no": "it does not fit"}[forecast.fits]
    memory = f"{profile.memory.total_gib:,.1f} of {forecast.limit_gib:,.4g} GiB a card"
    lines = [
        f"Estimates for {profile.ranks} × {forecast.gpu}, not measurements: {verdict}, with {memory}",
        f"Settings: {forecast.settings_text}",
    ]
    if forecast.network_gbps:
        lines.append(f"Network: {forecast.network_gbps:,g} Gb/s for each node. profile.network_gbps sets it")
    if forecast.hours:
        unit, factor = ("hours", 1) if forecast.hours[1] >= 1 else ("minutes", 60)
        low, high = (_two_digits(factor * hours) for hours in forecast.hours)
        lines.append(f"Time: {low} to {high} {unit} of steps. Loading, validation and saving come on top")
    if forecast.cost:
        lines.append(f"Cost: {' to '.join(map(_two_digits, forecast.cost))}, at profile.price_per_hour for each card")
    return lines + [f"It fits with {change}" for change in forecast.remedies]


def _two_digits(value: float) -> str:
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:.4f}".rstrip("0").rstrip(".")


def headline(profile: Profile) -> dict[str, str]:
    if (run := profile.run) is None:
        return {"samples": f"{profile.groups['overall']['all'].samples:,}", "steps": "0"}
    return {
        "steps": f"{run.steps:,}",
        "effective tokens": f"{run.effective_tokens:,}",
        "tokens per step": f"{run.effective_tokens / run.steps:,.0f}",
        "token utilization": percent(run.token_utilization),
        "gain from shared prefixes" + ("" if run.share_prefixes else " (off)"): f"{run.sharing_gain:.2f}×",
        "gain that the data allow": f"{1 / (1 - profile.groups['overall']['all'].shared_prefix_share):.2f}×",
        "memory per device": f"{profile.memory.total_gib:,.1f} GiB",
    }


def settings_line(profile: Profile) -> str:
    layout = f", packing={profile.run.strategy}" if profile.run else ""
    return (
        f"{profile.model} on {profile.ranks} rank{'s' if profile.ranks > 1 else ''}{layout}, "
        f"max_length {profile.max_length:,}, up to {profile.tokens_per_step:,} tokens per step"
    )
