"""Common NVIDIA cards: their memory, and the figures that their speed follows from."""

from typing import NamedTuple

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
