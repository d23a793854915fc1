"""What `rcal pack` can read. Each file here has `recognises(path)` and `list_images(path, **options)`."""

import importlib
import inspect
import pkgutil
from pathlib import Path

from rcal_dist.data.ingest.listing import Listing
from rcal_dist.errors import UserError


def list_source(path: Path, **options: object) -> Listing:
    """`options` are the command's flags. A source takes those that its `list_images` names."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    sources = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    source = min((s for s in sources if s.recognises(path)), key=lambda s: getattr(s, "GENERIC", False))
    given = {name: value for name, value in options.items() if value}
    for name in given.keys() - inspect.signature(source.list_images).parameters.keys():
        kind = source.__name__.rpartition(".")[2].replace("_", " ")
        raise UserError(f"--{name.replace('_', '-')} does not apply to {path}, which is read as: {kind}.")
    return source.list_images(path, **given)
