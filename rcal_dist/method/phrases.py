"""What the image-text model is asked about: each class, what the user excludes, and common junk."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

EXCLUDED, GENERAL = -1, -2
# What an image search returns in place of the thing. Each is also a word for the review page's cards.
GENERAL_PHRASES = """
    a drawing, a cartoon, clip art, a painting, a logo, an icon, a diagram, a chart, a map, a screenshot,
    a page of text, a poster, an advertisement, a book cover, a meme, a collage, a blank image, a pattern,
    a packet, a bottle, a jar, a tin can, a box, a label, a toy, a costume, a sculpture, jewellery, a tattoo,
    a cooked dish, soup, a salad, a cake, a pie, bread, a sandwich, a snack, a sauce, a drink, meat, pasta,
    fruit, vegetables, seeds, powder, a plant, flowers, a tree, a field, a garden, a forest, mountains,
    a beach, the sky, a street, a building, a shop, a market, a room, a kitchen, an office, a stage,
    a person, a child, a group of people, a hand, a dog, a cat, a bird, a fish, an insect, a wild animal,
    a farm animal, a car, a truck, a bicycle, a train, an aeroplane, a boat, a machine, a tool, a computer,
    a phone, furniture, crockery, clothes, shoes, a bag, a musical instrument, sport, a sign
"""


class Phrase(NamedTuple):
    words: str  # As people read it.
    owner: int  # A class, or EXCLUDED, or GENERAL.


def prompt(words: str) -> str:
    return f"this is a photo of {words}."


def phrases_for(
    classes: Sequence[str], descriptions: Mapping[str, Sequence[str]], exclude: Sequence[str]
) -> list[Phrase]:
    names = [
        Phrase(words, label)
        for label, name in enumerate(classes)
        for words in descriptions.get(name) or [as_words(name)]
    ]
    return [
        *names,
        *(Phrase(words, EXCLUDED) for words in exclude),
        # A packet with "jalapeno" printed on it fits that name better than it fits "a packet".
        *(Phrase(f"{words} of {name.words}", EXCLUDED) for words in exclude for name in names),
        *(
            Phrase(words, GENERAL)
            for words in map(str.strip, GENERAL_PHRASES.split(","))
            if words not in exclude
        ),
    ]


def as_words(name: str) -> str:
    """`pickup_truck` and `PickupTruck` → two words."""
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).split())
