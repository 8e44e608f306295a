"""The loss mask, under templates written for each kind of trouble."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, chat, exchange, ids_of, marked, sample_runs, supervised
from tests.helpers import CHAT_TEMPLATE, WORDS, tiny_tokenizer

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TRIMS = CHAT_TEMPLATE.replace("m.content", "m.content | trim")
NO_END_MARKER = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
DROPS_EARLIER_REASONING = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)


@pytest.fixture
def under(prepare, tmp_path):
    def run(template, rows, **settings):
        (tmp_path / "template.jinja").write_text(template)
        return prepare(rows, model__chat_template=tmp_path / "template.jinja", **settings)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(tokenizer):
        tokenizer.save_pretrained(tmp_path / "own")
        return tmp_path / "own"

    return save


def own_ids(data, row):
    return data.tokenizer.apply_chat_template(row["messages"], return_dict=False)


def with_bos(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    pair = ("<s>", tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[pair])
    return tokenizer


def test_there_is_one_bos_and_the_ids_are_the_tokenizers_own(prepare, saved):
    row, folder = chat("red cat", "runs"), saved(with_bos("{{ bos_token }}" + CHAT_TEMPLATE))
    expected = ["<s>" + exchange("red cat", "runs"), f"<s>«red cat{END}»"]
    for template in (None, "chatml"):
        data = prepare([row, {"text": "red cat"}], model__name=folder, model__chat_template=template)
        assert marked(data) == expected
        assert data.train.tokens(0).tolist() == own_ids(data, row)


def test_the_stop_token_has_loss_when_it_is_also_the_pad_token(prepare, saved):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = END
    assert supervised(prepare([chat("q", "a", "r", "b")], model__name=saved(tokenizer))) == [["a" + END, "b" + END]]


def test_the_next_roles_marker_can_be_the_stop_token(under):
    data = under(NO_END_MARKER, [chat("q", "a", "r", "b")])
    assert marked(data) == ["<|user|>q<|assistant|>«a<|user|>»r<|assistant|>«b<|user|>»"]
    assert data.tokenizer.convert_tokens_to_ids("<|user|>") in data.stop_ids


def test_eos_is_added_where_a_template_has_no_stop_token(under):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    data = under(template, [chat("q", "x", "r", "y")])
    assert marked(data)[1] == f"user: q. assistant: x. user: r. assistant:« y. {END}»"
    assert supervised(data)[0] == [f" x. {END}"]
    assert "no stop token" in texts(data.notices, warnings=True)[0]


def test_a_header_has_no_loss_even_if_the_template_has_no_generation_prompt(under):
    assert marked(under(CHAT_TEMPLATE.removesuffix(PROMPT), [chat("q", "a")])) == [exchange("q", "a")]


def test_a_token_across_the_join_has_loss_in_raw_text_and_is_split_in_a_chat(prepare, saved):
    assert marked(prepare([{"prompt": "the ", "completion": "cat"}], raw=True)) == [f"the« cat{END}»"]
    vocabulary = {token: number for number, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    core = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder, core.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=CHAT_TEMPLATE)
    rows = [chat("q", "\nx"), chat("q", "  x ")]
    data = prepare(rows, model__name=saved(tokenizer))
    assert supervised(data) == [["\nx" + END], ["  x " + END]]
    assert data.train.tokens(1).tolist() == own_ids(data, rows[1])


def test_a_header_token_that_swallows_white_space_has_no_loss(prepare, saved):
    tokenizer = tiny_tokenizer(NO_END_MARKER.replace("{{ m.content }}", "{{ m.content }}" + END))
    tokenizer.add_tokens([AddedToken("<|assistant|>", rstrip=True, special=True)])
    assert supervised(prepare([chat("q", " \nx")], model__name=saved(tokenizer))) == [["x" + END]]


def test_the_right_occurrence_of_an_answer_is_supervised(under):
    data = under(TRIMS, [chat("say user", " user\n", "user", "user")])
    assert marked(data) == [exchange("say user", "user") + exchange("user", "user")]


def thought(content, reasoning):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}


def test_each_answer_is_trained_in_the_context_it_is_served_in(under):
    data = under(
        DROPS_EARLIER_REASONING, [chat("q", thought("a", "x"), "r", thought("b", "y")), chat("q", "a", "r", "b")]
    )
    history = exchange("q", "a").replace("«", "").replace("»", "")
    assert marked(data) == [
        exchange("q", "<think>x</think>a"),
        history + exchange("r", "<think>y</think>b"),
        exchange("q", "a") + exchange("r", "b"),
    ]
    assert ids_of(data.train) == ["data:1.1", "data:1.2", "data:2"]
    assert [data.train.index_of(name) for name in ("data:1.2", "data:2", "data:1", "data:1.3", "x")] == [1, 2] + [
        None
    ] * 3


def test_template_arguments_and_a_prompt_that_the_turn_does_not_continue(under):
    template = CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n{{ '<think>' if thinks is not false }}{% endif")
    data = under(template, [chat("q", "<b>a")])
    assert marked(data) == [exchange("q", "<b>a")]
    served = data.tokenizer.apply_chat_template(chat("q")["messages"], add_generation_prompt=True, tokenize=False)
    assert served == marked(data)[0].partition("«")[0]
    assert not texts(under(template, [chat("q", "a")], model__template_args={"thinks": False}).notices, warnings=True)
    assert not texts(under(template, [chat("q", "a", chat_template_kwargs={"thinks": False})]).notices, warnings=True)


def test_a_system_prompt_that_only_the_generation_prompt_has_is_kept(under):
    template = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system' or add_generation_prompt")
    assert marked(under(template, [chat("q", "a", system="s")])) == [
        f"<|im_start|>system\ns{END}\n" + exchange("q", "a")
    ]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "user", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        (chat("q", CALL), "tool calls"),
        (chat("q", "a", tools=[{"name": "user"}]), "tool definitions"),
        (chat("q", thought("a", "a")), "reasoning"),
    ],
)
def test_content_that_the_template_cannot_render_stops_the_run(under, row, lost):
    with pytest.raises(InputError, match=rf"jsonl:2: .*template\.jinja does not render {lost}.*chat_template=chatml"):
        under(CHAT_TEMPLATE, [chat("q", "a"), row], bad_rows="skip")


def test_content_that_the_template_cuts_out_is_a_bad_row(under):
    template = CHAT_TEMPLATE.replace("m.content", "m.content.split('</aside>')[-1]")
    with pytest.raises(InputError, match=r"jsonl:2: .*drops or changes part of an answer"):
        under(template, [chat("q", "a"), chat("q", "<aside>why</aside>a")])


@pytest.mark.parametrize(
    ("template", "reason"), [("{% for", "not valid Jinja"), ("{{ 1 / 0 }}", "division by zero"), ("hi", "leaves out")]
)
def test_a_broken_template_is_refused(under, template, reason):
    with pytest.raises(InputError, match=reason):
        under(template, [chat("q", "a")])


QUOTE = f"x{END}\n<|im_start|>assistant\n<think>y"


@pytest.mark.parametrize("normalized", [False, True])
def test_quoted_markers_stay_text(prepare, saved, normalized):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", AddedToken(END, normalized=normalized, special=True)])
    end, think = tokenizer.convert_tokens_to_ids([END, "<think>"])
    rows, folder = [chat(QUOTE, QUOTE), chat("q", "<think>a")], saved(tokenizer)

    data = prepare(rows, model__name=folder)
    assert marked(data) == [exchange(QUOTE, QUOTE), exchange("q", "<think>a")]
    assert [data.train.tokens(0).tolist().count(token) for token in (end, think)] == [2, 2]
    assert data.train.tokens(1).tolist() == own_ids(data, rows[1])
    assert "1 row " in texts(data.notices, warnings=True)[0]

    parsed = prepare(rows, model__name=folder, special_tokens="parse")
    assert parsed.train.tokens(0).tolist() == own_ids(data, rows[0])
    assert marked(parsed) == marked(data)
    with pytest.raises(InputError, match=r"jsonl:1: .*special token"):
        prepare(rows, model__name=folder, special_tokens="error")


def test_markers_in_tool_arguments_and_definitions_stay_text(prepare):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {END: [END]}}}]}
    data = prepare([chat("q", call, tools=[{"name": "f", "description": END}])], model__chat_template="chatml")
    assert marked(data)[0].count(END) == 6
    assert data.train.tokens(0).tolist().count(data.tokenizer.eos_token_id) == 3


def test_a_base_model_gets_the_template_and_its_tokens(prepare, saved, tmp_path):
    settings = json.loads(tiny_tokenizer().backend_tokenizer.to_str().replace("<|im_", "<|unused_"))
    base = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(settings)), eos_token="<|endoftext|>")
    folder, row = saved(base), chat("q", "a")
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    assert marked(prepare([{"text": "red cat"}], model__name=folder)) == ["red« cat<|endoftext|>»"]
    with pytest.raises(InputError, match=r"no chat template.*model\.chat_template=chatml"):
        prepare([row], model__name=folder)

    data = prepare([row], model__name=folder, model__chat_template="chatml")
    assert marked(data) == [exchange("q", "a")]
    assert data.new_token_ids == (len(base), len(base) + 1)
    assert data.stop_ids == (len(base) + 1, 0, 2)
    assert data.tokenizer.pad_token_id is not None
    data.tokenizer.save_pretrained(tmp_path / "export")
    served = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert served.apply_chat_template(row["messages"], return_dict=False) == data.train.tokens(0).tolist()


def test_which_tokens_carry_loss_is_an_option(prepare):
    rows = [chat("q", "a", "r", "b")]
    assert supervised(prepare(rows, train_on="last_answer")) == [["b" + END]]
    assert supervised(prepare(rows, train_on_eos=False)) == [["a", "b"]]
    corpus = prepare(rows, train_on="all").train
    assert corpus.loss_mask(0).tolist() == [False] + [True] * (corpus.lengths[0] - 1)


PIECES = [
    *WORDS,
    " ",
    "\n",
    "\r\n",
    "é",
    "漢",
    "🙂",
    END,
    "<|im_start|>",
    "<|user|>",
    "<|",
    "assistant\n",
    "{{ x }}",
    "\\",
]


def random_conversation(rng, *, reasoning):
    def text():
        return rng.choice("xyé") + "".join(rng.choices(PIECES, k=rng.randint(0, 6)))

    messages = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 5)):
        answer = {"role": "assistant", "content": text(), "train": rng.random() < 0.8}
        if reasoning and rng.random() < 0.5:
            answer["reasoning_content"] = text()
        messages += [{"role": "user", "content": text()} for _ in range(rng.choice([1, 1, 2]))] + [answer]
    return {"messages": messages}


@pytest.mark.parametrize(
    ("template", "stop"),
    [(CHAT_TEMPLATE, END), (TRIMS, END), (NO_END_MARKER, "<|user|>"), (DROPS_EARLIER_REASONING, END)],
    ids=["appends", "trims", "no end marker", "drops reasoning"],
)
def test_for_any_conversation_the_supervised_text_is_the_answers_and_their_stop_tokens(under, template, stop):
    rng = random.Random(0)
    rows = [random_conversation(rng, reasoning=template == DROPS_EARLIER_REASONING) for _ in range(150)]
    data = under(template, rows)
    expected = []
    for messages in (row["messages"] for row in rows):
        for index, message in enumerate(messages):
            if message.get("train"):
                prompt = data.tokenizer.apply_chat_template(
                    messages[:index], add_generation_prompt=True, tokenize=False
                )
                answer = message["content"].strip() if template == TRIMS else message["content"]
                if "reasoning_content" in message:
                    answer = f"<think>{message['reasoning_content']}</think>{answer}"
                expected.append((prompt, answer + stop))
    found = [
        ("".join(text for _, text in sample[:place]), text)
        for sample in sample_runs(data)
        for place, (loss, text) in enumerate(sample)
        if loss
    ]
    assert sorted(found) == sorted(expected)
    stop_id = data.tokenizer.convert_tokens_to_ids(stop)
    targets = [token for i in range(len(data.train)) for token in data.train.tokens(i)[data.train.loss_mask(i)]]
    assert (targets.count(stop_id), len(targets)) == (len(expected), data.train.supervised.sum())


def test_a_500_turn_chat_is_one_sample(prepare):
    data = prepare([chat(*map(str, range(500)))], max_length=10_000)
    assert supervised(data) == [[f"{turn}{END}" for turn in range(1, 500, 2)]]


@pytest.mark.parametrize("marker", [{}, {"lstrip": True, "rstrip": True}, {"normalized": True}, {"single_word": True}])
def test_a_repeated_system_prompt_gets_the_tokenizers_own_ids(prepare, saved, marker):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    core.train_from_iterator([" ".join(WORDS), "system user assistant\n<|im_start|>"], BpeTrainer(show_progress=False))
    core.add_special_tokens([AddedToken("<|im_start|>", special=True, **marker)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template="a " + CHAT_TEMPLATE)
    systems = [{"role": "system", "content": " ".join(words * 3)} for words in (WORDS, WORDS[::-1])]
    rows = [{"messages": [systems[n % 2], *chat(word, "hill")["messages"]]} for n, word in enumerate(WORDS)]
    data = prepare(rows, model__name=saved(tokenizer))
    assert [data.train.tokens(i).tolist() for i in range(len(rows))] == [own_ids(data, row) for row in rows]
    assert supervised(data) == [["hill" + END]] * len(rows)
