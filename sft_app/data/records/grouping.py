"""The hashes by which rows are kept on one side of the validation split. data/store/groups.py joins them."""

import hashlib
import re

from sft_app.data.conversation import Conversation, Example, RawText

_CHAT_ID = re.compile(r"(conv|convo|conversation|chat|dialog|dialogue|session|thread)[ _-]?(id|uuid)")


def hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def prompt_hash(example: Example) -> int:
    if isinstance(example, Conversation):
        return hashed("\0".join(message.content.strip() for message in example.messages if message.role == "user"))
    if isinstance(example, RawText):
        return hashed((example.prompt or example.text).strip())
    first_target = example.loss.index(True) if True in example.loss else 0
    return hashed(str(example.ids[:first_target] if first_target > 1 else example.ids))


def opening_hashes(example: Example) -> list[int]:
    """Two hashes for each user turn: of the chat up to that turn, and of the chat up to the turn after it."""
    hashes: list[int] = []
    if isinstance(example, Conversation):
        texts = [message.content.strip() for message in example.messages] + [""]
        for index, message in enumerate(example.messages):
            if message.role == "user":
                for text in texts[index : index + 2]:
                    hashes.append(hashed(f"{hashes[-1]}\0{text}" if hashes else text))
    return hashes


def is_chat_id(column: str) -> bool:
    return bool(_CHAT_ID.fullmatch(column))


def chat_id_hash(chat_id: str, source: str) -> int:
    """Each export counts its chats from 1, so a small number names a chat only within its `source`."""
    return hashed(f"{source}\0{chat_id}" if re.fullmatch(r"\d{1,7}", chat_id) else f"\0{chat_id}")
