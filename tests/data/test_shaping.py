"""filter, format, fraction, max_rows, columns.weight, data.dedupe and data.decontaminate."""

import copy
import csv
import io
import json
import random
from dataclasses import replace

import jinja2
import numpy as np
import openpyxl
import pytest

import sft_app
from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import chat, exchange, ids_of, marked
from tests.families import tiny_family_model
from tests.helpers import random_chats, write_jsonl
from tests.reference import errors, packed_lm, packs_for, random_samples, reference_step, training_step
from tests.training import faults
from tests.training.support import Run, assert_identical, assert_same_curve

ROWS = [
    {"Title": "{{ 7 * 7 }}", "My Body": "b", "Score": 10, "ok": True, "reply": 1.5},
    {"Title": "t", "My Body": "b", "Score": 2, "ok": True, "reply": "low"},
    {"Title": "t", "My Body": "b", "Score": 5, "ok": False, "reply": "not ok"},
]
FORMAT = {"format__prompt": "{{ title }}: {{ row['my body'] }}", "format__response": "={{ Reply }}"}


@pytest.mark.parametrize("as_csv", [False, True])
def test_rows_are_filtered_and_formatted_and_their_text_is_never_evaluated(prepare, tmp_path, as_csv):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["An export"], list(ROWS[0]), *(row.values() for row in ROWS)])
    data = prepare(tmp_path / "rows.csv" if as_csv else ROWS, filter="score >= 4 and ok", **FORMAT)
    assert marked(data) == [exchange("{{ 7 * 7 }}: b", "=1.5")]
    assert (data.rows, texts(data.notices, warnings=True)) == ({"read": 3, "filter": 2}, [])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("scroe > 3", "'scroe'.*Columns: title, my body, score"),
        ("ok or scroe | default(1)", "'scroe'.*Columns: title, my body, score"),
        ("title.__class__.__mro__", "unsafe"),
        ("score >", "not valid Jinja"),
        ("score > 99", "3 rows .* dropped by the filter"),
    ],
)
def test_a_wrong_expression_is_refused(prepare, expression, message):
    with pytest.raises(InputError, match=message):
        prepare(ROWS, filter=expression, **FORMAT)


