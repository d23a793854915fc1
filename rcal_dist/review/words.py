"""Images and words, by the run's image-text model: search for a phrase, and say what an image looks like."""

import threading
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rcal_dist.method.phrases import EXCLUDED, prompt
from rcal_dist.review.likeness import BLOCK_ROWS, Rows, UnitRows
from rcal_dist.storage.layout import EMBEDDINGS_FILE, PHRASES_FILE
from rcal_dist.storage.phrases_file import Phrases

if TYPE_CHECKING:
    from rcal_dist.models.image_text import ImageText

MOST_RESULTS, SEARCHES_KEPT = 100_000, 16


class Results(NamedTuple):
    closest: Rows  # The closest first.
    matches: Rows  # Those of them that no class's name fits better.


class Words:
    def __init__(self, images: UnitRows, phrases: Phrases) -> None:
        self.images, self.phrases, self._loading = images, phrases, threading.Lock()
        self.search = lru_cache(SEARCHES_KEPT)(self._search)

    @classmethod
    def of_run(cls, run: Path) -> Self | None:
        images, phrases = run / "text" / EMBEDDINGS_FILE, run / "phrases" / PHRASES_FILE
        return cls(UnitRows(images), Phrases.load(phrases)) if images.exists() and phrases.exists() else None

    def looks_like(self, row: int) -> str | None:
        """The phrase that fits the image best, unless that is a class's."""
        best = (self.phrases.features @ self.images.read(np.array([row]))[0]).argmax()
        if (owner := self.phrases.owners[best]) >= 0:
            return None
        return self.phrases.words[best] + (", which you exclude" if owner == EXCLUDED else "")

    @cached_property
    def _model(self) -> "ImageText":
        from rcal_dist.models.image_text import ImageText  # The page starts without torch.

        return ImageText(self.phrases.model)

    def _search(self, words: str) -> Results:
        with self._loading:
            wanted = self._model.embed_phrases([prompt(words)])[0].numpy()
        fit = self._best_fit(np.arange(self.images.count), wanted[None])
        closest = np.argsort(-fit, kind="stable")[:MOST_RESULTS]
        # A class that is searched for by its name does not compete with itself.
        named = [text.casefold() == words.casefold() for text in self.phrases.words]
        rivals = self.phrases.features[(self.phrases.owners >= 0) & ~np.array(named)]
        return Results(closest, closest[fit[closest] > self._best_fit(closest, rivals)])

    def _best_fit(self, rows: Rows, phrases: NDArray[np.float32]) -> NDArray[np.float32]:
        blocks = np.array_split(rows, len(rows) // BLOCK_ROWS + 1)
        return np.concatenate([(self.images.read(block) @ phrases.T).max(1, initial=-1) for block in blocks])
