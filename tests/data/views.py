"""Ways to write a chat, and to read a prepared sample as text."""

from itertools import groupby

from sft_app.data.prepare import prepare_data

END = "<|im_end|>"


def prepared(config, **options):
    return prepare_data(config.data, config.model, keep_long=config.packing.cuts_samples, **options)


def chat(*turns, **columns):
    """Strings alternate between user and assistant, by position; a dict is a message as it stands."""
    messages = [
        turn if isinstance(turn, dict) else {"role": ("user", "assistant")[number % 2], "content": turn}
        for number, turn in enumerate(turns)
    ]
    return {"messages": messages, **columns}


def growing(number, opening=()):
    """A row for each answer, with all turns before it."""
    turns = [*opening, *(f"{word} {number}.{turn}" for turn in range(3) for word in ("ask", "say"))]
    return [chat(*turns[:end], owner=number) for end in range(len(opening) + 2, len(turns) + 1, 2)]


def runs(tokenizer, ids, mask):
    """(carries loss, text) for each stretch of a sample."""
    stretches = groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [(loss, tokenizer.decode([int(token) for token, _ in pairs])) for loss, pairs in stretches]


def sample_runs(data, corpus=None):
    corpus = data.train if corpus is None else corpus
    return [runs(data.tokenizer, corpus.tokens(i), corpus.loss_mask(i)) for i in range(len(corpus))]


def marked(data):
    """Each training sample as text, with what carries loss in «»."""
    return ["".join(f"«{text}»" if loss else text for loss, text in sample) for sample in sample_runs(data)]


def supervised(data):
    return [[text for loss, text in sample if loss] for sample in sample_runs(data)]


def exchange(prompt, answer):
    """One exchange under the test template, as `marked` shows it."""
    return f"<|im_start|>user\n{prompt}{END}\n<|im_start|>assistant\n«{answer}{END}»\n"


def ids_of(corpus):
    return [corpus.sample_id(index) for index in range(len(corpus))]
