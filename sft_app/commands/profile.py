"""`profile`: lengths, waste and the plan, before any GPU is rented."""

import json
from collections.abc import Sequence
from dataclasses import replace

from sft_app.autotune.cards import named_card
from sft_app.autotune.hyperparameters import prepare_for
from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.errors import InputError
from sft_app.profiling.profile import profile_run
from sft_app.report.data_summary import show_data_summary
from sft_app.report.profile.page import show_profile, write_profile_page


def run(config: Config, argv: Sequence[str]) -> None:
    if config.profile.gpu:
        named_card(config.profile.gpu)  # a wrong name is refused before the data is read
    with tokenizing_progress() as progress:
        data = prepare_for(config, progress=progress, enforce_limits=False)
    show_data_summary(data)
    profile = profile_run(config, data)
    show_profile(profile)

    folder = config.run_folder
    profile = replace(profile, notices=[*data.notices, *profile.notices])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "profile.json").write_text(json.dumps(profile.to_json(), indent=1) + "\n", encoding="utf-8")
        write_profile_page(folder / "profile.html", profile)
    except OSError as error:
        raise InputError(
            f"The profile cannot be written to {folder} ({error.strerror}). Choose another run_dir."
        ) from error
    say(f"\nWrote {config.shown(folder / 'profile.json')} and {config.shown(folder / 'profile.html')}")
