"""RUN/datasets/sources.json: which of the datasets there is which, and what they were made with."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from rcal_dist.data.class_map import ClassChange, ClassMap
from rcal_dist.errors import UserError
from rcal_dist.storage import atomic, layout, migrate
from rcal_dist.storage.ledger import OwnedFolder

FORMAT_VERSION = 2


@dataclass
class MadeDatasets:
    # A source's key → a folder. A word after the key names a dataset that was made from that source.
    datasets: dict[str, str] = field(default_factory=dict)
    class_table: dict[str, str | None] = field(default_factory=dict)
    class_changes: list[ClassChange] = field(default_factory=list)
    arrived: float = 0  # When the training set last gained images.

    @classmethod
    def of(cls, run: Path) -> Self:
        stored = migrate.made_datasets(run, layout.read_json(run / layout.DATASETS_FILE))
        if stored.pop("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"{run} is in a newer format. Upgrade rcal to open it.")
        stored["class_changes"] = [ClassChange(*each) for each in stored.get("class_changes", [])]
        return cls(**stored)

    @property
    def took_decisions(self) -> bool:
        return bool(self.class_changes) or any(key.endswith(" reviewed") for key in self.datasets)

    def class_map(self, classes: list[str]) -> ClassMap:
        return ClassMap(classes, self.class_table, self.class_changes)

    def save(self, run: Path) -> None:
        if self != self.of(run):
            path = run / layout.DATASETS_FILE
            with OwnedFolder(path.parent).writing(path.name) as temporary:
                atomic.write_json(temporary, {"format_version": FORMAT_VERSION, **asdict(self)})
