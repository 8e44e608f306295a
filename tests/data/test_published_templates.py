"""Masks under every original template that `trl` ships.

The oracle shares no code with the product: it reads the supervised text, and compares it with what
`apply_chat_template` writes and with a table of the tokens that stop each family of models.
"""

import importlib.util
import json
import re
from itertools import product
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sft_app.config.data import DataConfig, SourceConfig
from sft_app.config.model import ModelConfig
from sft_app.data.chat.chat_format import build_chat_format
from sft_app.data.chat.encoding import Encoder
from sft_app.data.conversation import LOSS, BadRow
from sft_app.data.records.reader import RecordReader
from sft_app.errors import InputError
from tests.data.views import chat, runs

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
MARKER = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|</?(?:s|think|assistant|user|tool_call)>|<\w+_of_\w+>|\[/?INST\]")
EOS = "<eos>"
# The first pattern that fits a template's name: the stop token of an answer, and of a tool call where that differs.
STOPS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),
    "diffusion_gemma|gemma4": ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "idefics|smolvlm": ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("</assistant>",),
    "llama3": ("<|eot_id|>",),
    "llava": ("</s>",),
    "mistral|olmo3": (EOS,),
    "muse": ("<|eot|>",),
    "phi3|phi4_mini": ("<|end|>",),
    "": ("<|im_end|>",),
}
THINK_BLOCK = r"(\s|</?think>|<\|channel>thought|<channel\|>)*"
# What a model writes itself between the generation prompt and a plain answer.
LEAD_IN = re.compile(THINK_BLOCK + r"(<\|channel\|>final<\|message\|>|to=user<\|message\|>|<\|content_text\|>)?")

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
TOOL = {"type": "function", "function": {"name": "forecast", "description": "Given9", "parameters": PARAMETERS}}
CALL = {"id": "abcdefgh1", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Said1"}}}
CHATS = {
    "plain": chat("Given1", "Said1", "Given2", "Said2"),
    "system": {
        "messages": [{"role": "system", "content": "Given0"}, *chat("Given1", "Said1", "Given2", "Said2")["messages"]]
    },
    "tool": chat(
        "Given1",
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "Given2", "tool_call_id": "abcdefgh1", "name": "forecast"},
        "Said2",
        "Given3",
        "Said3",
        tools=[TOOL],
    ),
    "reasoning": chat(
        "Given1",
        {"role": "assistant", "content": "Said1", "reasoning_content": "Said4", "thinking": "Said4"},
        "Given2",
        {"role": "assistant", "content": "Said2", "reasoning_content": "Said5", "thinking": "Said5"},
    ),
}


def tokenizer_for(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({*MARKER.findall(template), "<|user|>", "<|assistant|>", "<|system|>"}))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token=EOS, chat_template=template)


def references(tokenizer, row, end, *, prompt):
    """What the tokenizer writes for the first `end` messages, in each spelling of them that it takes."""
    for parts, text_arguments in product((False, True), repeat=2):
        messages = json.loads(json.dumps(row["messages"][:end]))
        for message in messages:
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) if text_arguments else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            yield tokenizer.apply_chat_template(
                messages, row.get("tools"), add_generation_prompt=prompt, tokenize=False
            )
        except Exception:
            continue


def words(pattern, value):
    return set(re.findall(pattern + r"\d", json.dumps(value)))


