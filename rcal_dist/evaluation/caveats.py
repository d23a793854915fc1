"""The reasons why an estimate is wide, or may mislead, in sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rcal_dist.data.dataset import Dataset
from rcal_dist.data.score_summary import is_range
from rcal_dist.errors import some_of
from rcal_dist.method.estimate.interval import Ints
from rcal_dist.method.estimate.unproven import LEAST_DEVIATIONS

FEW_IMAGES, NAMED, CLEAR_LEAK = 3, 5, 5
ONE_CLASS = "The training set has only one class, so the score says nothing."
ONE_THING_A_CLASS = (
    "The images of each class are all shots of one thing, so nothing shows how the model does on others. "
    "Add other things to each class, or give data.test."
)
CHANCE = "The predictions agree with the labels no better than chance."
NOT_RANDOM = (
    "The verified images do not look like a random sample, so they do not correct the other images' score. "
    "If they are one, set estimate.verified_at_random=true."
)


def of_labels(train: Dataset, labels: Ints, predicted: Ints, winners: Ints) -> Iterator[str]:
    if np.count_nonzero(train.class_counts) == 1:
        yield ONE_CLASS
        return
    chance = float(np.bincount(predicted, minlength=len(train.classes))[labels].mean())
    if (predicted == labels).sum() <= chance + LEAST_DEVIATIONS * (
        chance * (1 - chance / len(labels))
    ) ** 0.5:
        yield CHANCE
    names = train.classes
    if pairs := [f"{names[k]!r} as {names[other]!r}" for k, other in enumerate(winners) if other >= 0]:
        more = f" (and {len(pairs) - NAMED:,} more pairs)" if len(pairs) > NAMED else ""
        yield (
            "Some labels are predicted as another class more often than as themselves: "
            f"{', '.join(pairs[:NAMED])}{more}. Either they or the model may be wrong, so the interval is "
            "wider. Check them in the review page."
        )


def of_classes(
    train: Dataset, labels: Ints, guessed: NDArray[np.bool_], hollow: NDArray[np.bool_]
) -> Iterator[str]:
    scarce = (np.bincount(labels, minlength=len(train.classes)) < FEW_IMAGES) & (train.class_counts > 0)
    guess = "Their accuracy is a guess, from classes of a similar size."
    sentences = [
        (
            hollow,
            "Few images, if any, are truly of {}, and none seem to be learnt. Their accuracy counts as 0.",
        ),
        (guessed & ~scarce, "The images of {} each show only one thing. " + guess),
        (scarce, f"Fewer than {FEW_IMAGES} images could be scored for {{}}. " + guess),
    ]
    for chosen, sentence in sentences:
        if chosen.any():
            yield sentence.format(some_of([train.classes[k] for k in np.flatnonzero(chosen)], NAMED))


def of_width(estimate: dict[str, Any]) -> Iterator[str]:
    things = sum(row["num_groups"] for row in estimate["per_class"].values())
    if estimate["leak_avoided"] > CLEAR_LEAK:
        yield (
            f"Many images are shots of one thing: there are about {things:,} things. The score is for "
            f"new ones. A random split would show about {estimate['leak_avoided']:.0f} points more."
        )
    if not is_range(estimate):
        return
    if estimate["checks_needed"]:
        width = (estimate["high"] - estimate["low"] + estimate["narrowest"]) / 2
        yield (
            "The range is wide because it is not clear which labels are wrong. About "
            f"{estimate['checks_needed']:,} answers in the review page's random check would narrow it to "
            f"about {width:.0f} points."
        )
    else:
        yield (
            "The range is wide because too few distinct things could be scored. Random checks cannot "
            "narrow it much: that takes more data, or a test set."
        )
