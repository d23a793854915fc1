"""Small images whose class is their dominant colour, as files and as tar shards."""

import csv
import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "grey": (120, 120, 120)}
HOSTILE_CLASSES = ["<script>document.title=1</script>", "=1+1", "$\\frac{ {{ 7*7 }} $", "007"]
HOSTILE_FILES = ['"><img src=x onerror=alert(1)>', "=HYPERLINK(1)"]


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def picture(seed, colour=(128, 128, 128), size=(24, 20), kind="PNG"):
    blotches = np.random.default_rng(seed).normal(colour, 35, (5, 6, 3)).clip(0, 255).astype(np.uint8)
    return encode(Image.fromarray(blotches).resize(size), kind)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def write_pictures(root, names):
    for number, name in enumerate(names):
        write_file(Path(root, name), picture(number))


def write_file(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_class_folders(root, counts, seed=0):
    for label, ((name, colour), count) in enumerate(zip(COLOURS.items(), counts, strict=False)):
        for number in range(count):
            write_file(root / name / f"{number}.png", picture([seed, label, number], colour))
    return root


def write_tar(path, members):
    """`members` holds (name, bytes or text) pairs."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def labelled_members(numbers, label=lambda number: number % 2):
    return [
        member
        for number in numbers
        for member in [(f"{number:05d}.png", picture(number)), (f"{number:05d}.cls", str(label(number)))]
    ]


def write_hostile_table(root):
    rows = []
    for label, (name, colour) in enumerate(zip(HOSTILE_CLASSES, COLOURS.values(), strict=True)):
        for number in range((64, 26, 18, 12)[label]):
            file = f"{HOSTILE_FILES[number % 2]} {label} {number}.png"
            write_file(root / file, picture([label, number], colour))
            rows.append([file, HOSTILE_CLASSES[1] if label == 0 and number < 6 else name, name])
    for number in range(3):
        write_file(root / f"@copy {number}.png", picture([0, 9], COLOURS["red"]))
        rows.append([f"@copy {number}.png", HOSTILE_CLASSES[0], HOSTILE_CLASSES[0]])
    write_file(root / "<b>broken.png", "<html>")
    with (root / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [["path", "label", "truth"], *rows, ["<b>broken.png", *HOSTILE_CLASSES[:2]]]
        )