def check_masks(name, tokenizer, row, samples):
    stops = next(stops for pattern, stops in STOPS.items() if re.match(pattern, name))
    answers = []
    for ids, flags in samples:
        context = ""
        for loss, text in runs(tokenizer, ids, [flag & LOSS for flag in flags]):
            if loss:
                answers.append((context, text))
            context += text
    turns = [(index, message) for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    assert len(answers) == len(turns), "each answer is supervised once"
    answers.sort(key=lambda pair: min(words("Said", pair[1])))
    for (context, text), (index, message) in zip(answers, turns, strict=True):
        assert words("Said", text) == words("Said", message)
        assert not words("Given", text)
        allowed = stops if "tool_calls" in message else stops[:1]
        stop = next(stop for stop in allowed if text.endswith(stop))
        assert text.count(stop) == 1
        if "thinking" in message and loses_content(tokenizer, row):  # the model writes it after the served prompt
            assert context in references(tokenizer, row, index, prompt=True)
            opening = "" if context.rstrip().endswith("<think>") else "<think>\n"
            wanted = rf"{opening}{message['thinking']}\s*</think>\s*{message['content']}\s*{re.escape(stop)}"
            assert re.fullmatch(wanted, text)
            continue
        assert any(text.removesuffix(stop) in turn for turn in references(tokenizer, row, index + 1, prompt=False))
        if message.keys() == {"role", "content"}:
            assert LEAD_IN.fullmatch(text.partition(message["content"])[0]), "no role header is supervised"

        assert context in references(tokenizer, row, index, prompt=True), "the context is the served one"
        if "thinking" not in json.dumps(row):
            assert not re.search("think>|<channel", text), "an empty thought carries no loss"


def loses_content(tokenizer, row):
    """Whether the template fails on the chat or leaves some of it out, however the messages are spelled."""
    for index, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            given = words("Given", [row["messages"][:index], row.get("tools")])
            prompts, turns = (
                references(tokenizer, row, index, prompt=True),
                references(tokenizer, row, index + 1, prompt=False),
            )
            if not any(given <= words("Given", prompt) and "'text':" not in prompt for prompt in prompts):
                return True
            if not any(words("Said", message) <= words("Said", turn) for turn in turns):
                return True
    return False


@pytest.fixture(scope="module")
def outcomes():
    """For each template and chat: the tokenizer, and the samples or the refusal."""
    reader = RecordReader(SourceConfig(), None, "data")
    results = {}
    for path in TEMPLATES:
        encoders = {}
        for kind, row in CHATS.items():
            answers = "reasoned" if kind == "reasoning" else "direct"
            tokenizer = (
                encoders[answers].chat.tokenizer if answers in encoders else tokenizer_for(path.read_text("utf-8"))
            )
            try:
                if answers not in encoders:
                    built = build_chat_format(
                        tokenizer, ModelConfig(name=path.stem), None, [], lambda _, kind=answers: kind
                    )
                    encoders[answers] = Encoder(built, DataConfig())
                results[path.stem, kind] = tokenizer, encoders[answers].encode(reader.read(row).example, [])
            except (InputError, BadRow) as refusal:
                results[path.stem, kind] = tokenizer, str(refusal)
    return results


@pytest.mark.long
@pytest.mark.parametrize("kind", CHATS)
def test_no_template_gets_a_wrong_mask_or_a_needless_refusal(outcomes, kind):
    faults = []
    for path in TEMPLATES:
        tokenizer, outcome = outcomes[path.stem, kind]
        try:
            if isinstance(outcome, str):
                assert path.stem in outcome and "chatml" in outcome
                assert loses_content(tokenizer, CHATS[kind]), outcome
            else:
                check_masks(path.stem, tokenizer, CHATS[kind], outcome)
        except (AssertionError, StopIteration) as fault:
            faults.append(f"{path.stem}: {fault!r:.600}")
    accepted = sum(not isinstance(outcomes[path.stem, kind][1], str) for path in TEMPLATES)
    print(f"{kind}: {accepted} of {len(TEMPLATES)} accepted")
    assert not faults, "\n".join(faults)
    assert accepted >= {"plain": 108, "system": 106, "tool": 72, "reasoning": 56}[kind]


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("edge", ["start", "end"])
def test_the_oracle_notices_a_mask_that_is_off_by_one(outcomes, edge, shift):
    tokenizer, [(ids, flags)] = outcomes["llama3", "plain"]
    mask = bytearray(flag & LOSS for flag in flags)
    start = mask.index(LOSS)
    position = (start if edge == "start" else mask.index(0, start)) + min(shift, 0)
    mask[position] ^= LOSS
    with pytest.raises((AssertionError, StopIteration, ValueError)):
        check_masks("llama3", tokenizer, CHATS["plain"], [(ids, mask)])
