"""What preparation did to the data, in a few lines."""

from sft_app.console import say, show_table, warn
from sft_app.data.prepare import PreparedData
from sft_app.notices import texts

_MAX_DOMAINS = 20


def show_data_summary(data: PreparedData) -> None:
    train = data.train
    say(
        f"Data: {len(train):,} training samples ({int(train.lengths.sum()):,} tokens, "
        f"{int(train.supervised.sum()):,} supervised) and {len(data.validation):,} for validation"
    )
    for note in texts(data.notices, warnings=False):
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
    for warning in texts(data.notices, warnings=True):
        warn(warning)
