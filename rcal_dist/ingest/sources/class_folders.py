"""Images that are labelled by the folders they lie in."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from rcal_dist.errors import UserError
from rcal_dist.ingest import splits
from rcal_dist.ingest.description import Description, Options, once
from rcal_dist.ingest.listing import UNLABELLED, Listing, Sample, printable
from rcal_dist.ingest.walk import Tree, walk

Folders = tuple[str, ...]


def describe(path: Path, options: Options) -> Description | None:
    if not path.is_dir():
        return None
    if not (tree := once(walk, path)).images:
        raise UserError(f"{path} has no images in it. For tar shards, use `rcal index`.")
    return describe_tree(Description(str(path), "class folders"), tree, options)


def describe_several(path: Path, options: Options) -> Description | None:
    """Only if there are several classes."""
    try:
        found = describe(path, options)
    except UserError:
        return None
    return found if found and len(read(found).labels) > 1 else None


def read(description: Description) -> Listing:
    return read_tree(description, once(walk, Path(description.source)))


def describe_tree(found: Description, tree: Tree, options: Options) -> Description:
    """By default, the classes are at the first level that has more than one folder."""
    depth = splits.split_depth(tree.images, options.split)
    if depth and (options.split or depth != options.class_depth):
        names = filter(None, (splits.folder_at(key, depth) for key in tree.images))
        found = splits.chosen(replace(found, split_depth=depth), names, options.split, "image")
    if tree.litter:
        found = replace(found, ignored=f"{tree.litter:,} system files, such as .DS_Store")
    if options.class_depth:
        return replace(found, class_depth=options.class_depth)
    paths = set(filter(_is_labelled, _folders(found, tree).values()))
    depth = 1
    while len({path[:depth] for path in paths}) == 1 and all(len(path) > depth for path in paths):
        depth += 1
    depth = depth if len({path[:depth] for path in paths}) > 1 else 1
    classes, deeper = (len({path[:level] for path in paths}) for level in (depth, depth + 1))
    warning = (
        f"The {classes:,} class folders of {found.source} have subfolders, which are being merged. "
        f"With --class-depth {depth + 1}, those are {deeper:,} classes."
    )
    return replace(found, class_depth=depth, warning=warning if deeper > classes else None)


def read_tree(description: Description, tree: Tree) -> Listing:
    folders, depth = _folders(description, tree), description.class_depth
    paths = set(filter(_is_labelled, set(folders.values())))
    labels = _class_names({path[:depth] for path in paths})
    samples = [
        Sample(key, tree.images[key], labels[folders[key][:depth]] if folders[key] in paths else "")
        for key in sorted(folders, key=lambda key: key.split("/"))
    ]
    outside = (key for key in tree.images if key.count("/") < (description.split_depth or 0))
    skipped = tree.others | dict.fromkeys(outside, "outside the split folders")
    return Listing(samples, skipped=sorted(skipped.items()))


def _folders(description: Description, tree: Tree) -> dict[str, Folders]:
    """The folders above each image of the chosen splits, apart from the split's own."""
    folders = {}
    for key in tree.images:
        split = splits.folder_at(key, description.split_depth) if description.split_depth else None
        if split is None or split in description.split:
            folders[key] = tuple(name for name in key.split("/")[:-1] if name != split)
    return folders


def _is_labelled(path: Folders) -> bool:
    return bool(path) and not any(name.casefold().strip("_") in UNLABELLED for name in path)


def _class_names(paths: set[Folders]) -> dict[Folders, str]:
    """A folder's name, or its path where two have the same name."""
    repeats = Counter(path[-1] for path in paths)
    return {path: printable("/".join(path) if repeats[path[-1]] > 1 else path[-1]) for path in paths}
