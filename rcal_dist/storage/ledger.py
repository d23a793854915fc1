"""rcal changes only the files that it wrote, and only while they are as it wrote them.

Each folder that it writes to has a ledger, with a line for each file and its digest. A line is added before
its file appears and is never taken out. So a kill cannot disown a file, and writers need no lock.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from rcal_dist.errors import UserError
from rcal_dist.storage import atomic

FORMAT_VERSION = 1
LEDGER_FILE = ".rcal-files"
# In place of a digest: ours whatever it holds, as a log is; or once ours, and perhaps edited since.
ANY_CONTENT, UNKNOWN_CONTENT = "any", "unknown"


def fingerprint(value: Any) -> str:
    """A short digest of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def file_number(*about: object) -> int:
    """A fingerprint that SQLite can hold."""
    return int(fingerprint(about), 16) >> 1


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


class OwnedFolder:
    """Names are paths within the folder."""

    def __init__(self, path: Path) -> None:
        self.path, self.ledger = path, path / LEDGER_FILE

    def digests(self) -> dict[str, list[str]]:
        """Every content that rcal has written under each name, oldest first."""
        if not self.ledger.exists():
            return {}
        digests = defaultdict(list)
        for line in self.ledger.read_bytes().splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # A kill can cut a line short.
                for name, digest in json.loads(line)["files"].items():
                    if not name.startswith("/") and ".." not in name.split("/"):
                        digests[name].append(digest)
        return dict(digests)

    def is_foreign(self, name: str) -> bool:
        """Whether something is there that rcal did not write, or that was edited since."""
        path = self.path / name
        if not os.path.lexists(path):
            return any(folder.is_file() for folder in path.parents)
        written = self.digests().get(name)
        return not (written and path.is_file() and (ANY_CONTENT in written or file_digest(path) in written))

    def require(self, names: Iterable[str], remedy: str = "Move it, or write to another place.") -> None:
        """Refuse unless each name is free, or ours to replace."""
        for name in filter(self.is_foreign, names):
            why = (
                "has been edited since rcal wrote it"
                if name in self.digests()
                else "is not on record as rcal's"
            )
            raise UserError(f"{self.path / name} {why}, so it will not be replaced. {remedy}")

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes the file once the block has ended without an error."""
        with atomic.replacing(self.path / name) as temporary:
            yield temporary
            self.require([name])
            self.record({name: file_digest(temporary)})

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the same file system, to build files in."""
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rcal-", dir=self.path) as folder:
            yield Path(folder)

    def take(self, folder: Path) -> set[str]:
        """Move in all that was built in a scratch folder, or nothing. Returns the names."""
        built = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        self.require(built)
        self.record({name: file_digest(path) for name, path in built.items()})
        for name, path in built.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.path / name)
        return set(built)

    def record(self, digests: Mapping[str, str]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with self.ledger.open("ab", buffering=0) as file:
            file.write(("\n" + json.dumps({"format_version": FORMAT_VERSION, "files": digests})).encode())

    def remove(self, names: Iterable[str]) -> None:
        """Delete those that are ours, and the folders within this one that are left empty."""
        for name in [name for name in names if not self.is_foreign(name)]:
            path = self.path / name
            path.unlink(missing_ok=True)
            if path.suffix == ".py":
                shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
            with contextlib.suppress(OSError):
                for folder in Path(name).parents[:-1]:
                    (self.path / folder).rmdir()
