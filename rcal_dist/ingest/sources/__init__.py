"""What `rcal pack` can read. Each file here is a layout, with two functions.

`describe(path, options)` does all the guessing, and returns None for a source of another layout.
`read(description)` lists the samples.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rcal_dist.data.dataset import is_remote
from rcal_dist.errors import OptionError, UserError
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description, Options, forget
from rcal_dist.ingest.listing import Listing

# Asked after the others, in this order: they search a whole folder, or take any folder or file.
GENERAL_LAYOUTS = "hugging_face", "folder_with_tables", "sidecar_files", "class_folders", "table"


def list_sources(places: Sequence[str | Path], **given: Any) -> list[Listing]:
    """`given` are `Options`. Each must apply to at least one source."""
    options = Options(**{name: value for name, value in given.items() if value})
    try:
        descriptions = [_describe(place, options) for place in dict.fromkeys(map(str, places))]
        for name, value in options._asdict().items():
            if value and not any(each.uses(name) for each in descriptions):
                problem = f"{descriptions[0].source} is read as: {descriptions[0].layout}."
                raise OptionError(problem, "{} does not apply to that.", name)
        listings = ((each, _layout(each.layout).read(each)) for each in descriptions)
        return [
            found._replace(description={**each.as_json(), **found.description}) for each, found in listings
        ]
    finally:
        forget()


def _describe(place: str, options: Options) -> Description:
    if is_remote(place):
        description = _layout("hugging_face").describe(place, options)
    elif Path(place).exists():
        special = [file.name for file in pkgutil.iter_modules(__path__) if file.name not in GENERAL_LAYOUTS]
        answers = (_layout(name).describe(Path(place), options) for name in (*special, *GENERAL_LAYOUTS))
        description = next(filter(None, answers))
    else:
        raise UserError(f"{place} does not exist.")
    if not description.split:
        splits.check_whole(description.source, options.split)
    return description


def _layout(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name.replace(' ', '_')}")
