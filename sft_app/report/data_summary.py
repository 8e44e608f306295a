"""What preparation did to the data, and the planned mix of domains, in a few lines."""

from collections.abc import Sequence

from sft_app.console import say, show, show_table, warn
from sft_app.data.prepare import PreparedData
from sft_app.data.selection import describe_stages
from sft_app.notices import texts
from sft_app.packing.plan import MixRow, Plan

MIX_HEADER = ("domain", "target share", "planned share", "repeats")
LENGTH_LOSS_HEADER = ("domain", "samples", "dropped", "tokens dropped", "truncated", "tokens cut off")
_MAX_DOMAINS = 20


def show_data_summary(data: PreparedData) -> None:
    train = data.task
    say(
        f"Data: {len(train):,} training samples ({int(train.lengths.sum()):,} tokens, "
        f"{int(train.supervised.sum()):,} supervised) and {len(data.validation):,} for validation"
    )
    say(f"  Rows: {describe_stages(data.rows)}")
    if data.replay_samples:
        say(f"  Replay: {data.replay_samples:,} general prompts, with the base model's answers")
    for name, corpus in data.val_sets.items():
        say(f"  Validation set {name}: {len(corpus):,} samples")
    if train.has_images:
        say(f"  Images: {int(train.image_totals(None).sum()):,}, as {int(train.image_tokens.sum()):,} of those tokens")
    for note in texts(data.notices, warnings=False):
        say(f"  {note}", style="dim")
    if rows := length_loss_table(data):
        more = f" (the {_MAX_DOMAINS} domains that lose most, of {len(rows)})" if len(rows) > _MAX_DOMAINS else ""
        show_table(f"Lost to data.max_length{more}", LENGTH_LOSS_HEADER, rows[:_MAX_DOMAINS])
    for warning in texts(data.notices, warnings=True):
        warn(warning)


def formatted(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def length_loss_table(data: PreparedData) -> list[list[str]]:
    """A row for each domain with samples over `data.max_length`. Those that lose the most tokens come first."""
    rows = []
    for domain, loss in sorted(data.losses.items(), key=lambda kv: -kv[1].dropped_tokens - kv[1].truncated_tokens):
        if loss.dropped_samples or loss.truncated_samples:
            counts = loss.dropped_samples, loss.dropped_tokens, loss.truncated_samples, loss.truncated_tokens
            rows.append([domain, *(f"{count:,}" for count in (loss.samples, *counts))])
    return rows


def mix_table(rows: Sequence[MixRow]) -> list[list[str]]:
    return [
        [row.name, formatted(row.target_share, ".1%"), f"{row.planned_share:.1%}", f"{row.repeats:.2f}"]
        for row in sorted(rows, key=lambda row: -row.planned_share)
    ]


def show_mix(plan: Plan) -> None:
    """Shows the mix of domains if there are several, and then the plan's notices."""
    if len(plan.mix) > 1:
        show_table(f"Mix, in {plan.mix_unit} tokens", MIX_HEADER, mix_table(plan.mix)[:_MAX_DOMAINS])
    if len(plan.mix) > _MAX_DOMAINS:
        say(f"and {len(plan.mix) - _MAX_DOMAINS:,} smaller domains; `profile` lists them all.")
    for notice in plan.notices:
        show(notice)
