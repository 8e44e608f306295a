"""A few prompts answered by the base model and by the export, for the report and the loggers."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sft_app.console import say, warn
from sft_app.evaluation.answers import Answer, SavedModel, ask, before_and_after, draw, questions_in, text_of
from sft_app.model.loading import load_model
from sft_app.model.precision import compute_dtype
from sft_app.training.events import Observer, RunEnd, RunStart

NEW_TOKENS = 32
# The shortest of so many prompts per generation are taken, since a long one can take minutes on a CPU.
_CANDIDATES = 3
_SHOWN_CHARACTERS = 1000


@dataclass(frozen=True)
class Comparison:
    id: str
    domain: str
    prompt: str
    reference: str
    before: str
    after: str


class SampleGenerations(Observer):
    """Fills `rows` when a run ends with an export, so it has to come before the observers that read them."""

    def __init__(self) -> None:
        self.rows: list[Comparison] = []
        self._start: RunStart | None = None

    def on_start(self, start: RunStart) -> None:
        self._start = start

    def on_end(self, end: RunEnd) -> None:
        if self._start is None or end.export_dir is None or not self._start.config.logger.generations:
            return
        try:
            self.rows = _compare(self._start, end.export_dir)
        except Exception as error:  # the model is trained and saved, and nothing here may fail the run
            warn(f"No sample generations were made: {error}")


def _compare(start: RunStart, export_dir: Path) -> list[Comparison]:
    config, data, count = start.config, start.data, start.config.logger.generations
    corpus = data.validation if len(data.validation) else data.train
    candidates = questions_in(corpus, draw(corpus, count * _CANDIDATES, config.seed), data.stop_ids)
    questions = sorted(candidates, key=lambda question: len(question.prompt))[:count]
    if not questions:
        return []
    device, dtype = torch.device(start.device), compute_dtype(start.precision)
    models = before_and_after(config.model, export_dir)
    _require_room(models["base"], dtype, device)
    say(
        f"The model is saved. Answering sample prompts of up to {len(questions[-1].prompt):,} tokens, "
        "before and after training (logger.generations=0 skips this)."
    )
    before, after = (
        ask(saved.load(data, dtype, device), questions, data, max_new_tokens=NEW_TOKENS, batch_size=count)
        for saved in models.values()
    )
    rows = []
    for question, old, new in zip(questions, before, after, strict=True):
        prompt, reference = text_of(data.tokenizer, question.prompt), text_of(data.tokenizer, question.reference)
        prompt = prompt if len(prompt) <= _SHOWN_CHARACTERS else "…" + prompt[-_SHOWN_CHARACTERS:]
        reference = reference if len(reference) <= _SHOWN_CHARACTERS else reference[:_SHOWN_CHARACTERS] + "…"
        rows.append(Comparison(question.id, question.domain, prompt, reference, _shown(old), _shown(new)))
    return rows


def _shown(answer: Answer) -> str:
    return answer.text if answer.stopped else answer.text + "…"


def _require_room(saved: SavedModel, dtype: torch.dtype, device: torch.device) -> None:
    """A model that was trained in shards may fit no single GPU, and reading it might exhaust the host's memory."""
    if device.type != "cuda":
        return
    torch.cuda.empty_cache()
    needed = load_model(saved.options, dtype=dtype, empty=True).num_parameters() * dtype.itemsize
    if needed > (free := torch.cuda.mem_get_info(device)[0]):
        raise MemoryError(f"the model needs {needed / 2**30:.0f} GiB on one GPU, and {free / 2**30:.0f} GiB are free.")
