"""Tokens whose rows a base model never learned. LoRA leaves such rows frozen, and the model then never stops."""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

# A fraction of a usual row's norm. Rows that only ever got the same gradient, or none, are closer than learned ones:
# SmolLM2's chat markers are within 0.07 of an unused row in its base models, and 0.14 or more away once tuned.
_ALIKE = 0.1
_SURVEYED_ROWS = 256


def untrained_rows(folder: Path, vocabulary_size: int, used: Collection[int], unused: Collection[int]) -> list[int]:
    """Those of the `used` special tokens whose rows are near zero, or near those of `unused` ones."""
    found: set[int] = set()
    others = sorted({*sorted(unused)[-_SURVEYED_ROWS:], *used})
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for rows in map(file.get_slice, file.keys()):
                    if len(shape := rows.get_shape()) != 2 or shape[0] != vocabulary_size:
                        continue
                    usual = rows[shape[0] // 8 : shape[0] // 8 + _SURVEYED_ROWS].float().norm(dim=1).median()
                    known = {token: rows[token : token + 1][0].float() for token in others if token < shape[0]}
                    for token in known.keys() & set(used):
                        peers = torch.stack(
                            [0 * known[token], *(row for other, row in known.items() if other != token)]
                        )
                        found |= {token} if (peers - known[token]).norm(dim=1).min() < _ALIKE * usual else set()
        except (OSError, SafetensorError):  # loading the model will say so
            continue
    return sorted(found)
