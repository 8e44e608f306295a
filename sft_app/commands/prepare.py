"""`prepare`: fill the cache, so that training starts at once."""

from collections.abc import Sequence

from sft_app.config import Config
from sft_app.data.cache import cache_folder
from sft_app.data.prepare import prepare_data, write_rejected
from sft_app.report.console import say
from sft_app.report.data_summary import show_data_summary, tokenizing_progress


def run(config: Config, argv: Sequence[str]) -> None:
    with tokenizing_progress() as progress:
        data = prepare_data(config, progress=progress)
    rejected = write_rejected(data, config.run_dir)
    show_data_summary(data)
    say(f"Cache: {cache_folder(config.data)}")
    if rejected.stat().st_size:
        say(f"Bad rows: {rejected}")
