"""filter, format, fraction, max_rows, columns.weight, data.dedupe and data.decontaminate."""

import copy
import csv
import json
import random
from dataclasses import replace

import numpy as np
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
    for _ in range(2):  # the second time from the cache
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
    trained.path = trained.paths(mode)[0]
    packs = [replace(pack, sample_weights=own) for pack, own in zip(packs, np.split(weights, len(packs)), strict=True)]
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


def as_first_release(run):
    """Its corpus in format 1, and its identity without the entry that came later."""
    (store,) = (run.folder.parent / "cache").glob("v2-*/")
    summary = json.loads((store / "store.json").read_text())
    (store / "store.json").write_text(json.dumps(summary | {"version": 1}))
    for path in (run.folder / "run.json", *run.folder.glob("checkpoints/*/state.json")):
        content = json.loads(path.read_text())
        content.pop("checksum", None)
        del content.get("facts", content)["identity"]["loss masks"]
        path.write_text(json.dumps(content))
    return store.rename(store.with_name(store.name.replace("v2", "v1")))


def test_a_run_of_the_first_release_goes_on_as_it_began_or_is_refused(run, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "data").mkdir()
    rows = [chat(f"q{n}", {"role": "assistant", "content": "no", "loss_scale": 0}, "q", "yes") for n in range(60)]
    write_jsonl(folder / "rows.jsonl", rows)
    words = (f"data.path={folder}", "trainer.max_steps=3")
    whole, stopped = (
        run.at(name, *words, f"data.cache_dir={tmp_path / cache}")
        for name, cache in (("whole", "own"), ("stopped", "cache"))
    )
    with monkeypatch.context() as patch:
        patch.setattr("sft_app.data.records.messages.loss_weight", lambda entry: None)  # as that release read it
        assert whole.train() == 0
        faults.Signal(1)(patch)
        assert stopped.train() == 75
    store = as_first_release(stopped)
    (folder / "more.txt").write_text("A file that was passed over.")
    hidden = store.rename(store.with_name("hidden"))
    assert stopped.train() == 2
    assert "no longer in the cache" in capsys.readouterr().err
    hidden.rename(store)
    assert stopped.train() == 0
    assert "A new run would get other tokens or masks" in capsys.readouterr().err
    assert_identical(stopped, whole)
