"""The common GPUs: what each holds, and how fast it computes and moves data."""

import re
from dataclasses import dataclass

from sft_app.errors import InputError


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float  # free, beside a CUDA context
    teraflops: float  # dense, in half precision with fp32 sums
    memory_gb_per_s: float
    link_gb_per_s: float  # to the other cards of its node, one way
    network_gbps: float = 12.5  # its usual share of the node's network. The default is 100 Gb/s for eight cards
    has_bf16: bool = True
    # The fractions of `teraflops` that good kernels reach. The A100's are fitted to published runs.
    products: float = 0.75
    attention: float = 0.25


# If two names match a card, the first one counts.
CARDS = (
    Card("B200", 177, 2250, 7700, 900, 400),
    Card("H200", 139, 989, 4800, 450, 400),
    Card("H100 NVL", 92, 835, 3900, 50),
    Card("H100 PCIe", 78, 756, 2000, 50),
    Card("H100", 78, 989, 3350, 450, 400),
    Card("A100 40GB", 38.5, 312, 1555, 300, 50, products=0.85, attention=0.55),
    Card("A100", 78, 312, 2039, 300, 200, products=0.85, attention=0.55),
    Card("L40S", 44, 362, 864, 25),
    Card("A40", 44, 150, 696, 25),
    Card("RTX A6000", 47, 155, 768, 25),
    Card("A10G", 21.5, 70, 600, 25),
    Card("A10", 21.5, 125, 600, 25),
    Card("L4", 21.5, 121, 300, 25),
    Card("RTX 5090", 30.5, 209, 1792, 50),
    Card("RTX 4090", 23, 165, 1008, 25),
    Card("RTX 3090", 23, 71, 936, 25),
    Card("V100 16GB", 15, 125, 900, 150, has_bf16=False),
    Card("V100", 31, 125, 900, 150, has_bf16=False),
    Card("T4", 14, 65, 320, 12, has_bf16=False),
)
# A few cores, whatever the precision. `auto` needs only the ratios of these rates.
CPU = Card("CPU", 0, 0.2, 20, 2)


def card_like(name: str) -> Card:
    """Looks a card up by the name that its driver gives. An unknown card is treated as an A100."""
    return next((card for card in CARDS if _words(card.name) <= _words(name)), None) or card_like("A100")


def named_card(name: str) -> Card:
    """Looks up `profile.gpu`. Every word has to fit the card, or "H100 NLV" would pass for an H100."""
    for card in CARDS:
        size = {f"{gib}GB" for gib in range(int(card.memory_gib), int(card.memory_gib * 1.12) + 1)}
        if _words(card.name) <= _words(name) <= _words(card.name) | size | _FILLER_WORDS:
            return card
    raise InputError(
        f"profile.gpu={name} is not known. Use one of: {', '.join(card.name.replace(' ', '-') for card in CARDS)}. "
        "For another card, name the nearest and set trainer.memory_limit_gib."
    )


_FILLER_WORDS = {"NVIDIA", "GEFORCE", "TESLA", "SXM", "SXM2", "SXM4", "SXM5", "HBM3"}


def _words(name: str) -> set[str]:
    return set(re.split(r"[\s_-]+", re.sub(r"^RTX(?=\w)", "RTX ", name.strip().upper())))
