"""What precedes a trained answer is what the export's template writes for a client that gives no arguments."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.data.views import END, chat, marked, prepared, supervised
from tests.helpers import CHAT_TEMPLATE, tiny_tokenizer

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nTHOUGHT{{ m.content }}<|im_end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
ALWAYS = "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
IF_ANY = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
THINKING = {
    name: TURNS.replace("THOUGHT", thought) + PROMPT.replace("OPENING", opening)
    for name, thought, opening in [
        ("switch", ALWAYS, "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"),
        ("empty thought", ALWAYS, ""),
        ("opened, and written", ALWAYS, "<think>\n"),
        ("opened, and left out", IF_ANY, "<think>\n"),
    ]
}
PLAIN = chat("red", "cat", "blue", "dog")
REASONED = chat("red", {"role": "assistant", "content": "cat", "reasoning_content": "over the hill"})


@pytest.fixture
def under(configure, tmp_path):
    def prepare(template, rows, tokenizer=None, **settings):
        tokenizer = tokenizer or tiny_tokenizer()
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path / "model")
        return prepared(configure(rows, model__name=str(tmp_path / "model"), **settings))

    return prepare


def assert_served(data, rows):
    """Compares token ids, for each answer."""
    corpus, contexts = data.train, []
    for index in range(len(corpus)):
        ids, mask = corpus.tokens(index).tolist(), corpus.loss_mask(index)
        contexts += [ids[:at] for at in range(1, len(ids)) if mask[at] and not mask[at - 1]]
    prompts = [
        data.tokenizer.apply_chat_template(row["messages"][:at], add_generation_prompt=True).input_ids
        for row in rows
        for at, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]
    assert sorted(contexts) == sorted(prompts)


@pytest.mark.parametrize("name", THINKING)
def test_rows_with_no_reasoning_train_no_thought_and_are_served_so(under, name):
    data = under(THINKING[name], [PLAIN])
    assert_served(data, [PLAIN])
    assert supervised(data) == [[f"cat{END}", f"dog{END}"]]


@pytest.mark.parametrize("name", THINKING)
def test_beside_rows_with_reasoning_the_model_itself_closes_the_thought(under, name):
    data = under(THINKING[name], [PLAIN, REASONED])
    assert_served(data, [PLAIN, REASONED])
    assert data.tokenizer.chat_template == THINKING[name]
    assert "<think>\nover the hill\n</think>" in marked(data)[-1].replace("«", "")
    assert all(answer.count("</think>") == 1 for sample in supervised(data) for answer in sample)


@pytest.mark.parametrize("name", THINKING)
def test_a_second_stage_can_turn_thinking_on_again(under, name):
    data = under(under(THINKING[name], [PLAIN]).tokenizer.chat_template, [REASONED])
    assert_served(data, [REASONED])
    assert marked(data) == marked(under(THINKING[name], [REASONED]))


@pytest.mark.parametrize("name", THINKING)
def test_an_answer_s_own_markup_is_no_thought(under, name):
    row = chat("red", "<reason></reason><label>cat</label><reason>It sings.</reason>")
    assert supervised(under(THINKING[name], [row])) == [[row["messages"][1]["content"] + END]]
    assert "</think>" in supervised(under(THINKING[name], [row, REASONED]))[0][0]


def test_raw_text_leaves_a_thinking_template_as_it_is(under):
    assert under(THINKING["switch"], [{"text": "the cat"}]).tokenizer.chat_template == THINKING["switch"]


def test_a_model_is_judged_with_the_prompts_of_its_run(under, configure, tmp_path):
    trained = under(THINKING["switch"], [REASONED])
    judged = prepared(configure([PLAIN], model__name=str(tmp_path / "model")), judged=trained.identity)
    assert judged.tokenizer.chat_template == trained.tokenizer.chat_template


@pytest.mark.parametrize("system", ["Be brief.", 'Say "{{ x }}" {% raw %} \\n é 😀\r\n%}'])
def test_the_system_prompt_and_the_arguments_are_the_template_s_defaults(under, system):
    template = "{{ mood.word }}{{ mood.more }}" + CHAT_TEMPLATE
    data = under(template, [PLAIN], system=system, model__template_args={"mood": {"word": "calm", "more": [None, 1.5]}})
    assert_served(data, [PLAIN])
    assert marked(data)[0].startswith(f"calm[None, 1.5]<|im_start|>system\n{system}{END}")
    sent = [{"role": "system", "content": "Mine."}, *PLAIN["messages"]]
    assert data.tokenizer.apply_chat_template(sent, tokenize=False).count("<|im_start|>system\n") == 1


def test_a_secret_in_the_system_prompt_stays_out_of_the_template(under, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "zq8-secret-value")
    data = under(CHAT_TEMPLATE, [PLAIN], system="Use zq8-secret-value.")
    assert data.tokenizer.chat_template == CHAT_TEMPLATE
    assert any("clients send it" in notice.text for notice in data.notices)


def with_merges(*merges):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *("".join(pair) for pair in merges)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, list(merges)))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END)


def test_an_answer_that_would_merge_with_its_prompt_s_last_token_is_encoded_apart(under):
    rows = [chat("red", "cat", "blue", "   indented", "green", "dog")]
    data = under(CHAT_TEMPLATE, rows, with_merges(("Ċ", "Ġ")))
    assert_served(data, rows)
    assert supervised(data) == [[f"   indented{END}"], [f"cat{END}", f"dog{END}"]]


def test_a_prompt_gives_up_a_last_space_that_the_next_word_would_take(under):
    data = under(
        CHAT_TEMPLATE.replace("}}\n", "}}: ").replace("assistant\n", "assistant: "),
        [PLAIN],
        with_merges(("Ġ", "t"), ("Ġ", "c")),
    )
    assert_served(data, [PLAIN])
    assert supervised(data) == [[f" cat{END}", f" dog{END}"]]


def test_a_template_with_no_generation_prompt_gets_one(under):
    data = under(TURNS.replace("THOUGHT", ""), [PLAIN])
    assert_served(data, [PLAIN])
    assert supervised(data) == [[f"cat{END}", f"dog{END}"]]


def test_a_bos_that_only_the_template_writes_is_kept_for_raw_text_and_chatml(under):
    def starts(rows, **settings):
        tokenizer = tiny_tokenizer()
        tokenizer.add_special_tokens({"bos_token": "<s>"})
        return marked(under("{{ bos_token }}" + CHAT_TEMPLATE, rows, tokenizer, **settings))[0]

    assert starts([{"text": "the cat"}]).startswith("<s>«the cat")
    assert starts([PLAIN], model__chat_template="chatml").startswith("<s><|im_start|>user")


def test_a_bos_that_opens_every_turn_is_no_bos_for_raw_text(under):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    assert "<|im_start|>" not in marked(under(CHAT_TEMPLATE, [{"text": "the cat"}], tokenizer))[0]


def test_a_tool_call_under_chatml_is_parsed_by_the_tokenizer(under):
    call = {"type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
    data = under(None, [chat("red", {"role": "assistant", "tool_calls": [call]})], model__chat_template="chatml")
    parsed = data.tokenizer.parse_response(supervised(data)[0][0], prefix="<|im_start|>assistant\n")
    assert parsed["tool_calls"] == [call]


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_the_processor_has_is_used_and_replaced(run, tmp_path, file):
    from tests.helpers import save_tiny_model

    base = save_tiny_model(tmp_path / "base", template=None)
    (base / file).write_text(json.dumps({"chat_template": "From the processor. " + CHAT_TEMPLATE}))
    assert run.train(f"model.name={base}", "data.system=Be brief.", "trainer.max_steps=1") == 0
    export = run.folder / "export"
    assert not any("chat_template" in json.loads(path.read_text()) for path in export.glob("*.json"))
    served = PreTrainedTokenizerFast.from_pretrained(export).apply_chat_template(PLAIN["messages"], tokenize=False)
    assert served.startswith("From the processor. <|im_start|>system\nBe brief.")
