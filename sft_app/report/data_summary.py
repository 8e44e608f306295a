"""What preparation did to the data, in a few lines."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars

from sft_app.data.prepare import PreparedData, Progress
from sft_app.report.console import console, printable, say, show_table, warn

_MAX_DOMAINS = 20


@contextmanager
def tokenizing_progress() -> Iterator[Progress]:
    """A bar on a terminal, and otherwise a line per quarter. Nothing is shown when all comes from the cache."""
    out = console(stderr=True)
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=out,
        auto_refresh=False,  # a refresh thread could hold a lock at the moment the workers are forked
    )
    tasks: dict[str, bars.TaskID] = {}
    quarters: dict[str, int] = {}

    def draw(label: str, done: int, total: int) -> None:
        if label not in tasks:
            tasks[label] = bar.add_task(printable(label))
            bar.start()
        bar.update(tasks[label], completed=done, total=total, refresh=True)
        if done >= total:
            # The caller may hold this context for a whole run, and show a bar of its own next.
            bar.stop()
            bar.remove_task(tasks.pop(label))

    def write(label: str, done: int, total: int) -> None:
        quarter = 4 * done // max(total, 1)
        if quarter > quarters.get(label, -1) and done < total:
            quarters[label] = quarter
            say(f"{label}: {done / total:.0%}", stderr=True)

    try:
        yield draw if out.is_terminal else write
    finally:
        if tasks:
            bar.stop()


def show_data_summary(data: PreparedData) -> None:
    train = data.train
    say(
        f"Data: {len(train):,} training samples ({int(train.lengths.sum()):,} tokens, "
        f"{int(train.supervised.sum()):,} supervised) and {len(data.validation):,} for validation"
    )
    for note in data.notes:
        say(f"  {note}", style="dim")
    hit = [(domain, loss) for domain, loss in data.losses.items() if loss.dropped_samples or loss.truncated_samples]
    hit.sort(key=lambda entry: -entry[1].dropped_tokens - entry[1].truncated_tokens)
    if hit:
        more = f" (the {_MAX_DOMAINS} domains that lose most, of {len(hit)})" if len(hit) > _MAX_DOMAINS else ""
        show_table(
            f"Lost to data.max_length{more}",
            ["domain", "samples", "dropped", "tokens dropped", "truncated", "tokens cut off"],
            [
                [
                    domain,
                    f"{loss.samples:,}",
                    f"{loss.dropped_samples:,}",
                    f"{loss.dropped_tokens:,}",
                    f"{loss.truncated_samples:,}",
                    f"{loss.truncated_tokens:,}",
                ]
                for domain, loss in hit[:_MAX_DOMAINS]
            ],
        )
    for warning in data.warnings:
        warn(warning)
