"""One conversation, as each maker documents it. All have to give the same sample, and nothing may go unreported."""

import copy
import json
import random

import pytest

from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, chat, marked, supervised
from tests.helpers import write_jsonl

SYSTEM, ASKED, THOUGHT, RESULT, SAID = "Be exact.", "Stock of nails?", "Ask the shed.", '{"left": 40}', "Forty."
ARGUMENTS = {"item": "nails"}
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
NAMED = {"name": "stock", "description": "Counts."}
FUNCTION = NAMED | {"parameters": SCHEMA}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def typed(kind, **keys):
    return {"type": kind, **keys}


OPENAI = [
    said("developer", SYSTEM),
    said("user", [typed("text", text=ASKED)]),
    said(
        "assistant",
        None,
        reasoning_content=THOUGHT,
        refusal=None,
        annotations=[],
        tool_calls=[typed("function", id="a", index=0, function={"name": "stock", "arguments": json.dumps(ARGUMENTS)})],
    ),
    said("tool", RESULT, tool_call_id="a"),
    said("assistant", SAID),
]
ROWS = {
    "OpenAI chat": {"messages": OPENAI, "tools": [typed("function", function=FUNCTION)]},
    "Responses": {
        "instructions": SYSTEM,
        "tools": [typed("function", **FUNCTION)],
        "input": [said("user", [typed("input_text", text=ASKED)], type="message")],
        "output": [
            typed("reasoning", id="rs", summary=[typed("summary_text", text=THOUGHT)]),
            typed(
                "function_call", id="fc", call_id="a", name="stock", arguments=json.dumps(ARGUMENTS), status="completed"
            ),
            typed("function_call_output", call_id="a", output=RESULT),
            said("assistant", [typed("output_text", text=SAID, annotations=[])], type="message", status="completed"),
        ],
    },
    "Harmony": {
        "messages": [
            said(
                "developer",
                [typed("developer_content", instructions=SYSTEM, tools={"functions": {"tools": [FUNCTION]}})],
            ),
            {"author": {"role": "user"}, "content": [typed("text", text=ASKED)]},
            said("assistant", THOUGHT, channel="analysis"),
            said(
                "assistant",
                json.dumps(ARGUMENTS),
                channel="commentary",
                recipient="functions.stock",
                content_type="json",
            ),
            said("tool", RESULT, name="functions.stock", channel="commentary", recipient="assistant"),
            said("assistant", SAID, channel="final"),
        ]
    },
    "Anthropic": {
        "system": [typed("text", text=SYSTEM, cache_control={"type": "ephemeral"})],
        "tools": [NAMED | {"input_schema": SCHEMA}],
        "messages": [
            said("user", ASKED),
            said(
                "assistant",
                [
                    typed("thinking", thinking=THOUGHT, signature="x"),
                    typed("tool_use", id="a", name="stock", input=ARGUMENTS),
                ],
            ),
            said("user", [typed("tool_result", tool_use_id="a", is_error=False, content=[typed("text", text=RESULT)])]),
            said("assistant", [typed("text", text=SAID)]),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            said("user", [{"text": ASKED}]),
            said(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "x"}}},
                    {"toolUse": {"toolUseId": "a", "name": "stock", "input": ARGUMENTS}},
                ],
            ),
            said(
                "user", [{"toolResult": {"toolUseId": "a", "content": [{"json": {"left": 40}}], "status": "success"}}]
            ),
            said("assistant", [{"text": SAID}]),
        ],
    },
    "Gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [json.loads(json.dumps(FUNCTION).replace('"object"', '"OBJECT"'))]}],
        "contents": [
            {"parts": [{"text": ASKED}]},
            {
                "role": "model",
                "parts": [
                    {"text": THOUGHT, "thought": True},
                    {"functionCall": {"name": "stock", "args": ARGUMENTS}, "thoughtSignature": "x"},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": {"left": 40}}}]},
            {"role": "model", "parts": [{"text": SAID}]},
        ],
    },
    "Cohere": {
        "preamble": SYSTEM,
        "tools": [NAMED | {"parameter_definitions": {"item": {"type": "str", "required": True}}}],
        "chat_history": [
            {"role": "USER", "message": ASKED},
            {"role": "CHATBOT", "tool_plan": THOUGHT, "tool_calls": [{"name": "stock", "parameters": ARGUMENTS}]},
            {"role": "TOOL", "tool_results": [{"call": {"name": "stock"}, "outputs": {"left": 40}}]},
            {"role": "CHATBOT", "message": SAID},
        ],
    },
    "LLaMA-Factory": {
        "tools": json.dumps([FUNCTION]),
        "messages": [
            said("system", [typed("text", value=SYSTEM)], loss_weight=0.0),
            said("user", [typed("text", value=ASKED)], loss_weight=0.0),
            said(
                "assistant",
                [
                    typed("reasoning", value=THOUGHT),
                    typed("tool_call", value=json.dumps({"name": "stock", "arguments": ARGUMENTS})),
                ],
                loss_weight=1.0,
            ),
            said("tool", [typed("text", value=RESULT)], loss_weight=0.0),
            said("assistant", [typed("text", value=SAID)], loss_weight=1.0),
        ],
    },
    "ms-swift": {
        "chat_template_kwargs": {"tools": [FUNCTION]},
        "messages": [
            *(said("system", SYSTEM), said("user", ASKED), said("assistant", "", reasoning_content=THOUGHT)),
            said("tool_call", json.dumps({"name": "stock", "arguments": ARGUMENTS})),
            *(said("tool_response", RESULT), said("assistant", SAID, loss=True)),
        ],
    },
}
CALL = json.dumps({"name": "stock", "arguments": ARGUMENTS})
CALLED = f"<think>\n{THOUGHT}\n</think>\n<tool_call>{CALL}</tool_call>{END}"


