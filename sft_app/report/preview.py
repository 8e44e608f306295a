"""Samples with their loss mask, on the terminal and in `preview.jsonl`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from sft_app.console import console, printable, say
from sft_app.data.corpus import Corpus
from sft_app.data.prepare import PreparedData
from sft_app.storage.ownership import write_owned

# Neighbouring tokens alternate between two shades, which shows where each begins.
_SHADES = {True: ("bold green", "bold green underline"), False: ("dim", "dim underline")}
_LONGEST_CHARACTER = 4  # in tokens: one for each byte


def choose_samples(corpus: Corpus, wanted: str) -> list[int]:
    """Takes the first samples of the sources in turn until there are enough, and returns them in file order."""
    if wanted == "all":
        return list(range(len(corpus)))
    place_in_source = np.arange(len(corpus)) - np.searchsorted(corpus.source_ids, corpus.source_ids)
    return sorted(np.argsort(place_in_source, kind="stable")[: int(wanted)].tolist())


def write_samples(corpus: Corpus, indices: Sequence[int], path: Path) -> None:
    def line(index: int) -> str:
        tokens = corpus.tokens(index)
        sample = {
            "id": corpus.sample_id(index),
            "domain": corpus.domains[corpus.domain_ids[index]],
            "input_ids": tokens.tolist(),
            "labels": np.where(corpus.loss_mask(index), tokens, -100).tolist(),
        }
        return json.dumps(sample) + "\n"

    write_owned(path, map(line, indices))


def show_samples(data: PreparedData, indices: Sequence[int]) -> None:
    out, corpus = console(), data.kept
    in_colour = out.color_system is not None and not out.no_color
    legend = "green, and every second token is underlined" if in_colour else "between ⟦ and ⟧"
    say(f"Tokens that carry loss are {legend}.\n")
    for index in indices:
        origin = corpus.origin(index)
        held_out = ", validation" if data.validation.index_of(origin.id) is not None else ""
        sizes = f"{corpus.lengths[index]:,} tokens, {corpus.supervised[index]:,} supervised"
        say(f"{origin.id}  {origin.file}:{origin.line}  ({origin.domain}{held_out}; {sizes})", style="bold cyan")
        ids, mask = corpus.tokens(index).tolist(), corpus.loss_mask(index).tolist()
        text = Text()
        for number, (piece, supervised) in enumerate(_pieces(data.tokenizer.backend_tokenizer, ids, mask, in_colour)):
            if in_colour:
                text.append(printable(piece), _SHADES[supervised][number % 2])
            else:
                text.append(printable(f"⟦{piece}⟧" if supervised else piece))
        out.print(text.append("\n"), soft_wrap=True)


def _pieces(backend: Any, ids: list[int], mask: list[bool], per_token: bool) -> list[tuple[str, bool]]:
    """The text of each token, or of each stretch of the mask. Tokens that share a character stay together."""
    pieces, before, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        if not per_token and end < len(ids) and mask[end] == mask[end - 1]:
            continue
        # Decoded after the piece before it, since some decoders strip a leading space.
        text = backend.decode(ids[before:end], skip_special_tokens=False)
        if text.endswith("\ufffd") and end - start < _LONGEST_CHARACTER and end < len(ids):
            continue
        pieces.append((text[len(backend.decode(ids[before:start], skip_special_tokens=False)) :], mask[end - 1]))
        before, start = start, end
    return pieces
