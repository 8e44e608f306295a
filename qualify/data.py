"""A tokenizer and chats that need no download. The tests use them too."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "over", "under", "the", "a", "hill"]


def tiny_tokenizer(template: str | None = CHAT_TEMPLATE) -> Any:
    """Byte-level BPE that knows WORDS, and can spell any other text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" " + " ".join(WORDS), *WORDS, "system", "user", "assistant"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=template,
    )


def random_chats(count: int, *, seed: int = 0, system: str | None = None) -> list[Row]:
    """Chats of one to three exchanges, in which the assistant repeats the user's words."""
    rng = random.Random(seed)
    chats = []
    for _ in range(count):
        messages = [{"role": "system", "content": system}] if system else []
        for _ in range(rng.randint(1, 3)):
            text = " ".join(rng.choices(WORDS, k=rng.randint(2, 9)))
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
        chats.append({"messages": messages})
    return chats


def write_jsonl(path: Path, rows: Iterable[object]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
