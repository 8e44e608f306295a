"""Templates that want another spelling, or that write a turn unlike its prompt; and very long chats and texts."""

import random

import pytest

from sft_app.data.chat import backend, turns
from sft_app.data.chat.template import Template
from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, chat, marked, supervised
from tests.helpers import WORDS

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
THOUGHTFUL = chat("q", {"role": "assistant", "content": "a", "reasoning_content": "why"})


def template(body, before="", opening=""):
    turn = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + END + "{% endfor %}"
    return before + turn + PROMPT.replace("OPENING", opening)


@pytest.fixture
def under(prepare, tmp_path):
    def run(text, rows):
        (tmp_path / "own.jinja").write_text(text)
        return prepare(rows, model__chat_template=tmp_path / "own.jinja", max_length=10**6)

    return run


PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '(' ~ p.thinking ~ ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
)
STRIPS = "{{ m.content.split('</think>')[-1] }}"


@pytest.mark.parametrize(
    ("text", "row", "trained"),
    [
        (template("{{ m.content }}", "{{ tools | length }}"), chat("q", "a"), "a"),
        (template(PARTS), THOUGHTFUL, "(why)a"),
        (template("{% if m.thought %}({{ m.thought }}){% endif %}{{ m.content }}"), THOUGHTFUL, "(why)a"),
        (template(STRIPS, opening="<think>{{ '\\n' }}"), THOUGHTFUL, "why\n</think>\n\na"),
        (template(STRIPS), chat("q", "<think>why</think> a"), "<think>\nwhy\n</think>\n\na"),
    ],
)
def test_each_template_gets_its_spelling(under, text, row, trained):
    data = under(text, [row])
    assert supervised(data) == [[trained + END]]
    assert not texts(data.notices, warnings=True)


def test_a_prompt_that_is_written_unasked_is_no_part_of_the_answer(under):
    turn = "<|to|>{{ m.role }}:{{ '<|say|>' if m.role == 'assistant' }}{{ m.content }}" + END
    data = under("{% for m in messages %}" + turn + "{% endfor %}<|to|>assistant:<|hm|>", [chat("q", "a")])
    assert supervised(data) == [["<|say|>a" + END]]
    assert "<|to|>assistant:<|hm|>«" in marked(data)[0]


def test_a_context_that_differs_in_white_space_is_the_served_one(under):
    data = under(template("{{ m.content }}", opening="{{ '\\t' }}"), [chat("q", "a")])
    served = data.tokenizer.apply_chat_template(chat("q")["messages"], add_generation_prompt=True, tokenize=False)
    assert marked(data)[0].startswith(f"{served}«a") and served.endswith("\t")


def test_a_stop_token_inside_an_answer_no_longer_stops(under):
    body = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|over|>{% endif %}{{ m.content }}<|over|>"
    text = template(body).replace(END, "")
    plain, data = under(text, [chat("q", "a")]), under(text, [THOUGHTFUL])
    assert plain.tokenizer.decode(plain.stop_ids[0]) == "<|over|>"
    assert (data.tokenizer.decode(data.stop_ids), supervised(data)) == (END, [["why<|over|>a<|over|>" + END]])
    assert "inside" in texts(data.notices, warnings=True)[0]
    with pytest.raises(InputError, match="No other token can end them"):
        under(text.replace("<|over|>", END), [THOUGHTFUL])


def test_an_argument_that_the_template_does_not_use_is_refused(prepare):
    with pytest.raises(InputError, match=r"does not use model\.template_args\.enable_thinking"):
        prepare([chat("q", "a")], model__template_args={"enable_thinking": False})


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ loop.index }} {{ m.content }}",
        "{{ '!' * (m.role == 'assistant' and loop.last) }}{{ m.content }}",
    ],
)
def test_a_long_chat_is_rendered_in_linear_time_and_as_ever(under, monkeypatch, body):
    rows, sizes, render = [chat(*(f"turn {number}" for number in range(300)))], [], Template.render
    monkeypatch.setattr(Template, "render", lambda *args, **keys: sizes.append(len(args[1])) or render(*args, **keys))
    quick, rendered = marked(under(template(body), rows)), sum(sizes)
    monkeypatch.setattr(turns, "_FEW_ANSWERS", 10**6)
    assert marked(under(template(body) + "{# another key #}", rows)) == quick
    assert "loop" in body or rendered < 20 * 300


@pytest.mark.parametrize("alphabet", [[*WORDS, " ", " ", "\n", "é", "字"], ["a"]])
def test_a_huge_text_is_tokenized_in_windows_to_the_same_ids(prepare, monkeypatch, alphabet):
    monkeypatch.setattr(backend, "_WINDOW", 1024)
    monkeypatch.setattr(backend, "_OVERLAP", 192)
    text = "".join(random.Random(0).choices(alphabet, k=5000))
    data = prepare([chat(text, text)], max_length=10**6)
    whole = data.tokenizer.apply_chat_template(chat(text, text)["messages"])["input_ids"]
    assert data.train.tokens(0).tolist() == whole
    assert supervised(data) == [[text + END]]
