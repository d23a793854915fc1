"""The files at the top of a run's folder. One that the user has edited moves to `previous/`."""

import itertools
import shlex
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

import yaml

from rcal_dist.console import say
from rcal_dist.errors import UserError
from rcal_dist.storage import layout
from rcal_dist.storage.ledger import OwnedFolder, file_digest

LOGS = layout.LOG_FILE, layout.EVENTS_FILE, layout.SYNC_LOG_FILE
REMEDY = "Move it, or choose another `out`."


class RunFolder(OwnedFolder):
    @property
    def is_run(self) -> bool:
        return layout.EVENTS_FILE in self.digests()

    def write_text(self, name: str, text: str) -> None:
        self.keep_edited([name])
        with self.writing(name) as temporary:
            temporary.write_text(text, encoding="utf-8", errors="replace")

    def update_from(self, scratch: Path, files: OwnedFolder) -> None:
        """Move new files into a folder of the run. Where one has nothing new, the user's edits stay."""
        written = files.digests()
        for new in list(scratch.iterdir()):
            if (files.path / new.name).exists() and written.get(new.name, [])[-1:] == [file_digest(new)]:
                new.unlink()
            else:
                self.keep_edited([new.name], files)
        files.take(scratch)

    def keep_edited(self, names: Iterable[str], files: OwnedFolder | None = None) -> None:
        """Of the run's own files, or of `files` within it."""
        files = files or self
        for name in names:
            if name in files.digests() and (files.path / name).exists() and files.is_foreign(name):
                kept = (files.path / name).rename(free_path(self.path / layout.PREVIOUS / Path(name).name))
                say(f"{files.path / name} was edited. It is kept as {kept}.")


def free_path(path: Path) -> Path:
    """This path, or one with a number added, in a folder that exists."""
    path.parent.mkdir(exist_ok=True)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(free for free in itertools.chain([path], numbered) if not free.exists())


def time_spent(out: Path) -> str:
    """By each stage, in the job that finished it."""
    path = out / layout.LOG_FILE
    records = [record for record, _ in layout.read_records(path)] if path.exists() else []
    seconds = {record["stage"]: round(record["seconds"]) for record in records if "seconds" in record}
    spent = [
        f"{stage} {timedelta(seconds=n)}" for stage, n in seconds.items() if n and (out / stage).exists()
    ]
    return ", ".join(spent) or "under a second"


def next_step(out: Path) -> str:
    summary = layout.read_json(out / "audit" / layout.SUMMARY_FILE)
    if suspects := summary.get("num_mislabelled", 0) + summary.get("num_outliers", 0):
        return f"look at the {suspects:,} flagged images, with `{command('review', out)}`"
    return f"classify new images, with `{command('predict', out, 'IMAGES', '--out', 'predictions.csv')}`"


def command(*words: object) -> str:
    """An rcal command, as a shell takes it."""
    return shlex.join(["rcal", *map(str, words)])


def shortened(path: Path) -> Path:
    """Short, for a message."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def busy(out: Path) -> UserError:
    return UserError(f"Another job is running in {out}. Wait for it, or choose another `out`.")


def as_yaml(settings: object) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
