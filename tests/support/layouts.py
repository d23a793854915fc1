"""Miniatures of the public data sets' folders."""

import pickle

import numpy as np

from tests.support.images import picture, write_file


def write_photos(root, names, seed):
    for number, name in enumerate(names):
        write_file(root / name, picture([seed, number], size=(40, 30), kind="JPEG"))


def webvision(root):
    """60 classes. Every query folder has a file of the same name."""
    write_file(root / "info/synsets.txt", "".join(f"n{k:08d} fish {k}, Piscis\n" for k in range(60)))
    labels = [0, 0, 0, 1, 1, 49, 49, 2, 50, 59]
    for seed, (file, folder, pattern) in enumerate(
        [
            ("train_filelist_google", "", "google/q{:04d}/same.jpg"),
            ("train_filelist_flickr", "", "flickr/q{:04d}/same.jpg"),
            ("val_filelist", "val_images_256", "val{:06d}.jpg"),
        ]
    ):
        names = [pattern.format(number) for number in range(len(labels))]
        write_photos(root / folder, names, seed)
        write_file(
            root / f"info/{file}.txt", "".join(f"{n} {k}\n" for n, k in zip(names, labels, strict=True))
        )
    return root


def clothing1m(root, annotations=""):
    """Images 0 to 11 have noisy labels, and 10 to 15 clean ones. Test image 10 is listed for training too."""
    names = [f"images/3/17/{number},789.jpg" for number in range(16)]
    write_photos(root, names, 0)
    files = {
        "category_names_eng": [f"Garment {k}" for k in range(14)],
        "noisy_label_kv": [f"{name} {number % 3}" for number, name in enumerate(names[:12])],
        "clean_label_kv": [f"{name} 13" for name in names[10:]],
        "noisy_train_key_list": names[:11],
        "clean_test_key_list": names[10:14],
        "clean_val_key_list": names[14:],
    }
    for name, lines in files.items():
        write_file(root / annotations / f"{name}.txt", "\n".join(lines))
    return root


def cifar(root, classes, protocol=2):
    random = np.random.default_rng(0)
    names = [f"thing {k}" for k in range(classes)]
    if classes == 10:
        folder, prefix, meta = root / "cifar-10-batches-py", "", "batches.meta"
        files = dict.fromkeys([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], 4)
    else:
        folder, prefix, meta, files = root / "cifar-100-python", "fine_", "meta", {"train": 20, "test": 4}
    write_file(folder / meta, pickle.dumps({f"{prefix}label_names": names, "num_vis": 3072}, protocol))
    for file, count in files.items():
        batch = {
            "filenames": [f"{number}.png" for number in range(count)],
            f"{prefix}labels": random.integers(classes, size=count).tolist(),
            "coarse_labels": [0] * count,
            "data": random.integers(256, size=(count, 3072), dtype=np.uint8),
        }
        write_file(folder / file, pickle.dumps(batch, protocol))
    return root
