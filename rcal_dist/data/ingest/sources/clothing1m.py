"""Clothing1M: noisy labels for training, clean ones for validation and test."""

from pathlib import Path

from rcal_dist.data.ingest.listing import ImageFile, Listing, Sample, read_labelled_paths, read_lines
from rcal_dist.errors import UserError


def recognises(root: Path) -> list[Path]:
    folders = (root, root / "annotations")
    return [folder for folder in folders if (folder / "noisy_label_kv.txt").is_file()]


def list_images(root: Path, split: str = "train") -> Listing:
    annotations = recognises(root)[0]
    classes = read_lines(annotations / "category_names_eng.txt")
    if split == "train":
        # Thousands of test images have noisy labels too, so the label file is no list of training images.
        held_out = set(read_lines(annotations / "clean_test_key_list.txt"))
        keys = [key for key in read_lines(annotations / "noisy_train_key_list.txt") if key not in held_out]
        label_file = "noisy_label_kv.txt"
    elif split in ("val", "test"):
        keys = read_lines(annotations / f"clean_{split}_key_list.txt")
        label_file = "clean_label_kv.txt"
    else:
        raise UserError(f"Clothing1M has the splits train, val and test, not {split!r}.")
    labels = {key: classes[label] for key, label in read_labelled_paths(annotations / label_file, classes)}
    return Listing([Sample(key, ImageFile(f"{root}/{key}"), labels.get(key, "")) for key in keys], classes)
