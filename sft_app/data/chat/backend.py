"""The `tokenizers` object that does the encoding, in a plain and an escaping version."""

import json
from collections.abc import Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_app.data.chat.endings import any_of

# A Unicode noncharacter. Put inside a special token's text, it keeps the tokenizer from recognising the token;
# the normalizer then takes it out, so the text is encoded like any other.
BREAK = "\ufdd0"
_SHORTEST_OPENING = 64
_KEPT_OPENINGS = 64
_END, _KEPT_ENDS = 32, 4096  # characters; texts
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
        self._openings: dict[str, list[int]] = {}
        self._ends: dict[str, list[int]] = {}

    def encode(self, text: str, repeated: int) -> tuple[list[int], int, Any]:
        """Encode `text`, whose first `repeated` characters many samples may share (system prompt, tools).

        Returns the ids of an opening, which is encoded only once, its length in characters, and the rest's Encoding.
        """
        dividers = list(self._divider.finditer(text, _SHORTEST_OPENING, repeated))
        if dividers:
            divider = dividers[-1]
            opening, rest = self._opening(text[: divider.end()]), self._encode(text[divider.start() :])
            if opening[-1] == rest.ids[0] == self._dividers[divider[0]]:
                return opening[:-1], divider.start(), rest
        return [], 0, self._encode(text)

    def last_ids(self, text: str) -> list[int]:
        """The last two that `text` has on its own, which may differ once more text follows it."""
        if (end := text[-_END:]) not in self._ends:
            if len(self._ends) >= _KEPT_ENDS:
                self._ends.clear()
            self._ends[end] = self._encode(end).ids[-2:]
        return self._ends[end]

    def _opening(self, text: str) -> list[int]:
        if text not in self._openings:
            if len(self._openings) >= _KEPT_OPENINGS:
                self._openings.clear()
            self._openings[text] = self._encode(text).ids
        return self._openings[text]

    def _encode(self, text: str) -> Any:
        joined = self._by_windows(text) if len(text) > 2 * _WINDOW else None
        return joined or self._core.encode(text, add_special_tokens=False)

    def _by_windows(self, text: str) -> "_Joined | None":
        """The library takes 250 bytes a character. Windows overlap, and are joined where both give the same tokens."""
        parts: list[NDArray[np.int64]] = []  # rows of id, start, end
        start = 0
        while True:
            encoding = self._core.encode(text[start : start + _WINDOW], add_special_tokens=False)
            rows = np.column_stack([encoding.ids, np.array(encoding.offsets).reshape(-1, 2) + start]).astype(np.int64)
            if parts:
                low, high = start + _OVERLAP // 3, start + 2 * _OVERLAP // 3
                old, new = (own[(own[:, 1] >= low) & (own[:, 1] < high)] for own in (parts[-1], rows))
                if not (len(old) and np.array_equal(old, new)):
                    return None
                parts[-1], rows = parts[-1][parts[-1][:, 1] < low], rows[rows[:, 1] >= low]
            parts.append(rows)
            if start + _WINDOW >= len(text):
                return _Joined(np.concatenate(parts))
            earlier = rows[rows[:, 1] <= start + _WINDOW - _OVERLAP, 1]
            if not len(earlier) or earlier[-1] < start + _WINDOW // 2:
                return None
            start = int(earlier[-1])


class _Joined:
    """As much of an Encoding as the mask needs."""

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
