"""`evaluate`: held-out loss and generations."""

import json
from collections.abc import Sequence
from pathlib import Path

from sft_app.config import Config
from sft_app.config.compose.files import read_file
from sft_app.config.compose.overrides import is_file
from sft_app.config.compose.values import leaves
from sft_app.console import say, tokenizing_progress
from sft_app.errors import InputError
from sft_app.evaluation.evaluate import evaluate
from sft_app.evaluation.inputs import choose_models, choose_rows
from sft_app.evaluation.saved_transform import allowed_transform
from sft_app.report.evaluation import show_evaluation
from sft_app.storage import write_atomically


def run(config: Config, argv: Sequence[str]) -> None:
    typed = {word.partition("=")[0].lstrip("+") for word in argv}
    in_files = {key for word in argv if is_file(word) and word[0] != "-" for key, _ in leaves(read_file(Path(word)))}
    models = choose_models(config, typed | in_files)
    path = config.run_folder / "evaluation.json"
    with tokenizing_progress() as progress:
        data, corpus, title = choose_rows(config, typed, allowed_transform(config, argv), progress)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path.parent} cannot be made ({error.strerror}). Choose another run_dir.") from error
        evaluation = evaluate(config, data, corpus, models, title, progress)
    show_evaluation(evaluation)
    write_atomically(path, json.dumps(evaluation.to_json(), indent=2) + "\n")
    say(f"Scores and generations are in {config.shown(path)}")
