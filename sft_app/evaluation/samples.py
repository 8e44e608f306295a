"""A few prompts answered by the base model and by the export, for the report and the loggers."""

from pathlib import Path
from typing import NamedTuple

import torch

from sft_app.console import say, warn
from sft_app.evaluation.answers import (
    Answer,
    SavedModel,
    ask,
    before_and_after,
    draw,
    prompt_text,
    questions_in,
    text_of,
)
from sft_app.model.precision import compute_dtype
from sft_app.model.weights import nf4
from sft_app.model.weights.loading import load_model
from sft_app.run.run import Run
from sft_app.run.spec import RunSpec
from sft_app.storage.mirror import on_disk

NEW_TOKENS = 32
# This many prompts are drawn for each one shown, and the shortest are used: a long one can take minutes on a CPU.
_CANDIDATES = 3
_SHOWN_CHARACTERS = 1000


class Comparison(NamedTuple):
    id: str
    domain: str
    prompt: str
    reference: str
    before: str
    after: str


def sample_generations(run: Run) -> list[Comparison]:
    """The answers before and after training. There are none without an export, or if nothing would show them."""
    options = run.spec.config.logger
    has_reader = options.report or set(options.names) - {"csv"}
    if run.export_dir is None or not options.generations or not has_reader:
        return []
    try:
        with nf4.reusing_codes(run.model.model):
            return _compare(run.spec, on_disk(run.export_dir))
    except Exception as error:  # the model is trained and saved, and nothing here may fail the run
        warn(f"No sample generations were made: {error}")
        return []


def _compare(spec: RunSpec, export_dir: Path) -> list[Comparison]:
    config, data, count = spec.config, spec.data, spec.config.logger.generations
    corpus = data.validation if len(data.validation) else data.train
    candidates = questions_in(corpus, draw(corpus, count * _CANDIDATES, config.seed), data.stop_ids)
    questions = sorted(candidates, key=lambda question: len(question.prompt))[:count]
    if not questions:
        return []
    device, dtype = spec.ranks.device, compute_dtype(spec.precision)
    models = before_and_after(config.model, export_dir)
    for saved in models.values():
        _require_room(saved, dtype, device)
    say(
        f"The model is saved. Answering sample prompts of up to {len(questions[-1].prompt):,} tokens, "
        "before and after training (logger.generations=0 skips this)."
    )
    before, after = (
        ask(saved.load(spec.vocabulary, dtype, device), questions, data, max_new_tokens=NEW_TOKENS, batch_size=count)
        for saved in models.values()
    )
    rows = []
    for question, old, new in zip(questions, before, after, strict=True):
        prompt, reference = prompt_text(data.tokenizer, question), text_of(data.tokenizer, question.reference)
        prompt = prompt if len(prompt) <= _SHOWN_CHARACTERS else "…" + prompt[-_SHOWN_CHARACTERS:]
        reference = reference if len(reference) <= _SHOWN_CHARACTERS else reference[:_SHOWN_CHARACTERS] + "…"
        rows.append(Comparison(question.id, question.domain, prompt, reference, _shown(old), _shown(new)))
    return rows


def _shown(answer: Answer) -> str:
    return answer.text if answer.stopped else answer.text + "…"


def _require_room(saved: SavedModel, dtype: torch.dtype, device: torch.device) -> None:
    """Raises MemoryError if the model does not fit one GPU, before loading it can exhaust the host's memory."""
    if device.type != "cuda":
        return
    torch.cuda.empty_cache()
    needed = sum(weight.nbytes for weight in load_model(saved.options, dtype=dtype, empty=True).parameters())
    if needed > (free := torch.cuda.mem_get_info(device)[0]):
        raise MemoryError(f"the model needs {needed / 2**30:.0f} GiB on one GPU, and {free / 2**30:.0f} GiB are free.")
