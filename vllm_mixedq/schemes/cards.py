"""Common NVIDIA cards: their memory, and the figures that their speed follows from."""

from __future__ import annotations

import difflib
import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm_mixedq.schemes.targets import Target


class Card(NamedTuple):
    """A card's approximate specifications. The rates are peaks, which no kernel sustains."""

    name: str
    sm: int
    gibibytes: float
    """What its driver offers."""
    gigabytes_per_second: float
    teraflops: float
    """Dense, of 16-bit products with float32 sums."""
    num_multiprocessors: int
    gigahertz: float


CARDS = (
    Card("T4", 75, 15.0, 320, 65, 40, 1.59),
    Card("RTX 2080 Ti", 75, 11.0, 616, 54, 68, 1.55),
    Card("A100 40GB", 80, 40.0, 1555, 312, 108, 1.41),
    Card("A100 80GB", 80, 80.0, 2039, 312, 108, 1.41),
    Card("A10", 86, 22.5, 600, 125, 72, 1.70),
    Card("RTX 3090", 86, 24.0, 936, 71, 82, 1.70),
    Card("RTX A6000", 86, 48.0, 768, 155, 84, 1.80),
    Card("L4", 89, 22.5, 300, 121, 58, 2.04),
    Card("RTX 4090", 89, 24.0, 1008, 165, 128, 2.52),
    Card("L40S", 89, 45.0, 864, 362, 142, 2.52),
    Card("H100 80GB", 90, 79.6, 3350, 989, 132, 1.98),
    Card("H200", 90, 140.4, 4800, 989, 132, 1.98),
    Card("B200", 100, 179.0, 7700, 2250, 148, 1.97),
    Card("B300", 103, 268.0, 7700, 2250, 148, 2.03),
    Card("RTX 5090", 120, 31.8, 1792, 210, 170, 2.41),
    Card("RTX PRO 6000", 120, 95.6, 1792, 504, 188, 2.62),
    Card("GB10", 121, 119.0, 273, 125, 48, 2.50),
)


class NamedCard(NamedTuple):
    """A card that can be asked for by name."""

    name: str
    sm: int
    gibibytes: float

    @property
    def flag_value(self) -> str:
        """Its name with no spaces, such as rtx4090 or a100-40gb."""
        return re.sub(r" (?=\d+gb$)", "-", self.name.lower()).replace(" ", "")


_MORE_CARDS = (
    NamedCard("A30", 80, 24.0),
    NamedCard("A800 80GB", 80, 80.0),
    NamedCard("A10G", 86, 22.5),
    NamedCard("A40", 86, 45.0),
    NamedCard("RTX 3060 12GB", 86, 12.0),
    NamedCard("RTX 3070", 86, 8.0),
    NamedCard("RTX 3080 10GB", 86, 10.0),
    NamedCard("RTX 3080 12GB", 86, 12.0),
    NamedCard("RTX 3080 Ti", 86, 12.0),
    NamedCard("RTX 3090 Ti", 86, 24.0),
    NamedCard("RTX A4000", 86, 16.0),
    NamedCard("RTX A5000", 86, 24.0),
    NamedCard("L20", 89, 45.0),
    NamedCard("L40", 89, 45.0),
    NamedCard("RTX 4060", 89, 8.0),
    NamedCard("RTX 4060 Ti 8GB", 89, 8.0),
    NamedCard("RTX 4060 Ti 16GB", 89, 16.0),
    NamedCard("RTX 4070", 89, 12.0),
    NamedCard("RTX 4070 Super", 89, 12.0),
    NamedCard("RTX 4070 Ti", 89, 12.0),
    NamedCard("RTX 4070 Ti Super", 89, 16.0),
    NamedCard("RTX 4080", 89, 16.0),
    NamedCard("RTX 4080 Super", 89, 16.0),
    NamedCard("RTX 6000 Ada", 89, 48.0),
    NamedCard("GH200", 90, 95.6),
    NamedCard("H20", 90, 95.6),
    NamedCard("H100 NVL", 90, 93.6),
    NamedCard("H800", 90, 79.6),
    NamedCard("GB200", 100, 185.0),
    NamedCard("RTX 5060 Ti 8GB", 120, 7.9),
    NamedCard("RTX 5060 Ti 16GB", 120, 15.9),
    NamedCard("RTX 5070", 120, 11.9),
    NamedCard("RTX 5070 Ti", 120, 15.9),
    NamedCard("RTX 5080", 120, 15.9),
    NamedCard("DGX Spark", 121, 119.0),
)
NAMED_CARDS = (*(NamedCard(card.name, card.sm, card.gibibytes) for card in CARDS), *_MORE_CARDS)

# What `nvidia-smi` and shops add to a name, and people leave out.
_TRIMMINGS = re.compile(r"nvidia|geforce|tesla|rtx|generation|blackwell|sxm\d?|pcie|hbm\de?")
_MEMORY = re.compile(r"(?<![a-z\d])(\d{1,3}) ?g(?:i?b)?\b")
# A driver offers a little less than the box says.
_MAX_RESERVED_SHARE = 0.1

# Jetson Thor, which is SM110, has GB10's memory and not its neighbours'.
_TYPICAL = {
    75: "T4",
    80: "A100 80GB",
    86: "A10",
    89: "L40S",
    90: "H100 80GB",
    100: "B200",
    103: "B300",
    110: "GB10",
    120: "RTX 5090",
    121: "GB10",
}
_SM_FOR_OTHER_DEVICES = 80


def cards_of(target: Target) -> list[Card]:
    return [card for card in CARDS if card.sm == target.sm]


def typical_card(target: Target) -> Card:
    """Return the card that stands for a target: one of its generation, or else of the nearest before it."""
    sm = max((sm for sm in _TYPICAL if sm <= target.sm), default=_SM_FOR_OTHER_DEVICES)
    return next(card for card in CARDS if card.name == _TYPICAL[sm])


def find_card(name: str) -> NamedCard | None:
    """Return the card that a name such as "rtx4090" or "A100-SXM4-80GB" means: of several sizes, the smallest."""
    model, gigabytes = _model_and_memory(name)
    found = [
        card
        for card in NAMED_CARDS
        if model == _model_and_memory(card.flag_value)[0]
        and (gigabytes is None or 0 <= gigabytes - card.gibibytes <= _MAX_RESERVED_SHARE * gigabytes)
    ]
    return min(found, key=lambda card: card.gibibytes, default=None)


def nearest_cards(name: str) -> list[str]:
    """Return the names of up to three cards that a mistyped name may mean."""
    model = _model_and_memory(name[:200])[0]
    likeness = {
        card.flag_value: difflib.SequenceMatcher(None, model, _model_and_memory(card.name)[0]).ratio()
        for card in NAMED_CARDS
    }
    return [known for known in sorted(likeness, key=lambda known: -likeness[known])[:3] if likeness[known] >= 0.5]


def _model_and_memory(name: str) -> tuple[str, int | None]:
    name = _TRIMMINGS.sub(" ", name.lower().replace("_", " "))
    memory = _MEMORY.search(name)
    return re.sub(r"[\s-]", "", _MEMORY.sub("", name)), int(memory[1]) if memory else None
