"""What the image-text model is asked about: each class, what the user excludes, and what scrapes often hold."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

EXCLUDED, GENERAL = -1, -2
TEMPLATE = "this is a photo of {}."
GENERAL_PHRASES = ("a cooked dish", "a logo", "a drawing")


class Phrase(NamedTuple):
    words: str  # As people read it.
    owner: int  # A class, or EXCLUDED, or GENERAL.

    @property
    def prompt(self) -> str:
        return TEMPLATE.format(self.words)


def phrases_for(
    classes: Sequence[str], descriptions: Mapping[str, Sequence[str]], exclude: Sequence[str]
) -> list[Phrase]:
    return [
        *(
            Phrase(words, label)
            for label, name in enumerate(classes)
            for words in descriptions.get(name) or [as_words(name)]
        ),
        *(Phrase(words, EXCLUDED) for words in exclude),
        *(Phrase(words, GENERAL) for words in GENERAL_PHRASES),
    ]


def as_words(name: str) -> str:
    """`pickup_truck` and `PickupTruck` → two words."""
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).split())
