"""`audit`: a run's rows, ranked by how wrong they look."""

from collections.abc import Sequence

from sft_app.audit.ranking import audit_run
from sft_app.autotune.hyperparameters import prepare_for
from sft_app.checkpoint.identity import differences
from sft_app.checkpoint.run_folder import require_record, require_writable
from sft_app.config import Config
from sft_app.console import ProgressCallback, say, tokenizing_progress
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError
from sft_app.evaluation.inputs import chosen_models, on_these_devices
from sft_app.evaluation.saved_transform import allowed_transform
from sft_app.report.audit import EXCLUDE_FILE, PAGE, ROWS_FILE, show_audit, write_audit
from sft_app.run.job import start_job


def run(config: Config, argv: Sequence[str]) -> None:
    typed, folder = {word.partition("=")[0].lstrip("+") for word in argv}, config.run_folder
    identity, config = require_record(folder).identity, on_these_devices(config, typed)
    if config.evaluate.checkpoint == "all":
        raise InputError("`audit` uses one model. Set evaluate.checkpoint to last, best or a name, or leave it out.")
    with start_job(config, argv) as ranks, tokenizing_progress() as bar:
        progress = bar if ranks.rank == 0 else lambda *_: None
        ranks.on_rank_zero(lambda: require_writable(folder, ROWS_FILE, PAGE, EXCLUDE_FILE))
        data = ranks.in_turn(lambda: _trained_data(config, argv, identity, progress))
        with chosen_models(config, typed, ranks) as (models, _):
            audit = audit_run(config, data, models, ranks, progress)
    if ranks.rank == 0:
        chosen = [audit.corpus.sample_id(index) for index in audit.chosen(config.audit.top)]
        excluded, file = list(dict.fromkeys(chosen + config.data.exclude)), config.shown(folder / EXCLUDE_FILE)
        write_audit(folder, audit, excluded, file)
        show_audit(audit, excluded, file)
        say(f"Wrote {config.shown(folder / PAGE)} and {config.shown(folder / ROWS_FILE)}")


def _trained_data(
    config: Config, argv: Sequence[str], identity: dict[str, str], progress: ProgressCallback
) -> PreparedData:
    """The logged losses are by sample id, and in a changed file an id means another row."""
    transform = allowed_transform(config, argv)
    data = prepare_for(config, progress=progress, transform=transform, saved_identity=identity, with_val_sets=False)
    saved = {name: value for name, value in identity.items() if name in data.identity}
    if listing := "".join(f"\n  {line}" for line in differences(saved, data.identity)):
        raise InputError(
            f"The data is not what the run in {config.run_dir} was trained on:{listing}\n"
            "Restore it, or train on it in a new run_dir and audit that."
        )
    return data
