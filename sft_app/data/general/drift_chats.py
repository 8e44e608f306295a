"""The short chats on which `val/drift` is measured."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sft_app.config.data import DataConfig
from sft_app.data.chat.chat_format import ChatFormat
from sft_app.data.chat.encoding import Encoder
from sft_app.data.conversation import LOSS, BadRow, Conversation, Message
from sft_app.errors import InputError

_FILE = Path(__file__).with_name("drift_chats.jsonl")


@dataclass(frozen=True)
class DriftChat:
    prompt: str
    tokens: NDArray[np.int64]
    mask: NDArray[np.bool_]  # the answer's tokens


@dataclass(frozen=True)
class DriftChats:
    """A source of samples for the layout. They are tokenized in memory, so the cache may be read-only."""

    chats: list[DriftChat]

    @classmethod
    def of(cls, chat: ChatFormat, *, max_length: int, embeddings: int) -> "DriftChats":
        """Each chat is cut at `max_length`. `embeddings` is how many token ids the model has."""
        encoder, chats = Encoder(chat, DataConfig()), []
        for row in map(json.loads, _FILE.read_text(encoding="utf-8").splitlines()):
            forms = _as_chat(encoder, **row), _as_text(chat, **row)
            for tokens, mask in ((tokens[:max_length], mask[:max_length]) for tokens, mask in filter(None, forms)):
                if any(mask) and max(tokens) < embeddings:
                    chats.append(DriftChat(row["prompt"], np.array(tokens), np.array(mask)))
                    break
        return cls(chats)

    def tokens(self, index: int) -> NDArray[np.int64]:
        return self.chats[index].tokens

    def loss_mask(self, index: int) -> NDArray[np.bool_]:
        return self.chats[index].mask

    def sample_id(self, index: int) -> str:
        return f"drift:{index + 1}"


def _as_chat(encoder: Encoder, prompt: str, answer: str) -> tuple[list[int], list[bool]] | None:
    if encoder.chat.is_known_to_model:
        with suppress(BadRow, InputError):  # a template may insist on more, such as a system prompt
            ids, flags = encoder.encode(Conversation([Message("user", prompt), Message("assistant", answer)]), [])[-1]
            return ids, [bool(flag & LOSS) for flag in flags]
    return None


def _as_text(chat: ChatFormat, prompt: str, answer: str) -> tuple[list[int], list[bool]]:
    texts = f"Question: {prompt}\nAnswer:", f" {answer}"
    start, end = (chat.tokenizer.encode(text, add_special_tokens=False) for text in texts)
    start = chat.leading_ids + start
    return start + end, [False] * len(start) + [True] * len(end)
