"""Samples with their loss mask, on the terminal and in `preview.jsonl`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from sft_app.console import console, printable, say
from sft_app.data.corpus import Corpus
from sft_app.data.images.files import PlacedImage
from sft_app.data.prepare import PreparedData
from sft_app.report.thumbnails import terminal_thumbnail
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
        sample: dict[str, Any] = {
            "id": corpus.sample_id(index),
            "domain": corpus.domains[corpus.domain_ids[index]],
            "input_ids": tokens.tolist(),
            "labels": np.where(corpus.loss_mask(index), tokens, -100).tolist(),
        }
        if images := corpus.images(index):
            sample["images"] = [{"start": image.start, "end": image.end, **image.file._asdict()} for image in images]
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
        text = Text()
        for number, (piece, supervised) in enumerate(sample_pieces(data, corpus, index, per_token=in_colour)):
            if isinstance(piece, PlacedImage):
                file, tokens = piece.file, piece.end - piece.start
                label = f"[image of {file.width} × {file.height} pixels, as {tokens:,} tokens: {file.path}]"
                text.append(f"\n{printable(label)}\n", "cyan").append(terminal_thumbnail(file, in_colour=in_colour))
            elif in_colour:
                text.append(printable(piece), _SHADES[supervised][number % 2])
            else:
                text.append(printable(f"⟦{piece}⟧" if supervised else piece))
        out.print(text.append("\n"), soft_wrap=True)


def sample_pieces(
    data: PreparedData, corpus: Corpus, index: int, *, per_token: bool = False
) -> list[tuple[str | PlacedImage, bool]]:
    """A sample's texts and images, each with whether it carries loss."""
    ids, mask, backend = (
        corpus.tokens(index).tolist(),
        corpus.loss_mask(index).tolist(),
        data.tokenizer.backend_tokenizer,
    )
    pieces, start = list[tuple[str | PlacedImage, bool]](), 0
    for image in corpus.images(index):
        pieces += [
            *text_pieces(backend, ids[start : image.start], mask[start : image.start], per_token),
            (image, False),
        ]
        start = image.end
    return [*pieces, *text_pieces(backend, ids[start:], mask[start:], per_token)]


def text_pieces(backend: Any, ids: list[int], mask: list[bool], per_token: bool = False) -> list[tuple[str, bool]]:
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
