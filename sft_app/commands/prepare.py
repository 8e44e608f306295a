"""`prepare`: fill the cache, so that training starts at once."""

from collections.abc import Sequence

from sft_app.autotune.hyperparameters import prepare_for
from sft_app.checkpoint.run_folder import REJECTED_FILE, require_writable
from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.data.prepare import write_rejected
from sft_app.data.sources.files import cache_folder
from sft_app.hub.models import fetch_model, is_on_hub
from sft_app.report.data_summary import show_data_summary


def run(config: Config, argv: Sequence[str]) -> None:
    require_writable(config.run_folder, REJECTED_FILE)
    with tokenizing_progress() as progress:
        data = prepare_for(config, progress=progress)
    rejected = write_rejected(data, config.run_folder)
    show_data_summary(data)
    say(f"Cache: {cache_folder(config.data)}")
    if rejected.stat().st_size:
        say(f"Bad rows: {config.shown(rejected)}")
    for model in (config.model, config.teacher) if config.prepare.weights else ():
        if model and is_on_hub(model):
            say(f"Fetching the weights of {model.name}.")
            say(f"They are in the Hugging Face cache, at commit {fetch_model(model, weights=True)}.")
