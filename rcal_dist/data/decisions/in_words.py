"""What the class map and the decisions did, for the terminal."""

from collections import defaultdict
from pathlib import Path

from rcal_dist.console import say, warn
from rcal_dist.data.decisions.verdicts import Verdicts
from rcal_dist.errors import some_of

LAPSED_COLUMNS = "key", "decision", "label", "reason"
NAMED = 5


def announce(verdicts: Verdicts, listed_in: Path | None = None) -> None:
    if changes := _class_changes(verdicts):
        rest = f"; and {len(changes) - NAMED:,} more" if len(changes) > NAMED else ""
        say(f"classes: {'; '.join(changes[:NAMED])}{rest}")
    counts, lapsed = verdicts.counts(), verdicts.lapsed()
    if any(counts.values()) or lapsed:
        spare = int(verdicts.spare.sum())
        copies = f". Exact copies of those that stay are left out: {spare:,}" if spare else ""
        say("decisions: {keep:,} kept, {relabel:,} relabelled, {drop:,} dropped".format(**counts) + copies)
    if verdicts.former_classes:
        former = some_of(sorted(verdicts.former_classes))
        say(
            f"  The source no longer has {former}. Those images keep their decisions, under their new labels."
        )
    if not lapsed:
        return
    by_reason = defaultdict(list)
    for decision, reason in lapsed:
        by_reason[reason].append(decision.key)
    lines = [f"  {some_of(keys, 3)}: {reason}" for reason, keys in list(by_reason.items())[:NAMED]]
    if any(
        verdicts.class_map.number_of(each.label or "") < 0 for each, _ in lapsed if each.verdict == "relabel"
    ):
        lines.append("  If you have renamed a class, give its old and new name in data.class_map.")
    where = f" {listed_in} lists them all." if listed_in else ""
    warn("\n".join([f"Decisions that do not apply: {len(lapsed):,}.{where}", *lines]))


def lapsed_rows(verdicts: Verdicts) -> list[list[str | None]]:
    return [[each.key, each.verdict, each.label, reason] for each, reason in verdicts.lapsed()]


def _class_changes(verdicts: Verdicts) -> list[str]:
    names = {name: verdicts.class_map.name_of(name) for name in verdicts.source.classes}
    changes = [
        f"{old!r} → {new!r}" if new else f"{old!r} dropped" for old, new in names.items() if old != new
    ]
    from_source = set(map(verdicts.class_map.number_of, names))
    return changes + [f"{name!r} added" for n, name in enumerate(verdicts.classes) if n not in from_source]
