"""The run's record on disk. Training only ever appends to it; the courier carries it to MLflow."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

METRICS_FILE = "metrics.jsonl"
EVENTS_FILE = "tracking/events.jsonl"


class MetricsLog:
    def __init__(self, folder: Path, writes: bool, copy: Path | None = None) -> None:
        self.folder, self.writes, self.copy = folder, writes, copy

    def open(self) -> None:
        """Call it once the folder is this job's."""
        for path in self.folder / METRICS_FILE, self.folder / EVENTS_FILE:
            _mend(path)

    def copying_to(self, folder: Path) -> "MetricsLog":
        """One that also logs to a stage's folder, so that the curves stay with the weights they led to."""
        if self.writes:
            _mend(folder / METRICS_FILE)
        return MetricsLog(self.folder, self.writes, copy=folder)

    def log(self, stage: str, step: int, metrics: Mapping[str, float | None]) -> None:
        known = {name: value for name, value in metrics.items() if value is not None}
        record = {"stage": stage, "step": step, "time": round(time.time(), 3), **known}
        for folder in filter(None, (self.folder, self.copy)):
            self._append(folder / METRICS_FILE, record)

    def event(self, **content: Any) -> None:
        """`settings`, an `artifact` by its path in the run's folder, or the run's `status`."""
        self._append(self.folder / EVENTS_FILE, content)

    def _append(self, path: Path, record: Mapping[str, Any]) -> None:
        if self.writes:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")


def _mend(path: Path) -> None:
    """A killed job can leave half a line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def read_records(path: Path, offset: int = 0) -> list[tuple[dict[str, Any], int]]:
    """The whole lines from a byte offset on, each with the offset that follows it."""
    records = []
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if line.endswith(b"\n"):
                offset += len(line)
                records.append((json.loads(line), offset))
    return records
