"""`preview`: the samples as the model will see them."""

from collections.abc import Sequence

from sft_app.autotune.hyperparameters import prepare_for
from sft_app.checkpoint.run_folder import REJECTED_FILE, require_writable
from sft_app.config import Config
from sft_app.console import say, tokenizing_progress
from sft_app.data.prepare import write_rejected
from sft_app.errors import InputError
from sft_app.notices import texts
from sft_app.report.data_summary import show_data_summary
from sft_app.report.preview import choose_samples, show_samples, write_samples


def run(config: Config, argv: Sequence[str]) -> None:
    path, lists_bad_rows = config.run_folder / "preview.jsonl", config.data.bad_rows == "skip"
    require_writable(config.run_folder, path.name, *[REJECTED_FILE] * lists_bad_rows)
    with tokenizing_progress() as progress:
        data = prepare_for(config, progress=progress, enforce_limits=False)
    if not len(data.kept):
        raise InputError("\n".join(["No sample is left to show.", *texts(data.notices, warnings=True)]))
    chosen = choose_samples(data.kept, config.preview.samples)
    write_samples(data.kept, chosen, path)
    if lists_bad_rows:
        write_rejected(data, config.run_folder)
    show_samples(data, chosen)
    show_data_summary(data)
    say(f"Wrote {len(chosen):,} samples to {config.shown(path)}")
