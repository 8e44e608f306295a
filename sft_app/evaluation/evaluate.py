"""Held-out loss and the metrics of generated answers, overall and per domain, for one model or for two side by side."""

import gc
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from sft_app.config import Config
from sft_app.console import ProgressCallback
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData
from sft_app.distributed.ranks import Ranks
from sft_app.evaluation.answers import Question, ask, prompt_text, questions_in, text_of
from sft_app.evaluation.inputs import Rows, original_rows
from sft_app.evaluation.losses import checked_layout, for_scoring, scored_packs
from sft_app.evaluation.matching import tool_calls
from sft_app.evaluation.metrics import TOOL_CALL, Attempt, Metrics
from sft_app.evaluation.results import AnsweredQuestion, Evaluation, RowResults
from sft_app.model.generate import Sampler
from sft_app.model.memory import keep_freed_memory
from sft_app.model.packed_lm import PackedLM
from sft_app.model.precision import compute_dtype, resolve_precision
from sft_app.model.weights.configs import check_before_loading, load_model_config
from sft_app.model.weights.saved_model import SavedModel
from sft_app.notices import warning
from sft_app.packing.planning import validation_steps
from sft_app.run.spec import vocabulary_of

_SPARE_TOKENS, _FREE_ANSWER_TOKENS = 16, 512


def evaluate(
    config: Config,
    rows: Rows,
    models: Mapping[str, SavedModel],
    metrics: Metrics,
    ranks: Ranks,
    progress: ProgressCallback,
) -> Evaluation:
    """All ranks have to call this. They split the rows, and each gets the whole result."""
    options, device, data = config.evaluate, ranks.device, rows.data
    precision = resolve_precision(config.trainer.precision, device.type)
    corpus, metrics.processes = rows.corpus, torch.get_num_threads()
    questions = _questions(corpus, data, metrics) if options.max_new_tokens else []
    max_new_tokens = _auto_limit(questions, metrics) if options.max_new_tokens == "auto" else options.max_new_tokens
    columns = original_rows(corpus, data) if metrics.needs_rows else {}

    def attempt(question: Question, answer: str, stopped: bool) -> Attempt:
        texts = {
            "prompt": prompt_text(data.tokenizer, question),
            "reference": text_of(data.tokenizer, question.reference),
        }
        place = {"id": question.id, "domain": question.domain, "row": columns.get(question.id.partition("#")[0], {})}
        return place | texts | {"answer": answer, "stopped": stopped}

    references = [attempt(question, "", True) for question in questions]
    metrics.require_applicable(references)
    base = next(iter(models.values())).options
    config = for_scoring(replace(config, model=base), data.max_length)
    longest = min(int(corpus.lengths.max()), data.max_length)
    notices = [*data.notices, *rows.notices]
    vocabulary = vocabulary_of(data, model_config := load_model_config(base))
    notices += check_before_loading(
        config.model, model_config, longest=longest, device_type=device.type, precision=precision
    )
    if lost := sum(loss.dropped_samples + loss.truncated_samples for loss in data.losses.values()):
        text = f"{lost:,} samples of the data are over data.max_length, and were left out or cut."
        notices.append(warning("over_max_length", text))
    if too_long := sum(len(question.reference) >= max_new_tokens for question in questions):
        text = (
            f"{too_long:,} of the {len(questions):,} answers in the data cannot be matched within "
            f"evaluate.max_new_tokens={max_new_tokens}."
        )
        notices.append(warning("long_answers", text))
    if device.type == "cpu":
        keep_freed_memory()

    def evaluate_model(label: str, saved: SavedModel) -> RowResults:
        gc.collect()  # patched layers form reference cycles, so the previous model may still be on the device
        model, count = saved.load(vocabulary, compute_dtype(precision), device), options.num_answers
        asked = questions[ranks.rank :: ranks.world_size]
        # Generation comes first, since PackedLM replaces the model's attention.
        answers = ask(
            model,
            [question for question in asked for _ in range(count)],
            data,
            max_new_tokens=max_new_tokens,
            batch_size=options.batch_size,
            progress=lambda done: progress(f"Generating ({label})", done, count * len(asked)),
            samplers=[_sampler(config, question, number) for question in asked for number in range(count)],
        )
        packed = PackedLM(
            model, config.model, precision=precision, device_type=device.type, processor=data.processor
        ).eval()
        result = _losses(config, packed, corpus, data, ranks, partial(progress, f"Loss ({label})"))
        result.answers = {question.id: answers[n * count : (n + 1) * count] for n, question in enumerate(asked)}
        attempts = [
            [attempt(question, one.text, one.stopped) for one in result.answers[question.id]] for question in asked
        ]
        last_turns = [group for group in attempts if "#" not in group[0]["id"]]
        for name in metrics.functions:
            result.scores |= metrics.score(name, attempts if name == TOOL_CALL else last_turns)
        return result

    by_model = {}
    for label, saved in models.items():
        of_rank = ranks.share_errors(partial(evaluate_model, label, saved))
        by_model[label] = RowResults.merged(ranks.gather(of_rank, long_timeout=True))
    generations = []
    for row in references:
        first_answers = {label: result.answers[row["id"]][0] for label, result in by_model.items()}
        generations.append(AnsweredQuestion(row["id"], row["domain"], row["reference"], first_answers, row["prompt"]))
    domains = {corpus.sample_id(n): corpus.domains[corpus.domain_ids[n]] for n in range(len(corpus))}
    names = {label: str(saved.adapter or saved.options.name) for label, saved in models.items()}
    results = {label: result.summary(names[label], domains) for label, result in by_model.items()}
    settings = {key: getattr(options, key) for key in ("temperature", "top_p", "num_answers")}
    facts = rows.title, config.seed, precision, max_new_tokens, settings, corpus.fingerprint
    return Evaluation(*facts, results, notices, generations)


