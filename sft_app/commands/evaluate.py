"""`evaluate`: held-out loss and generations."""

from collections.abc import Sequence
from pathlib import Path

from sft_app.checkpoint.run_folder import require_writable
from sft_app.config import Config
from sft_app.config.compose.files import read_file
from sft_app.config.compose.overrides import is_file
from sft_app.config.compose.values import leaves
from sft_app.console import say, tokenizing_progress
from sft_app.evaluation.evaluate import evaluate
from sft_app.evaluation.inputs import choose_rows, chosen_models, on_these_devices
from sft_app.evaluation.metrics import Metrics
from sft_app.evaluation.saved_transform import allowed_transform
from sft_app.report.evaluation import show_evaluation
from sft_app.run.job import start_job
from sft_app.storage.ownership import write_json


def run(config: Config, argv: Sequence[str]) -> None:
    typed = {word.partition("=")[0].lstrip("+") for word in argv}
    in_files = {key for word in argv if is_file(word) and word[0] != "-" for key, _ in leaves(read_file(Path(word)))}
    config = on_these_devices(config, typed | in_files)
    metrics, path = Metrics(config.evaluate), config.run_folder / "evaluation.json"
    transform = allowed_transform(config, argv)
    with (
        start_job(config, argv) as ranks,
        chosen_models(config, typed | in_files, ranks) as (models, step),
        tokenizing_progress() as bar,
    ):
        progress = bar if ranks.rank == 0 else lambda *_: None
        rows = ranks.in_turn(lambda: choose_rows(config, typed, transform, progress))
        ranks.on_rank_zero(lambda: require_writable(path.parent, path.name))
        evaluation = ranks.share_errors(lambda: evaluate(config, rows, models, metrics, ranks, progress))
        if ranks.rank == 0:
            write_json(path, {"step": step} | evaluation.to_json(), keep_earlier=True)
    if ranks.rank == 0:
        show_evaluation(evaluation)
        say(f"Scores and generations are in {config.shown(path)}")
