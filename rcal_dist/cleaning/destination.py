"""The folder of a clean copy. It is tied to one plan, and no file in it is ever written over."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rcal_dist.errors import UserError
from rcal_dist.storage import atomic
from rcal_dist.storage.layout import CLEAN_PLAN_FILE

FORMAT_VERSION = 1
TEMPORARY = ".rcal-unfinished"


def check_place(out: Path, inputs: list[Path]) -> None:
    for folder in inputs:
        if out.resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"{out} lies inside {folder}, which is read and never changed. Choose another folder."
            )
    if out.exists() and not (out / CLEAN_PLAN_FILE).exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Choose a new one for the clean copy.")


@contextmanager
def claimed(out: Path, plan: str) -> Iterator[None]:
    note, text = out / CLEAN_PLAN_FILE, json.dumps({"format_version": FORMAT_VERSION, "plan": plan})
    if not note.exists() or not note.stat().st_size:
        out.mkdir(parents=True, exist_ok=True)
        note.write_text(text)
    if note.read_bytes() != text.encode():
        raise UserError(
            f"{out} holds a clean copy with other images, decisions or options. Choose a new folder, or "
            "delete that one."
        )
    with atomic.locked(note, wait=False) as held:
        if not held:
            raise UserError(f"Another command is writing {out}.")
        yield


@contextmanager
def appearing(out: Path, name: str) -> Iterator[Path]:
    """As `atomic.replacing`, but with no wait for the disk: for small files that is most of the time."""
    temporary = out / TEMPORARY
    try:
        yield temporary
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        temporary.rename(out / name)
    finally:
        temporary.unlink(missing_ok=True)
