"""`profile`: sample lengths, padding, steps and memory, with no GPU."""

from collections.abc import Sequence
from dataclasses import replace

from sft_app.autotune.cards import named_card
from sft_app.autotune.hyperparameters import prepare_for
from sft_app.checkpoint.run_folder import require_writable
from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.profiling.profile import profile_run
from sft_app.report.data_summary import show_data_summary
from sft_app.report.profile_page import show_profile, write_profile_page
from sft_app.storage.ownership import write_json


def run(config: Config, argv: Sequence[str]) -> None:
    if config.profile.gpu:
        named_card(config.profile.gpu)  # a wrong name is refused before the data is read
    require_writable(config.run_folder, "profile.json", "profile.html")
    with tokenizing_progress() as progress:
        data = prepare_for(config, progress=progress, enforce_limits=False)
    show_data_summary(data)
    profile = profile_run(config, data)
    show_profile(profile)

    folder = config.run_folder
    profile = replace(profile, notices=[*data.notices, *profile.notices])
    write_json(folder / "profile.json", profile.to_json())
    write_profile_page(folder / "profile.html", profile)
    say(f"\nWrote {config.shown(folder / 'profile.json')} and {config.shown(folder / 'profile.html')}")
