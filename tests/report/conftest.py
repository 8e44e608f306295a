import contextlib
import io
import random
import signal
from types import SimpleNamespace

import pytest

from sft_app import main
from sft_app.lightning.callbacks.recorder import Recorder
from sft_app.notices import warning
from tests.helpers import WORDS, read_jsonl, write_jsonl
from tests.report.wandb_helpers import isolated_wandb

# Text that a page, a plot or a terminal might take for its own syntax.
MARKUP = "<img src=x id=planted>[bold]$x_{$"
SYSTEM = f"private-system-prompt {MARKUP}"
STOP_AT, STEPS = 4, 24


def chat(question, answer, domain):
    return {"question": question, "answer": answer, "topic": domain}


@pytest.fixture(scope="session")
def watched_run(tmp_path_factory, tiny_model):
    """A run with no W&B key, two weighted sources, an over-long row and garbled ones. It is stopped and resumed."""
    folder, rng = tmp_path_factory.mktemp("watched"), random.Random(0)
    questions = [" ".join(rng.choices(WORDS, k=rng.randint(2, 6))) for _ in range(200)]
    pets = [chat(question, "the cat sleeps", "pets") for question in questions[:140]]
    pets += [chat("cat " * 300, "the cat sleeps", "pets")]
    pets += [chat(f"row {number}", f"garbled {MARKUP}", "pets") for number in range(3)]
    birds = [chat(question, "a bird sings", MARKUP) for question in questions[140:]]
    run_dir = folder / "my run"
    words = [
        "train",
        f"name={MARKUP}",
        f"model.name={tiny_model}",
        f"data.cache_dir={folder / 'cache'}",
        f"run_dir={run_dir}",
        "data.max_length=256",
        "data.val_fraction=0.08",
        "batch.tokens_per_step=768",
        "trainer.precision=32-true",
        f"trainer.max_steps={STEPS}",
        "trainer.val_every_steps=8",
        "optimizer.lr=0.02",
        "logger=[wandb,csv]",
        "logger.send_text=true",
    ]
    for name, rows, weight in (("pets", pets, 0.6), ("birds", birds, 0.4)):
        options = {"path": write_jsonl(folder / f"{name}.jsonl", rows), "weight": weight, "system": SYSTEM}
        words += [
            f"data.sources.{name}.{key}={value}" for key, value in (options | {"columns.domain": "topic"}).items()
        ]

    def stop_once(self, trainer, *_):
        if trainer.global_step == STOP_AT:
            signal.raise_signal(signal.SIGUSR1)

    def warn_at_start(self, trainer, module):
        module.run.notify(warning("planted", "A planted warning."))

    printed = io.StringIO()
    with isolated_wandb(folder), pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(printed):
        patch.setattr(Recorder, "on_fit_start", warn_at_start)
        patch.setattr(Recorder, "on_before_zero_grad", stop_once)
        assert main(words) == 75
        stopped_page = (run_dir / "report.html").read_text(encoding="utf-8")
        assert main(words) == 0
    return SimpleNamespace(
        run_dir=run_dir,
        words=words,
        printed=printed.getvalue(),
        stopped_page=stopped_page,
        metrics=read_jsonl(run_dir / "metrics.jsonl"),
        markup=MARKUP,
    )
