"""What the plan hands to the layout, and the layout to the assembly."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sft_app.data.images.files import PlacedImage
from sft_app.packing.arrays import Ints


class Samples(Protocol):
    """Where token ids come from. Such as a `Corpus`."""

    def tokens(self, index: int, /) -> Ints: ...
    def loss_mask(self, index: int, /) -> NDArray[np.bool_]: ...
    def sample_id(self, index: int, /) -> str: ...


def images_of(samples: Samples, index: int) -> tuple[PlacedImage, ...]:
    """Only a source of samples that has images needs a method for them."""
    return tuple(samples.images(index)) if getattr(samples, "has_images", False) else ()  # type: ignore[attr-defined]


class Sample(NamedTuple):
    id: str
    tokens: Ints  # (tokens,)
    mask: NDArray[np.bool_]  # (tokens,): which are supervised
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True)
class Step:
    """One optimizer step, as pieces. A piece is a whole sample unless the strategy cuts."""

    number: int  # from 1
    samples: Ints  # [pieces] index in the corpus
    starts: Ints  # [pieces] the first token's position in its sample
    lengths: Ints  # [pieces]
    packs: Ints  # [pieces] the planned pack, from 0

    def without(self, samples: Collection[int]) -> "Step":
        keep = ~np.isin(self.samples, list(samples))
        return Step(self.number, self.samples[keep], self.starts[keep], self.lengths[keep], self.packs[keep])

    def spans(self) -> list[tuple[int, slice]]:
        """For each piece, its sample and the part of that sample's tokens."""
        pieces = zip(self.samples.tolist(), self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [(sample, slice(start, start + length)) for sample, start, length in pieces]


@dataclass(frozen=True)
class MicroBatch:
    """The pieces of one forward pass. With none, it is a filler that keeps a rank's collectives in sync."""

    pieces: Ints  # [pieces] indices into the step's arrays, in the order of the assembled sample_ids
    shared: Ints  # [pieces] the leading tokens that each piece takes over from the one before
    padded: bool
    computed_tokens: int
    attention_pairs: int  # (query, key) pairs under the causal mask
    cost: float  # estimated FLOPs, in units of one token's pass through the weights
