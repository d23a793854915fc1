"""Small copies of training images, to go inside the page."""

import base64
from typing import Any, SupportsInt

from rcal_dist.config.schema import Data
from rcal_dist.data.dataset import UNKNOWN, Dataset
from rcal_dist.data.decode import thumbnail
from rcal_dist.data.loading.reader import open_reader
from rcal_dist.errors import UserError

SIDE = 384


class Thumbnails:
    """If a shard cannot be read, cards come without a picture, and `problem` says why."""

    def __init__(self, dataset: Dataset, settings: Data, side: int = SIDE) -> None:
        self.dataset, self.reader, self.side = dataset, open_reader(dataset, settings), side
        self.keys = dataset.table(["key"])["key"]
        self.problem: str | None = None

    def card(self, sample: SupportsInt) -> dict[str, Any]:
        row = int(sample)
        number = self.dataset.labels[row]
        label = "no label" if number == UNKNOWN else self.dataset.classes[number]
        return {"key": self.keys[row].as_py(), "label": label, "image": self._image(row)}

    def _image(self, sample: int) -> str | None:
        if self.problem:
            return None
        try:
            encoded = thumbnail(self.reader.read(sample), self.side)
        except UserError as error:
            self.problem = str(error)
            return None
        return f"data:image/webp;base64,{base64.b64encode(encoded).decode()}"
