"""A few prompts answered by the base model and by the export, for the report and the loggers."""

from pathlib import Path
from typing import NamedTuple

from sft_app.console import say, warn
from sft_app.data.general.drift_chats import DriftChat
from sft_app.evaluation.answers import (
    Answer,
    Question,
    ask,
    draw,
    prompt_text,
    questions_in,
    text_of,
)
from sft_app.export.destinations import read_manifest
from sft_app.model.precision import compute_dtype
from sft_app.model.weights import nf4
from sft_app.model.weights.saved_model import before_and_after
from sft_app.run.run import Run
from sft_app.storage.mirror import on_disk

NEW_TOKENS = 32
# This many prompts are drawn for each one shown, and the shortest are used: a long one can take minutes on a CPU.
_CANDIDATES = 3
_SHOWN_CHARACTERS = 1000
_DRIFTED_PROMPTS = 3


class Comparison(NamedTuple):
    id: str
    domain: str
    prompt: str
    reference: str
    before: str
    after: str


class Drifted(NamedTuple):
    prompt: str
    drift: float
    before: str | None = None
    after: str | None = None


class Generations(NamedTuple):
    samples: list[Comparison]
    drifted: list[Drifted]  # the general prompts with the most drift


def exported_step(run: Run) -> int:
    """The last step, if there is no export."""
    return int(read_manifest(run.export_dir).get("step") or run.state.step) if run.export_dir else run.state.step


def sample_generations(run: Run) -> Generations:
    """The answers before and after training. There are none without an export, or if nothing would show them."""
    options = run.spec.config.logger
    drifted = run.drift.most_changed(exported_step(run), _DRIFTED_PROMPTS * options.report)
    has_reader = options.report or set(options.names) - {"csv"}
    if run.export_dir is not None and options.generations and has_reader:
        try:
            with nf4.reusing_codes(run.model.model):
                return _compare(run, on_disk(run.export_dir), drifted)
        except Exception as error:  # the model is trained and saved, and nothing here may fail the run
            warn(f"No sample generations were made: {error}")
    return Generations([], [Drifted(chat.prompt, drift) for chat, drift in drifted])


def _compare(run: Run, export_dir: Path, drifted: list[tuple[DriftChat, float]]) -> Generations:
    spec = run.spec
    config, data, count = spec.config, spec.data, spec.config.logger.generations
    corpus = data.validation if len(data.validation) else data.task
    candidates = questions_in(corpus, draw(corpus, count * _CANDIDATES, config.seed), data.stop_ids)
    questions = sorted(candidates, key=lambda question: len(question.prompt))[:count]
    general = [Question("", "", chat.tokens[: chat.mask.argmax()].tolist(), []) for chat, _ in drifted]
    if not (asked := general + questions):
        return Generations([], [])
    device, dtype = spec.ranks.device, compute_dtype(spec.precision)
    models = before_and_after(config.model, export_dir)
    for saved in models.values():
        if lack := saved.lack_of_room(dtype, device):  # before loading it can exhaust the host's memory
            raise MemoryError(f"{lack}.")
    say(
        f"The model is saved. Answering sample prompts of up to {max(len(one.prompt) for one in asked):,} tokens, "
        "before and after training (logger.generations=0 skips this)."
    )
    before, after = (
        ask(saved.load(spec.vocabulary, dtype, device), asked, data, max_new_tokens=NEW_TOKENS, batch_size=len(asked))
        for saved in models.values()
    )
    answers, rows = [(_shown(old), _shown(new)) for old, new in zip(before, after, strict=True)], []
    for question, pair in zip(questions, answers[len(general) :], strict=True):
        prompt, reference = prompt_text(data.tokenizer, question), text_of(data.tokenizer, question.reference)
        prompt = prompt if len(prompt) <= _SHOWN_CHARACTERS else "…" + prompt[-_SHOWN_CHARACTERS:]
        reference = reference if len(reference) <= _SHOWN_CHARACTERS else reference[:_SHOWN_CHARACTERS] + "…"
        rows.append(Comparison(question.id, question.domain, prompt, reference, *pair))
    changed = [Drifted(chat.prompt, drift, *pair) for (chat, drift), pair in zip(drifted, answers, strict=False)]
    return Generations(rows, changed)


def _shown(answer: Answer) -> str:
    return answer.text if answer.stopped else answer.text + "…"
