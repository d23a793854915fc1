"""Which column of a table names the images, and which file each cell means."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from rcal_dist.data.dataset import is_remote
from rcal_dist.data.decode import is_image_name, suffix_by_content
from rcal_dist.data.tables import Table
from rcal_dist.errors import OptionError, some_of
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import once
from rcal_dist.ingest.walk import walk

USUAL_HEADINGS = (
    "path", "file", "filename", "file_name", "filepath", "file_path", "fname", "image", "image_id",
    "image_name", "image_path", "img", "id", "name", "url",
)  # fmt: skip
CELLS_TRIED = 200


class Finder(NamedTuple):
    """A cell is a path from `base`. Failing that, it ends like one under `root`, perhaps without a suffix."""

    base: Path
    root: Path

    def exists(self, cell: str) -> bool:
        path = self.base / cell.replace("\\", "/")
        is_file = os.path.isfile(path)  # noqa: PTH113  (A cell may be too long for a name.)
        return is_file and (is_image_name(cell) or bool(suffix_by_content(path)))

    def search(self, cell: str) -> list[str]:
        """The images whose paths share the longest ending with the cell."""
        *folders, name = unicodedata.normalize("NFC", _without_upload(cell)).replace("\\", "/").split("/")
        if is_remote(cell):
            return []
        by_name, all_folders = once(_images_by_name, self.root)
        found = by_name.get(name) or by_name.get(name.removesuffix(".0"), [])
        found = [key for key in found if posixpath.basename(key) == name] or found
        for depth, folder in enumerate(reversed(folders), 2):
            if not (closer := [key for key in found if key.split("/")[-depth:][0] == folder]):
                # A namesake in another folder of the same tree is another image.
                return [] if folder in all_folders else found
            found = closer
        return found

    def only(self, cell: str, label: str | None, split: str | None) -> str:
        """Among namesakes, the one in the folder of its split or its label. If none is found, the cell."""
        found = self.search(cell)
        if len(found) > 1:
            found = [key for key in found if splits.kind_of_path(posixpath.dirname(key)) == split] or found
            found = [key for key in found if label in key.split("/")[:-1]] or found
        if len(found) > 1:
            problem = f"{cell!r} could mean several images under {self.root}: {some_of(sorted(found), 3)}."
            raise OptionError(problem, "Give their folder with {}.", "root")
        return found[0] if found else cell


def _without_upload(cell: str) -> str:
    """Label Studio names a file by its own address for it, with a random prefix, and _ for each space."""
    found = re.fullmatch(r"/data/(?:upload/\d+/[0-9a-f]{8}-|local-files/\?d=)(.*)", cell)
    return unquote(found[1]) if found else cell


def _images_by_name(root: Path) -> tuple[dict[str, list[str]], set[str]]:
    """Their paths by file name, with and without the suffix; and the names of all their folders."""
    keys, folders = defaultdict(list), set()
    for key in once(walk, root).images:
        *above, name = key.split("/")
        name = unicodedata.normalize("NFC", name)
        for known_as in {name, name.replace(" ", "_"), posixpath.splitext(name)[0]}:
            keys[known_as].append(key)
        folders.update(above)
    return keys, folders


def find_file_column(table: Table, finder: Finder, heading: str | None) -> tuple[int, bool] | None:
    """Its place, and whether its cells must be searched by name. None if no column leads to images."""
    named = table.place(heading) if heading else table.find("path")
    places = [named] if heading and named is not None else range(len(table.header))
    tried = {place: table.distinct(place, CELLS_TRIED) for place in places}
    for by_name, leads in (False, finder.exists), (True, finder.search):
        found = {place: [cell for cell in cells if leads(cell)] for place, cells in tried.items()}
        # A row's number can be an image's name by chance. A name with its suffix cannot.
        merits = {
            place: (any(map(is_image_name, cells)), len(cells)) for place, cells in found.items() if cells
        }
        if named in merits:
            return named, by_name
        if best := [place for place, merit in merits.items() if merit == max(merits.values())]:
            if not all(table.columns[place].equals(table.columns[best[0]]) for place in best):
                headings = some_of(table.header[place] for place in best)
                problem = f"Several columns of {table.name} lead to images: {headings}."
                raise OptionError(problem, "Choose one with {}.", "path_column")
            return best[0], by_name
    return None
