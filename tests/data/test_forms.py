"""Every form of record becomes the same conversation."""

import json
import re
import shlex

import pyarrow as pa
import pytest
from pyarrow import parquet

from sft_app.config.data import SourceConfig
from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, chat, exchange, ids_of, marked, supervised
from tests.helpers import CHAT_TEMPLATE

SYSTEM = f"<|im_start|>system\nrules{END}\n"
ONE = exchange("q", "a")
TWO = exchange("p", "b") + ONE
CONTEXT = exchange("p", "b").replace("«", "").replace("»", "")
SPOKEN = "\n\nHuman: p\n\nAssistant: b\n\nHuman: q\n\nAssistant:"
CHATML = f"<|im_start|>user\nq{END}\n<|im_start|>assistant\n"


def shared(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


FORMS = {
    "messages": (chat("p", "b", "q", "a"), TWO),
    "bare list": (chat("q", "a")["messages"], ONE),
    "messages as a string": ({"messages": json.dumps(chat("q", "a")["messages"])}, ONE),
    "messages as pandas prints them": ({"messages": repr(chat("q", "a")["messages"])}, ONE),
    "developer": ({"messages": [{"role": "developer", "content": "rules"}, *chat("q", "a")["messages"]]}, SYSTEM + ONE),
    "typed parts": (chat({"role": "user", "content": [{"type": "text", "text": "q"}]}, "a"), ONE),
    "unanswered last turn": (chat("q", "a", "thanks"), ONE),
    "sharegpt": (shared(("Human", "p"), ("GPT", "b"), ("USER", "q"), ("model", "a")), TWO),
    "sharegpt system": (shared(("human", "q"), ("gpt", "a")) | {"system": "rules"}, SYSTEM + ONE),
    "alpaca": ({"instruction": "q", "input": "", "output": "a", "text": "ignored"}, ONE),
    "alpaca input": ({" Instruction ": "q", "input": "x", "output": "a"}, exchange("q\n\nx", "a")),
    "alpaca history": ({"instruction": "q", "output": "a", "system": "rules", "history": [["p", "b"]]}, SYSTEM + TWO),
    "completion": ({"prompt": "q", "completion": "a"}, ONE),
    "completion messages": (
        {"prompt": chat("p", "b", "q")["messages"], "completion": [{"role": "assistant", "content": "a"}]},
        CONTEXT + ONE,
    ),
    "question": ({"question": "q", "answer": "a"}, ONE),
    "input and target": ({"input": "q", "target": "a"}, ONE),
    "pairs": ({"history": [{"user": "p", "bot": "b"}, {"user": "q", "bot": "a"}]}, TWO),
    "pairs as lists": ({"history": [["user", "b"], ["q", "a"]]}, exchange("user", "b") + ONE),
    "pairs with input": ({"turns": [{"instruction": "q", "input": "x", "output": "a"}]}, exchange("q\n\nx", "a")),
    "role and content as lists": ({"messages": [["system", "rules"], ["human", "q"], ["ai", "a"]]}, SYSTEM + ONE),
    "completion messages as text": (
        {"prompt": json.dumps(chat("q")["messages"]), "completion": repr([{"role": "assistant", "content": "a"}])},
        ONE,
    ),
    "chosen chat as text": (
        {"prompt": "q", "chosen": repr(chat("q", "a")["messages"]), "rejected": repr(chat("q", "b")["messages"])},
        ONE,
    ),
    "chosen alone": ({"prompt": "q", "chosen": "a", "id": 1}, ONE),
    "text": ({"text": "red cat", "id": 3, "url": "u"}, f"red« cat{END}»"),
    "chosen": ({"prompt": "q", "chosen": "a", "rejected": "wrong"}, ONE),
    "chosen chat": (
        {"chosen": chat("p", "b", "q", "a")["messages"], "rejected": chat("p", "b", "q", "wrong")["messages"]},
        CONTEXT + ONE,
    ),
    "chosen row": ({"chosen": chat("q", "a", system="rules"), "rejected": chat("q", "wrong")}, SYSTEM + ONE),
    "chosen row as text": ({"chosen": json.dumps(chat("q", "a")), "rejected": json.dumps(chat("q", "wrong"))}, ONE),
    "chosen after its prompt": ({"prompt": "q", "chosen": "q\na", "rejected": "q\nwrong"}, ONE),
    "transcript beside its prompt": (
        {"prompt": "q", "chosen": SPOKEN + " a", "rejected": SPOKEN + " wrong"},
        CONTEXT + ONE,
    ),
    "transcript as the prompt": ({"prompt": SPOKEN, "chosen": " a", "rejected": " wrong"}, CONTEXT + ONE),
    "transcript as the answer": (
        {"prompt": "Write a scene.", "completion": "Human: p\n\nAssistant: b"},
        exchange("Write a scene.", "Human: p\n\nAssistant: b"),
    ),
    "ChatML": ({"text": SYSTEM + CONTEXT + CHATML + f"a{END}<|endoftext|>"}, SYSTEM + TWO),
    "ChatML in two cells": ({"prompt": CONTEXT + CHATML, "completion": f"a{END}\n"}, CONTEXT + ONE),
    "Llama 3's markers": (
        {
            "text": "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nq<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\na<|eot_id|>"
        },
        ONE,
    ),
    "Gemma's markers": ({"text": "<bos><start_of_turn>user\nq<end_of_turn>\n<start_of_turn>model\na"}, ONE),
    "text with its end token": ({"text": f"red cat{END}\n"}, f"red« cat{END}»"),
    "chosen turn": (shared(("human", "q")) | {"chosen": {"from": "gpt", "value": "a"}, "rejected": {}}, ONE),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_detected(prepare, form):
    row, expected = FORMS[form]
    assert marked(prepare([row, row])) == [expected] * 2


def test_columns_map_anything_else(prepare):
    row = {"Ask": "q", "reply": {"texts": ["a"]}, "answer": "wrong", "Topic": "pets", "key": 7}
    data = prepare(
        [row], columns__prompt="ask", columns__response="reply.texts.0", columns__domain="topic", columns__id="key"
    )
    assert marked(data) == [ONE]
    assert (data.train.origin(0).domain, data.train.origin(0).user_id) == ("pets", "7")


@pytest.mark.parametrize("role", ["prompt", "response", "messages", "domain", "group", "system", "input"])
def test_a_misspelt_column_is_an_error(prepare, role):
    with pytest.raises(InputError, match=r"data\.columns"):
        prepare([{"question": "q", "answer": "a"}], **{f"columns__{role}": "nope"})


@pytest.mark.parametrize("other", ["code", "category", "the answer"])
def test_text_beside_unknown_columns_is_refused_with_overrides_that_work(prepare, other):
    rows = [{"text": "q", other: "a"}]
    with pytest.raises(InputError, match=rf'Columns: text \("q"\), {other} \("a"\)') as error:
        prepare(rows)
    overrides = shlex.split(re.search(r"as in: (.*) \(or", str(error.value))[1])
    settings = dict(word.removeprefix("data.").replace(".", "__").split("=") for word in overrides)
    assert marked(prepare(rows, **settings)) == [ONE]
    assert supervised(prepare(rows, columns__text="text")) == [[END]]


def test_a_column_that_would_be_detected_can_be_turned_off(prepare):
    rows = [{"question": "q", "context": "x", "reasoning": "y", "answer": "a", "image": "ubuntu:24.04"}]
    assert marked(prepare(rows, columns__input="", columns__reasoning="")) == [ONE]


def test_two_possible_answers_are_not_guessed_between(prepare):
    with pytest.raises(InputError, match=r"data\.columns\.response=answer or data\.columns\.response=solution"):
        prepare([{"problem": "q", "solution": "long", "answer": "short"}])


def test_a_system_prompt_from_text_or_a_file(prepare, tmp_path):
    (tmp_path / "rules.txt").write_text("rules\n")
    for system in ("rules", tmp_path / "rules.txt"):
        assert marked(prepare([chat("q", "a")], system=system)) == [SYSTEM + ONE]
    assert "system\nrules\n\nown<" in marked(prepare([chat("q", "a", system="own")], system="rules"))[0]
    with pytest.raises(InputError, match="looks like a file"):
        prepare([chat("q", "a")], system="rulez.txt")


def test_formatted_text_stays_raw_text_on_request(prepare):
    data = prepare([{"text": CHATML + f"a{END}"}], special_tokens="parse")
    assert data.train.tokens(0).tolist() == data.tokenizer.encode(CHATML + f"a{END}")
    assert data.train.loss_mask(0)[1:].all()


def test_raw_pairs_skip_the_template(prepare):
    assert marked(prepare([{"prompt": "red:", "completion": " cat"}], raw=True)) == [f"red:« cat{END}»"]


def test_ready_token_ids(prepare):
    rows = [{"input_ids": [5, 6, 7, 0], "labels": [5, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}]
    corpus = prepare(rows).train
    assert (corpus.tokens(0).tolist(), corpus.loss_mask(0).tolist()) == ([5, 6, 7], [False, False, True])


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_beside_token_ids_is_obeyed(prepare, name):
    rows = [{"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1], "labels": [5, 6, 7, -100], "position_ids": [0, 1, 2, 3]}]
    assert prepare(rows).train.loss_mask(0).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    "sign", [{"seq_lengths": [2, 2]}, {"position_ids": [0, 1, 0, 1]}, {"attention_mask": [1, 1, 2, 2]}]
)
def test_token_ids_that_are_packed_already_are_refused(prepare, sign):
    with pytest.raises(InputError, match="packed already"):
        prepare([{"input_ids": [5, 6, 7, 8], **sign}])


def test_the_user_says_whether_one_cell_that_spells_out_messages_is_a_chat(prepare):
    transcript = json.dumps(chat("q")["messages"])
    rows = [{"prompt": transcript, "completion": "a"}]
    with pytest.raises(InputError, match=r"data\.columns\.messages=prompt; .* data\.columns\.prompt=prompt"):
        prepare(rows)
    assert marked(prepare(rows, columns__prompt="prompt")) == [exchange(transcript, "a")]
    assert marked(prepare(rows, columns__messages="prompt")) == [ONE]


@pytest.mark.parametrize(
    "media",
    [
        {"photo_path": "a/1.JPG"},
        {"imageUrl": "https://example.org/17"},
        {"file_name": "7.wav"},
        {"meta": {"img": "data:image/png;base64,AAAA"}},
        {"attachments": [{"name": "talk.mp4"}]},
    ],
)
def test_a_row_is_not_trained_without_its_media(prepare, media):
    in_message = chat({"role": "user", "content": "q", **media}, "a")
    harmless = chat("q", "a", image_id=7, file="notes.txt", url="https://example.org/a.png", image_path="")
    data = prepare([chat("q", "a", **media), in_message, harmless], bad_rows="skip")
    assert (ids_of(data.train), data.rows["bad rows"]) == (["data:3"], 2)


def test_documents_reach_the_template_or_stop_the_run(prepare, tmp_path):
    template = tmp_path / "with_documents.jinja"
    template.write_text("{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + CHAT_TEMPLATE)
    given = [[{"text": "red hill"}], ["red hill"], '[{"text": "red hill"}]', "red hill", []]
    rows = [chat("q", "a", documents=documents) for documents in given]
    assert marked(prepare(rows, model__chat_template=template)) == ["[red hill]" + ONE] * 4 + [ONE]
    with pytest.raises(InputError, match=r"does not render documents.*data\.columns\.documents="):
        prepare(rows, bad_rows="skip")
    assert marked(prepare(rows, columns__documents="")) == [ONE] * 5


def test_masks_may_be_written_as_floats(prepare):
    corpus = prepare(
        [{"input_ids": [5.0, 6, 7, 0], "attention_mask": [1.0, 1, 1, 0.0], "loss_mask": [0.0, 0, 1.0, 0]}]
    ).train
    assert (corpus.tokens(0).tolist(), corpus.loss_mask(0).tolist()) == ([5, 6, 7], [False, False, True])


def test_an_empty_answer_is_counted_and_an_earlier_one_does_not_replace_it(prepare):
    rows = [chat("p", "b", "q", {"role": "assistant", "content": "", "reasoning": "hm"}), chat("q", "a")]
    data = prepare(rows)
    assert supervised(data) == [["b" + END], ["a" + END]]
    assert "neither text nor a tool call" in texts(data.notices, warnings=True)[0]
    assert marked(prepare(rows, train_on="last_answer")) == [ONE]


BAD_ROWS = {
    "may be a verdict": {"prompt": "q", "response": "wrong", "chosen": False},
    "response=chosen": {"prompt": "q", "response_a": "x", "response_b": "y", "chosen": "b"},
    "could be the answer": {"history": [{"user": "q", "answer": "a", "response": "b"}]},
    "whole numbers": {"input_ids": [5, 6], "loss_mask": [0, 0.5]},
    "special_tokens=parse": {"text": "<s>[INST] q [/INST] a</s>"},
    "formatted as a chat": {"text": CHATML + f"a{END} and more"},
    "only 0 and 1": {"input_ids": [5, 6], "loss_mask": [-100, 6]},
    "do not shift": {"input_ids": [5, 6, 7], "labels": [6, 7, -100]},
    "labels has 1": {"input_ids": [5, 6], "labels": [5]},
    "outside this tokenizer": {"input_ids": [5, 99_999]},
    "takes none": chat({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}, "a"),
    "type 'input_audio'": chat({"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}, "a"),
    "has an image": chat("<image>q", "a", image="cat.png"),
    "role 'narrator'": chat({"role": "narrator", "content": "q"}, "a"),
    "weight is 0.5": chat("q", {"role": "assistant", "content": "a", "weight": 0.5}),
    "has no content": chat({"role": "user", "content": None}, "a"),
    "user's turn is empty": chat(" ", "a"),
    "is an object": {"question": "q", "answer": {"text": ["a"]}},
    "no prompt": {"chosen": "Human: q Assistant: a", "rejected": "Human: q Assistant: b"},
    "arguments of a tool call": chat("q", {"role": "assistant", "function_call": {"name": "f", "arguments": "{x"}}),
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_is_named(prepare, cause):
    with pytest.raises(InputError, match=rf"\.jsonl:2: .*{cause}"):
        prepare([chat("q", "a"), BAD_ROWS[cause]])


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"training": False}, {"masked": True}],
)
def test_a_flag_turns_off_the_loss_of_its_turn(prepare, flag):
    rows = [
        chat(
            "p", {"role": "assistant", "content": "b", **flag}, "q", {"role": "assistant", "content": "a", "weight": 1}
        )
    ]
    assert marked(prepare(rows)) == [CONTEXT + ONE]
    with pytest.raises(InputError, match="train_on=all contradicts"):
        prepare(rows, train_on="all")


def test_only_preferred_answers_are_trained_and_the_summary_says_so(prepare):
    data = prepare(
        [
            {"prompt": "q", "completion": "wrong", "label": False},
            {"prompt": "q", "completion": "a", "label": True},
            chat("q", "wrong", label=False),
            {"prompt": "q", "chosen": "a", "rejected": "wrong"},
        ]
    )
    assert marked(data) == [ONE, ONE]
    assert sum("preferred" in note for note in texts(data.notices, warnings=False)) == 2


def test_rows_with_no_answer_are_skipped_and_counted(prepare):
    empty = [chat("q"), chat("q", " "), {"question": "q", "answer": ""}, {"text": ""}]
    data = prepare([*empty, chat("q", "a"), {"question": "q", "answer": None}])
    assert ids_of(data.train) == ["data:5"]
    assert [re.search(r"(\d) rows? .* no answer", warning)[1] for warning in texts(data.notices, warnings=True)] == [
        "4",
        "1",
    ]
    with pytest.raises(InputError, match=r"nothing to train on.*4 rows"):
        prepare(empty)


def test_a_source_with_hardly_an_answer_stops(prepare):
    rows = [{"question": f"q{n}", "answer": "" if n else "a", "reply": "b"} for n in range(20)]
    with pytest.raises(InputError, match=r"(?s)19 of the 20 rows .*columns\.response.*max_dropped_fraction=1"):
        prepare(rows, bad_rows="skip")
    assert len(prepare(rows, max_dropped_fraction=1).train) == 1


def call(arguments, **message):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}], **message}


def written(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>{END}'


TOOL = {"name": "f", "description": "Finds.", "parameters": {}}
RESULT = {"role": "tool", "content": "found"}
TOOL_FORMS = {
    "no content": chat("q", call('{"x": "é"}'), RESULT, "a", tools=[{"type": "function", "function": TOOL}]),
    "null content": chat("q", call({"x": "é"}, content=None), RESULT, "a", tools=[TOOL]),
    "legacy": chat(
        "q",
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"x":"\\u00e9"}'}},
        {"role": "function", "name": "f", "content": "found"},
        "a",
        functions=[TOOL],
    ),
    "sharegpt": shared(
        ("human", "q"),
        ("function_call", '{"name": "f", "arguments": {"x": "é"}}'),
        ("observation", "found"),
        ("gpt", "a"),
    )
    | {"tools": json.dumps([TOOL])},
}


@pytest.mark.parametrize("form", TOOL_FORMS)
def test_a_call_has_loss_and_its_result_has_none(prepare, form):
    data = prepare([TOOL_FORMS[form]], model__chat_template="chatml")
    assert supervised(data) == [[written('{"x": "é"}'), "a" + END]]
    assert "tool\nfound" in marked(data)[0]
    assert json.dumps({"type": "function", "function": TOOL}) in marked(data)[0]


def test_each_call_keeps_its_own_argument_names(prepare, tmp_path):
    rows = [chat("q", call({"x": 1})), chat("q", call({"y": "b", "z": None}))]
    expected = [[written('{"x": 1}')], [written('{"y": "b", "z": null}')]]
    assert supervised(prepare(rows, model__chat_template="chatml")) == expected
    # In a Parquet struct, a null cannot be told from a key that only other rows have.
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    expected[1] = [written('{"y": "b"}')]
    assert supervised(prepare(tmp_path / "calls.parquet", model__chat_template="chatml")) == expected


def test_json_columns_saved_by_datasets_keep_real_nulls(prepare, tmp_path):
    messages = pa.array([json.dumps(chat("q", call({"z": None}))["messages"])], pa.json_())
    parquet.write_table(pa.table({"messages": messages}), tmp_path / "calls.parquet")
    assert supervised(prepare(tmp_path / "calls.parquet", model__chat_template="chatml")) == [[written('{"z": null}')]]


@pytest.mark.parametrize(
    "row",
    [
        *(chat("q", {"role": "assistant", "content": "a", key: "hm"}) for key in ("reasoning_content", "thinking")),
        chat("q", {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, "a"]}),
        {"question": "q", "reasoning": "hm", "answer": "a"},
        {"history": [{"user": "q", "reasoning": "hm", "bot": "a"}]},
        chat("q", {"role": "model", "parts": [{"thought": True, "text": "hm"}, {"text": "a"}]}),
    ],
)
def test_reasoning_is_trained(prepare, row):
    assert supervised(prepare([row], model__chat_template="chatml")) == [[f"<think>\nhm\n</think>\na{END}"]]


MODULE = '''
class Box:
    @property
    def size(self):
        """How big it is."""

        return 1

    def undocumented(self):
        return 2

    def abstract(self):
        """Nothing to write here."""
'''


def test_python_source_gives_both_tasks_and_keeps_a_file_on_one_side(prepare, tmp_path):
    (tmp_path / "code/site-packages").mkdir(parents=True)
    for number in range(20):
        (tmp_path / f"code/m{number:02}.py").write_text(MODULE.replace("return 1", f"return {number}"))
    (tmp_path / "code/z_copy.py").write_text(MODULE)
    (tmp_path / "code/z_broken.py").write_text("def (")
    (tmp_path / "code/site-packages/other.py").write_text(MODULE.replace("1", "99"))
    sources = {"code": SourceConfig(kind="python", path=str(tmp_path / "code"))}

    data = prepare(sources=sources)
    code = "@property\ndef size(self):\n    return 0"
    assert marked(data)[:2] == [
        exchange("Write this Python function.\n\n@property\ndef size(self):\n    How big it is.", code),
        exchange(f"Write a docstring for this Python function.\n\n{code}", "How big it is."),
    ]
    assert len(data.train) == 40
    assert data.train.domains == ("function_from_docstring", "docstring_from_function")
    assert (data.train.origin(0).user_id, data.train.origin(0).line) == ("m00.py:Box.size", 4)
    assert any("z_broken.py" in note for note in texts(data.notices, warnings=False))

    data = prepare(sources=sources, val_fraction=0.5)
    train, validation = ({part.origin(i).file for i in range(len(part))} for part in (data.train, data.validation))
    assert train and validation and not train & validation


def test_python_source_defaults_to_the_standard_library_without_its_tests(configure):
    from sft_app.data.sources.files import find_sources

    [source] = find_sources(configure(kind="python").data)
    names = {source.relative_name(path) for path in source.files.values()}
    assert {"argparse.py", "json/decoder.py"} <= names
    assert not [name for name in names if name.startswith(("test/", "site-packages/"))]