TYPED = [
    {"q": "a", "n": 5, "x": 2.5, "on": False, "zero": 0, "gap": None, "tags": ["b", "c"], "title": "1984", "at": 1},
    {"q": "d", "n": 12, "x": -0.5, "on": True, "zero": 3, "gap": 4, "tags": ["e", "f"], "title": "Emma", "at": 0},
]
EXPRESSIONS = [
    *("n * 2", "2 * n", "n + 1", "n + x", "n // 2", "n % 2", "n ** 2", "-x", "x | abs", "x | round", "1 - x"),
    *(
        "'y' if on else 'n'",
        "'y' if zero else 'n'",
        "not zero",
        "on is false",
        "gap is none",
        "n is number",
        "n is odd",
    ),
    *("tags[at]", "tags | join('/')", "'b' in tags", "{0: 'no', 1: 'yes'}[at]", "[n, zero] | max", "[n, x] | sum"),
    *("'%.2f' % x", "'%03d' | format(n)", "'{:.1f}'.format(x)", "n in [5, 6]", "n > x", "{'n': n} | tojson", "[n, on]"),
    *("title + '!'", "title | length", "title.lower()", "title in 'in 1984'", "title == '1984'", "row['n'] * 2"),
]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_table_computes_as_plain_jinja_does_on_the_same_values(prepare, tmp_path, suffix):
    path, book = tmp_path / f"rows.{suffix}", openpyxl.Workbook()
    table = [list(TYPED[0]), *([json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in TYPED)]
    for cells in table:
        book.active.append(cells)
    book.save(path) if suffix == "xlsx" else path.write_text(csv_text(table))
    template = " ".join(f"{{{{ {expression} }}}}" for expression in EXPRESSIONS)
    jinja = jinja2.Environment(finalize=lambda value: value if isinstance(value, str) else json.dumps(value))
    expected = [exchange(row["q"], jinja.from_string(template).render(row, row=row)) for row in TYPED]
    for rows in (path, TYPED):
        assert marked(prepare(rows, format__prompt="{{ q }}", format__response=template)) == expected
        kept = prepare(rows, format__prompt="{{ q }}", format__response=template, filter="2 * n > 11 and zero")
        assert marked(kept) == expected[1:]


def csv_text(table):
    csv.writer(out := io.StringIO()).writerows(table)
    return out.getvalue()


def test_a_cell_prints_as_it_is_spelled_and_an_unclear_number_is_not_computed_with(prepare, tmp_path):
    cells = ["007", "1.10", "TRUE", '{"a":1}', "4,5"]
    (path := tmp_path / "rows.csv").write_text(csv_text([["prompt", "x"], *(["q", cell] for cell in cells)]))
    assert marked(prepare(path, format__response="{{ x }}")) == [exchange("q", cell) for cell in cells]
    assert marked(prepare(path, format__response="{{ x | tojson }}"))[0] == exchange("q", '"007"')
    with pytest.raises(InputError, match=r"csv:6: .*'4,5' is not a plain number"):
        prepare(path, format__response="{{ x * 2 }}")
    with pytest.raises(InputError, match="backslash and an n"):
        prepare(path, format__response="{{ x }}\\nDone.")


def test_expressions_pass_through_the_command_line():
    words = ["data.path=x", "data.filter=score >= 4 and lang in ['de', 'en']", "data.format.prompt={{ a }}, {{ b }}"]
    data = sft_app.load_config([*words, "data.format.response={{ c }}"]).data
    assert [data.filter, data.format.prompt, data.format.response] == [
        *(w.partition("=")[2] for w in words[1:]),
        "{{ c }}",
    ]


def test_copies_go_and_a_larger_choice_holds_a_smaller_one(prepare):
    rows = [chat(f"q{number % 100}", "a") for number in range(150)]
    assert ids_of(prepare(rows, dedupe=True).train) == [f"data:{number}" for number in range(1, 101)]
    half, few = prepare(rows, dedupe=True, fraction=0.5), prepare(rows, dedupe=True, fraction=0.5, max_rows=10)
    assert few.rows == {"read": 150, "data.dedupe": 50, "fraction": 50, "max_rows": 40}
    assert set(ids_of(few.train)) < set(ids_of(half.train))
    assert 15 < np.count_nonzero(half.train.rows < 50) < 35


def test_overlap_is_found_in_any_case_and_spacing_and_a_system_prompt_is_none(prepare, tmp_path):
    rng = random.Random(0)

    def words(count):
        return " ".join(f"w{rng.randrange(10**6)}" for _ in range(count))

    system, questions = words(30), [words(20), words(9), words(40), words(20)]
    tests = [chat(text, "a", system=system) for text in questions] + [{"task": words(3)}]
    planted = [questions[0].upper().replace(" ", "\n  "), f"x {questions[1]}!", " ".join(questions[2].split()[5:18])]
    near = " ".join(questions[3].split()[:12])
    rows = [chat(text, "a", system=system) for text in (*planted, near, *(words(20) for _ in range(20)))]
    for attempt in ("fresh", "cached", "changed"):
        if attempt == "changed":
            (entry,) = (tmp_path / "cache").glob("*.overlap-*")
            entry.write_bytes(b"\0" + entry.read_bytes()[1:])
        data = prepare(rows, decontaminate=[str(write_jsonl(tmp_path / "held.jsonl", tests))])
        assert ids_of(data.train) == [f"data:{number}" for number in range(4, 25)]
        assert "1 of the 5 rows" in texts(data.notices, warnings=True)[0]


@pytest.mark.parametrize("mode", ["packed", "rows", "single"])
def test_a_weight_scales_its_sample_s_gradient(mode):
    model, samples, weights = tiny_family_model("llama"), random_samples([20, 9], prefix=5), np.float32([3, 0.5])
    counts = np.array([mask[1:].sum() for _, _, mask in samples])
    parts = [reference_step(copy.deepcopy(model), [sample]) for sample in samples]
    wanted = [
        sum(float(share) * part[n] for share, part in zip(weights * counts / counts.sum(), parts, strict=True))
        for n in (0, 1)
    ]
    trained, packs = packed_lm(model), packs_for(mode, samples, share=mode == "packed")
    trained.switch.use(trained.switch.paths(mode)[0])
    packs = [replace(pack, sample_weights=w) for pack, w in zip(packs, np.split(weights, len(packs)), strict=True)]
    assert max(errors(training_step(trained, packs), wanted)) < 1e-5


def test_a_shaped_run_has_one_curve_resumes_and_says_what_it_dropped(run, tmp_path, monkeypatch):
    rows = [row | {"w": number % 4, "keep": number % 7 > 0} for number, row in enumerate(random_chats(80) * 2)]
    words = ("data.columns.weight=w", "data.filter=keep", "data.dedupe=true", "data.max_rows=50", "trainer.max_steps=4")
    whole = run.at("whole", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", *words)
    padded, stopped = whole.at("padded", "packing=pad"), whole.at("stopped")
    assert (
        whole.train("logger.report=true")
        == padded.train()
        == Run(tmp_path / "check", whole.words, "verify").train()
        == 0
    )
    assert_same_curve(padded, whole)
    assert whole.series("train/objective")[0] > 1.2 * whole.series("train/loss")[0]
    with monkeypatch.context() as patch:
        faults.Signal(2)(patch)
        assert stopped.train() == 75
    assert stopped.train("data.dedupe=false") == 2
    assert stopped.train() == 0
    assert_identical(stopped, whole)
    for name in ("report.html", "export/README.md"):
        assert "23 dropped for filter" in (whole.folder / name).read_text()
