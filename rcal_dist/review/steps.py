"""The store's actions in words, for the list of recent steps and for what an undo says."""

from typing import Any

from rcal_dist.data.decisions.store import Hashes, Store, unsigned
from rcal_dist.data.decisions.verdicts import Verdicts

PICTURES, STEPS = 6, 20


def images_of(store: Store, action: int) -> Hashes:
    query = "SELECT hash FROM decisions WHERE action = ?1 UNION SELECT hash FROM skips WHERE action = ?1"
    return unsigned(row[0] for row in store.db.execute(query, [action]))


def recent_steps(verdicts: Verdicts, start: int) -> list[dict[str, Any]]:
    """Of those that stand, the latest first."""
    query = "SELECT id, time FROM actions WHERE undone IS NULL ORDER BY time DESC LIMIT ? OFFSET ?"
    found = verdicts.store.db.execute(query, [STEPS, start]).fetchall()
    return [step(verdicts, action) | {"time": time} for action, time in found]


def step(verdicts: Verdicts, action: int) -> dict[str, Any]:
    ids = verdicts.ids_of(images_of(verdicts.store, action)[:PICTURES])[0][:PICTURES]
    return {"action": action, "text": _in_words(verdicts.store, action), "ids": ids.tolist()}


def history(store: Store, image: int) -> list[tuple[float, str | None, bool]]:
    """The time, the label and whether it was undone, of each decision on a picture."""
    query = "SELECT time, label, undone NOTNULL FROM decisions JOIN actions ON id = action WHERE hash = ?"
    return store.db.execute(f"{query} ORDER BY time", [image]).fetchall()


def _in_words(store: Store, action: int) -> str:
    if change := store.db.execute("SELECT was, name FROM classes WHERE action = ?", [action]).fetchone():
        return "The class {} became {}.".format(*change) if change[0] else f"Added the class {change[1]}."
    query = "SELECT count(), min(key), count(DISTINCT label), min(label), sum(label = was) FROM decisions"
    count, key, labels, label, kept = store.db.execute(f"{query} WHERE action = ?", [action]).fetchone()
    images = key if count == 1 else f"{count:,} images"
    if not count:
        return "Skipped an image."
    if not labels:
        return f"Dropped {images}."
    if kept == count:
        return f"Kept the label of {images}."
    return f"Relabelled {images} as {label}." if labels == 1 else f"Gave {images} the suggested labels."