@pytest.fixture
def read(prepare):
    return lambda rows, **settings: prepare(rows, model__chat_template="chatml", **settings)


@pytest.mark.parametrize("name", ROWS)
def test_each_format_gives_the_same_sample_and_no_warning(read, name):
    data = read([ROWS[name]])
    assert supervised(data) == [[CALLED, SAID + END]]
    (text,) = marked(data)
    assert [text] == marked(read([ROWS["OpenAI chat"]]))
    assert all(piece in text for piece in (SYSTEM, json.dumps(SCHEMA), f"tool\n{RESULT}{END}"))
    assert not [notice.text for notice in data.notices if notice.is_warning or notice.kind.startswith("unused")]


def objects_of(row):
    """The row, its messages, and their parts."""
    lists = (row.get(name, []) for name in ("messages", "input", "output", "contents", "chat_history"))
    messages = [message for entries in lists for message in entries]
    inner = (message.get(name) for message in messages for name in ("content", "parts", "tool_calls", "summary"))
    return [row, *messages, *(part for parts in inner if isinstance(parts, list) for part in parts)]


def test_a_key_planted_anywhere_is_reported_with_its_count_and_value(read):
    rng = random.Random(0)
    for name, original in ROWS.items():
        rows, values = [], []
        for place in range(len(objects_of(original))):
            row, value = copy.deepcopy(original), rng.choice([0, False, 0.5, "text", [1], {"a": 1}])
            objects_of(row)[place][f"odd{place}"] = value
            rows, values = [*rows, row, row], [*values, value]
        told = [notice.text for notice in read(rows).notices]
        for place, value in enumerate(values):
            (line,) = [text for text in told if f"'odd{place}'" in text]
            assert "2 rows" in line and line.endswith(json.dumps(value)), name


def answer(content, **keys):
    return chat("q", said("assistant", content, **keys))


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        (answer([typed("text", text="No. ", train=False), typed("text", text="Yes.")]), ["Yes." + END]),
        (
            answer([typed("text", text="A"), typed("text", text=" b", weight=0), typed("text", text=" C")]),
            ["A", " C" + END],
        ),
        (answer("No, yes.", train_detail=[{"begin_offset": 3, "end_offset": 7, "train": True}]), [" yes." + END]),
        (chat("q", said("assistant", "No.", step_loss_mask=0), "q", "Yes."), ["Yes." + END]),
        (chat("q", said("assistant", "No.", loss_scale=0), "q", "Yes."), ["Yes." + END]),
        ({"segments": [{"label": False, "text": "Q:"}, {"label": True, "text": " yes"}]}, [" yes" + END]),
        ({"chosen": "\n\nHuman: q\n\nAssistant: Yes.", "rejected": "\n\nHuman: q\n\nAssistant: No."}, ["Yes." + END]),
        (
            {"chosen_messages": chat("q", "Yes.")["messages"], "rejected_messages": chat("q", "No.")["messages"]},
            ["Yes." + END],
        ),
        (
            {"input": chat("q"), "preferred_output": [said("assistant", "Yes.")], "non_preferred_output": []},
            ["Yes." + END],
        ),
        (
            {"request": chat("q"), "response": {"choices": [{"message": said("assistant", None, refusal="No.")}]}},
            ["No." + END],
        ),
    ],
)
def test_flags_and_preferences_are_honoured(read, row, trained):
    assert supervised(read([row])) == [trained]


def test_verdicts_are_honoured_and_a_column_that_might_be_one_gets_a_warning(read):
    rows = [
        chat("q", "No.", label=0),
        {"question": "q", "answer": "No.", "kto_tag": "false"},
        chat("q", "Yes.", reward=-1),
    ]
    data = read(rows)
    assert supervised(data) == [["Yes." + END]]
    (text,) = texts(data.notices, warnings=True)
    assert all(word in text for word in ("'reward'", "`filter`", "`columns.weight`", "-1"))


def test_turns_of_different_weights_become_samples_of_their_own(read):
    data = read([chat("q", said("assistant", "A", loss_scale=2), "q", "B")])
    assert (supervised(data), data.train.weights.tolist()) == ([["A" + END], ["B" + END]], [2, 1])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (answer("a", channel="aside"), "channel 'aside'"),
        (answer([{"inlineData": {"data": "x"}}]), "only be in a user"),
        ({"input": "q", "output": [typed("web_search_call", id="w")]}, "web_search_call"),
        (answer("a", train_detail=[{"begin_offset": 5, "end_offset": 9, "train": True}]), "offsets"),
    ],
)
def test_what_cannot_be_trained_is_named(read, row, cause):
    with pytest.raises(InputError, match=cause):
        read([row])


def test_advice_offers_no_name_and_no_rejected_answer(read, tmp_path):
    row = {"ticket": "q", "agent_name": "n", "rejected_reply": "No.", "note": "x", "remark": "y"}
    with pytest.raises(InputError, match=r'rejected_reply \("No."\).*prompt=NAME data.columns.response=NAME'):
        read(write_jsonl(tmp_path / "rows.jsonl", [row]))


def test_the_most_frequent_warning_comes_first(read):
    rows = [answer("a", **{f"key{kind}": 1}) for kind in range(13) for _ in range(kind + 1)]
    assert [text.split()[1] for text in texts(read(rows).notices, warnings=True)] == [str(13 - n) for n in range(13)]