def _questions(corpus: Corpus, data: PreparedData, metrics: Metrics) -> list[Question]:
    """Each sample's last answer, and for the tool_call metric also the earlier answers that call a tool."""
    last = questions_in(corpus, range(len(corpus)), data.stop_ids)
    earlier = questions_in(corpus, range(len(corpus) * (TOOL_CALL in metrics.functions)), data.stop_ids, earlier=True)
    return last + [question for question in earlier if tool_calls(text_of(data.tokenizer, question.reference))]


def _auto_limit(questions: Sequence[Question], metrics: Metrics) -> int:
    """`max_new_tokens=auto`. If a metric extracts a number or code, a correct answer may be far longer."""
    longest = max((len(question.reference) for question in questions), default=0)
    is_exact = metrics.functions.keys() <= {"exact_match", "stop_rate"}
    return longest + _SPARE_TOKENS if is_exact else max(2 * longest, _FREE_ANSWER_TOKENS)


def _sampler(config: Config, question: Question, number: int) -> Sampler | None:
    options, rng = config.evaluate, np.random.default_rng([config.seed, zlib.crc32(question.id.encode()), number])
    return Sampler(options.temperature, options.top_p, rng) if options.temperature else None


def _losses(
    config: Config,
    model: PackedLM,
    corpus: Corpus,
    data: PreparedData,
    ranks: Ranks,
    progress: Callable[[int, int], None],
) -> RowResults:
    options, totals, done = checked_layout(config, model, corpus, data, ranks), RowResults(), 0
    for domain in np.unique(corpus.domain_ids):
        part = corpus.where(corpus.domain_ids == domain)
        for arrays, result in scored_packs(model, validation_steps(config.planning, part), part, options, ranks):
            counts = np.bincount(arrays.target_samples, minlength=len(arrays.sample_ids)).tolist()
            for name, loss, count in zip(arrays.sample_ids, result.sample_losses.tolist(), counts, strict=True):
                totals.losses[name] += loss
                totals.targets[name] += count
            totals.correct[corpus.domains[domain]] += 0 if result.correct is None else int(result.correct)
            progress(min(len(corpus) - 1, (done := done + len(counts)) * ranks.world_size), len(corpus))
    progress(len(corpus), len(corpus))
    return totals
