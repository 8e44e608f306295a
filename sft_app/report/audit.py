"""The result of `audit`: in the terminal, as a page, as audit.jsonl, and as the `data.exclude` to train with."""

import json
import shlex
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sft_app.audit.conflicts import Conflict
from sft_app.audit.ranking import ANSWERED_ROWS, Audit
from sft_app.console import say, show_table
from sft_app.evaluation.answers import prompt_text, questions_in, text_of
from sft_app.redaction import masked, masked_values
from sft_app.report.html import write_page
from sft_app.report.plots import histogram_plot
from sft_app.report.preview import text_pieces
from sft_app.report.thumbnails import page_thumbnail
from sft_app.storage import finite
from sft_app.storage.ownership import write_owned

ROWS_FILE, PAGE, EXCLUDE_FILE = "audit.jsonl", "audit.html", "exclude.yaml"
_ROWS_IN_TERMINAL, _CONFLICTS_IN_TERMINAL, _CONFLICTS_ON_PAGE = 10, 5, 50
_ANSWERS_PER_CONFLICT, _PLACES_PER_ANSWER, _IDS_ON_A_LINE = 6, 3, 200
_IN_TERMINAL, _ON_PAGE = 160, 2000  # characters of a text


class ShownRow(NamedTuple):
    id: str
    place: str
    score: str
    prompt: str
    pieces: list[tuple[str, bool]]  # of the answer, each with whether it surprised the model
    surprising: list[str]
    answer: str | None


def _place(audit: Audit, index: int) -> str:
    origin = audit.corpus.origin(index)
    state = " (excluded)" if index in audit.excluded else "" if audit.is_trained[index] else " (held out)"
    return f"{origin.file}:{origin.line}{state}"


def _surprising(audit: Audit, index: int) -> list[dict[str, Any]]:
    tokens, found = audit.corpus.tokens(index), audit.losses[index].surprising
    return [{"text": text_of(audit.data.tokenizer, [tokens[at]]), "loss": finite(loss)} for at, loss in found.items()]


def _answer(audit: Audit, index: int) -> str | None:
    return answer.text + "…" * (not answer.stopped) if (answer := audit.answers.get(index)) else None


def _shown(audit: Audit, index: int) -> ShownRow:
    question, tokenizer = audit.question(index), audit.data.tokenizer
    marks = [at in audit.losses[index].surprising for at, _ in enumerate(question.reference, len(question.prompt))]
    whole = text_of(tokenizer, question.reference)
    # A secret that is cut into pieces would not be recognised.
    pieces = text_pieces(tokenizer.backend_tokenizer, question.reference, marks) if masked(whole) == whole else None
    return ShownRow(
        question.id,
        _place(audit, index),
        f"{audit.scores[index]:.1f}",
        masked(prompt_text(tokenizer, question)),
        pieces or [(masked(whole), False)],
        [token["text"] for token in _surprising(audit, index)] if pieces else [],
        _answer(audit, index),
    )


def _worst(audit: Audit, count: int) -> list[ShownRow]:
    """Without the first lines that all their prompts share, such as a system prompt."""
    rows = [_shown(audit, index) for index in audit.ranked[:count]]
    prompts = list({row.prompt for row in rows})
    start = commonprefix(prompts).rfind("\n") + 1 if len(prompts) > 1 else 0  # noqa: RUF071 (these are no paths)
    return [row._replace(prompt="…" * bool(start) + row.prompt[start:]) for row in rows]


def _conflict(audit: Audit, conflict: Conflict) -> tuple[str, list[tuple[str, str]]]:
    """The prompt, and each answer with the places that give it."""
    tokenizer, rows = audit.data.tokenizer, []
    for samples in conflict[:_ANSWERS_PER_CONFLICT]:
        (question,) = questions_in(audit.corpus, samples[:1], audit.data.stop_ids)
        places = [f"{audit.corpus.sample_id(n)} at {_place(audit, n)}" for n in samples[:_PLACES_PER_ANSWER]]
        places += [f"and {len(samples) - len(places):,} more"] * (len(samples) > len(places))
        rows.append((masked(text_of(tokenizer, question.reference)), "\n".join(places)))
    return masked(prompt_text(tokenizer, question)), rows


