"""The `tokenizers` object that does the encoding, in a plain and an escaping version."""

import json
from collections.abc import Set
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_app.data.chat.endings import any_of

# A Unicode noncharacter. Put inside a special token's text, it keeps the tokenizer from recognising the token;
# the normalizer then takes it out, so the text is encoded like any other.
BREAK = "\ufdd0"
_SHORTEST_PREFIX = 64
_CACHED_PREFIXES = 64
_END, _CACHED_ENDS = 32, 4096  # characters; texts
_WINDOW, _OVERLAP = 2**17, 3 * 2**10  # characters


class FastTokenizer:
    def __init__(self, tokenizer: Any, control_tokens: Set[str], *, escaping: bool = False) -> None:
        from tokenizers import Tokenizer

        settings = tokenizer.backend_tokenizer.to_str()
        self._core = Tokenizer.from_str(_with_escapes(settings, control_tokens) if escaping else settings)
        self._core.post_processor = None  # it may trim white space from the offsets, which the mask depends on
        self._core.no_padding()
        self._core.no_truncation()
        # The tokenizer splits the text at these before it does anything else, so we may split there too.
        self._dividers = {
            token.content: number
            for number, token in self._core.get_added_tokens_decoder().items()
            if token.content in control_tokens and not token.normalized and not token.single_word
        }
        self._divider = any_of(self._dividers)
        self._cached_prefix_ids = lru_cache(_CACHED_PREFIXES)(self._ids)
        self._cached_end_ids = lru_cache(_CACHED_ENDS)(self._ids)

    def encode(self, text: str, repeated: int) -> tuple[list[int], int, Any]:
        """Encode `text`, whose first `repeated` characters many samples may share (system prompt, tools).

        Returns the ids of a prefix, which is encoded only once, its length in characters, and the rest's Encoding.
        """
        dividers = list(self._divider.finditer(text, _SHORTEST_PREFIX, repeated))
        if dividers:
            divider = dividers[-1]
            prefix, rest = self._cached_prefix_ids(text[: divider.end()]), self._encode(text[divider.start() :])
            if prefix[-1] == rest.ids[0] == self._dividers[divider[0]]:
                return prefix[:-1], divider.start(), rest
        return [], 0, self._encode(text)

    def last_ids(self, text: str) -> list[int]:
        """The last two token ids of `text` alone. They may change once more text follows it."""
        return self._cached_end_ids(text[-_END:])[-2:]

    def _ids(self, text: str) -> list[int]:
        return list(self._encode(text).ids)

    def _encode(self, text: str) -> Any:
        joined = self._by_windows(text) if len(text) > 2 * _WINDOW else None
        return joined or self._core.encode(text, add_special_tokens=False)

    def _by_windows(self, text: str) -> "_JoinedEncoding | None":
        """Encodes in overlapping windows, since `tokenizers` needs 250 bytes a character. None if they disagree."""
        parts: list[NDArray[np.int64]] = []  # rows of id, start, end
        start = 0
        while True:
            encoding = self._core.encode(text[start : start + _WINDOW], add_special_tokens=False)
            rows = np.column_stack([encoding.ids, np.array(encoding.offsets).reshape(-1, 2) + start]).astype(np.int64)
            if parts:
                low, high = start + _OVERLAP // 3, start + 2 * _OVERLAP // 3
                old, new = (part[(part[:, 1] >= low) & (part[:, 1] < high)] for part in (parts[-1], rows))
                if not (len(old) and np.array_equal(old, new)):
                    return None
                parts[-1], rows = parts[-1][parts[-1][:, 1] < low], rows[rows[:, 1] >= low]
            parts.append(rows)
            if start + _WINDOW >= len(text):
                return _JoinedEncoding(np.concatenate(parts))
            earlier = rows[rows[:, 1] <= start + _WINDOW - _OVERLAP, 1]
            if not len(earlier) or earlier[-1] < start + _WINDOW // 2:
                return None
            start = int(earlier[-1])


class _JoinedEncoding:
    """The windows' tokens, with the attributes of a `tokenizers.Encoding` that the loss mask needs."""

    def __init__(self, rows: NDArray[np.int64]) -> None:
        self.ids, self._offsets = rows[:, 0].tolist(), rows[:, 1:].astype(np.int32)

    def token_to_chars(self, position: int) -> list[int]:
        return list(self._offsets[position].tolist())


def _with_escapes(serialized: str, control_tokens: Set[str]) -> str:
    settings = json.loads(serialized)
    remove = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
    steps = [remove, settings["normalizer"]] if settings["normalizer"] else [remove]
    settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in settings["added_tokens"]:
        if token["content"] in control_tokens:
            token["normalized"] = False  # or it would be looked for after BREAK is gone
    return json.dumps(settings)