def _start(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "…"


def _end(text: str, most: int) -> str:
    return text if len(text) <= most else "…" + text[-most:]


def _exclude_override(ids: Sequence[str], file: str) -> str:
    return shlex.quote(f"data.exclude=[{','.join(ids)}]" if len(ids) <= _IDS_ON_A_LINE else file)


def _lines(audit: Audit) -> Iterator[str]:
    conflicts = {index: n for n, found in enumerate(audit.conflicts, 1) for samples in found for index in samples}
    for index in audit.ranked:
        origin = audit.corpus.origin(index)
        line = {key: getattr(origin, key) for key in ("id", "user_id", "file", "line", "domain")}
        line |= {"held_out": not audit.is_trained[index], "score": finite(float(audit.scores[index]))}
        line |= {name: finite(float(sign[index])) for name, sign in audit.signs.items()}
        line |= {"surprising": _surprising(audit, index), "model_answer": _answer(audit, index)}
        yield json.dumps(masked_values(line | {"conflict": conflicts.get(index)})) + "\n"


def write_audit(folder: Path, audit: Audit, excluded: Sequence[str], exclude_file: str) -> None:
    write_owned(folder / ROWS_FILE, _lines(audit))
    write_owned(folder / EXCLUDE_FILE, _exclude_yaml(audit, excluded))
    scores = audit.scores[np.isfinite(audit.scores)]
    counts, edges = np.histogram(scores, 40)
    worst = _worst(audit, ANSWERED_ROWS)
    conflicts = (_conflict(audit, conflict) for conflict in audit.conflicts[:_CONFLICTS_ON_PAGE])
    write_page(
        folder / PAGE,
        "audit.html",
        cards={
            "rows": f"{len(audit.corpus):,}",
            "to exclude": f"{len(excluded):,}",
            "prompts with conflicting answers": f"{len(audit.conflicts):,}",
        },
        plots={"Scores": histogram_plot(edges, {"rows": counts}, x_label="score", y_label="rows")},
        override=_exclude_override(excluded, exclude_file) if excluded else None,
        excluded=set(excluded),
        rows=[row._replace(prompt=_end(row.prompt, _ON_PAGE)) for row in worst],
        thumbnails=[
            [page_thumbnail(image.file) for image in audit.corpus.images(n)] for n in audit.ranked[:ANSWERED_ROWS]
        ],
        conflicts=[(_end(prompt, _ON_PAGE), [(_start(a, _ON_PAGE), b) for a, b in rows]) for prompt, rows in conflicts],
        conflicts_left_out=max(0, len(audit.conflicts) - _CONFLICTS_ON_PAGE),
    )


def _exclude_yaml(audit: Audit, ids: Sequence[str]) -> Iterator[str]:
    yield "# The worst come first. Copy this file, and delete the lines of the rows that you want to keep.\n"
    yield "data:\n  exclude:" + " []" * (not ids) + "\n"
    for name in ids:
        index = audit.corpus.index_of(name)
        yield f"    - {json.dumps(name)}" + ("\n" if index is None else f"  # line {audit.corpus.origin(index).line}\n")


def show_audit(audit: Audit, excluded: Sequence[str], exclude_file: str) -> None:
    say(
        f"The rows that look most wrong, of {len(audit.corpus):,}. Surprising tokens are between ⟦ and ⟧.\n",
        style="bold",
    )
    for row in _worst(audit, _ROWS_IN_TERMINAL):
        say(f"{row.id}  {row.place}  score {row.score}", style="bold cyan")
        marked = "".join(f"⟦{text}⟧" if is_marked else text for text, is_marked in row.pieces)
        texts = {"prompt": _end(row.prompt, _IN_TERMINAL), "in the data": _start(marked, _IN_TERMINAL)}
        texts |= {
            "surprising": ", ".join(map(repr, row.surprising)),
            "the model": _start(row.answer or "", _IN_TERMINAL),
        }
        for label, text in texts.items():
            if text.strip():
                say(f"  {label:<13}{' '.join(text.split())}")
    say(f"\nPrompts with conflicting answers: {len(audit.conflicts):,}", style="bold")
    for prompt, rows in (_conflict(audit, conflict) for conflict in audit.conflicts[:_CONFLICTS_IN_TERMINAL]):
        say(" ".join(_end(prompt, _IN_TERMINAL).split()), style="cyan")
        show_table("", ["answer", "rows"], [(_start(answer, _IN_TERMINAL), places) for answer, places in rows])
    if not excluded:
        say("No training row stands out. To choose the worst all the same, set audit.top=N.")
        return
    say(f"To train without {len(excluded):,} rows, give `train` a new run_dir, and this in place of any data.exclude:")
    say(_exclude_override(excluded, exclude_file))
    say(f"Read them first, since a hard row looks wrong too. {exclude_file} lists them. audit.top=N sets how many.")
