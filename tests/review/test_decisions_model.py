"""Decisions, undoing, changed files, class maps and new runs in any order, against what the person meant.

The model knows each file by an identity that rcal never sees.
"""

import itertools
import shutil
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rcal_dist.data.class_map import ClassChange
from rcal_dist.data.dataset import SKIPPED, write_dataset
from rcal_dist.data.decisions.store import Store
from rcal_dist.data.decisions.verdicts import DROPPED, UNDECIDED, Verdicts
from rcal_dist.ingest.corrections import apply_class_map, apply_decisions

FOLDERS = "a", "b", "c"
CHOICE = st.integers(0, 11)


@dataclass(eq=False)
class File:
    picture: int
    folder: str
    name: str

    @property
    def key(self):
        return f"{self.folder}/{self.name}"


@dataclass
class Step:
    file: File | None = None
    folder: str = ""  # Where the file was.
    label: str | None = None
    merge: tuple[str, str] | None = None
    action: int = 0


class Review(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.numbers = Path(tempfile.mkdtemp()), itertools.count(100)
        self.anchors = [
            File(90 + n, folder, "anchor") for n, folder in enumerate(FOLDERS)
        ]  # No folder empties.
        self.files = [File(1 + n % 4, FOLDERS[n % 3], f"{n}.jpg") for n in range(6)]
        self.steps, self.table, self.unsure = [], {}, set()
        self.store, self.source = Store(None), None

    def teardown(self):
        self.store.close()
        shutil.rmtree(self.root)

    def meaning(self, name):
        for step in self.steps:
            name = step.merge[1] if step.merge and step.merge[0] == name else name
        return self.table.get(name, name)

    def latest(self):
        return {step.file: step for step in self.steps if step.file}

    def verdicts(self):
        if not self.source:
            self.rows = sorted(
                [*self.files, *self.anchors], key=lambda file: hash((file.picture, len(self.files))) % 7
            )
            count = len(self.rows)
            columns = {
                "shard": [0] * count,
                "offset": range(count),
                "size": [1] * count,
                "truth": [-1] * count,
            }
            columns |= {"key": [file.key for file in self.rows], "hash": [file.picture for file in self.rows]}
            table = pa.table(columns | {"label": [FOLDERS.index(file.folder) for file in self.rows]})
            folder = self.root / str(next(self.numbers))
            self.source = write_dataset(folder, table, SKIPPED.empty_table(), list(FOLDERS), ["x.tar"], "")
        return Verdicts(self.source, self.store, self.table)

    def touch(self, choice):
        """Once two copies of a picture have both changed, nobody can tell from the files which is which."""
        file, self.source = self.files[choice % len(self.files)], None
        self.changed = getattr(self, "changed", set()) | {file}
        if sum(each.picture == file.picture for each in self.changed) > 1 and self.has_had_copies(
            file.picture
        ):
            self.unsure.add(file.picture)
        return file

    def has_had_copies(self, picture):
        return sum(file.picture == picture for file in {*self.files, *self.changed}) > 1

    @precondition(lambda self: self.files)
    @rule(choice=CHOICE, verdict=st.sampled_from(["keep", "drop", "drop", 0, 1, 2]))
    def decide(self, choice, verdict):
        file, verdicts = self.files[choice % len(self.files)], self.verdicts()
        if not self.meaning(file.folder):
            return
        name = {"keep": self.meaning(file.folder), "drop": None}.get(verdict, ...)
        name = verdicts.classes[verdict % len(verdicts.classes)] if name is ... else name
        with self.store.transaction():
            label = verdicts.classes.index(name) if name else DROPPED
            action = verdicts.add(np.array([self.rows.index(file)]), np.array([label]))
        self.steps.append(
            Step(file, file.folder, file.folder if name == self.meaning(file.folder) else name, action=action)
        )

    @precondition(lambda self: self.steps)
    @rule()
    def undo(self):
        with self.store.transaction():
            assert self.store.undo(self.steps.pop().action)

    @precondition(lambda self: self.files)
    @rule(choice=CHOICE)
    def rename(self, choice):
        self.touch(choice).name = f"{next(self.numbers)}.jpg"

    @precondition(lambda self: self.files)
    @rule(choice=CHOICE, folder=st.sampled_from(FOLDERS))
    def move(self, choice, folder):
        self.touch(choice).folder = folder

    @precondition(lambda self: self.files)
    @rule(choice=CHOICE, folder=st.sampled_from(FOLDERS))
    def copy(self, choice, folder):
        self.files.append(
            File(self.files[choice % len(self.files)].picture, folder, f"{next(self.numbers)}.jpg")
        )
        self.touch(len(self.files) - 1)

    @precondition(lambda self: self.files)
    @rule(choice=CHOICE, reuse_name=st.booleans())
    def delete(self, choice, reuse_name):
        self.files.remove(file := self.touch(choice))
        if reuse_name:
            self.files.append(File(next(self.numbers), file.folder, file.name))

    @precondition(lambda self: not self.table and not any(step.merge for step in self.steps))
    @rule(
        old=st.sampled_from(FOLDERS), new=st.sampled_from([*FOLDERS, "renamed", None]), in_page=st.booleans()
    )
    def change_class(self, old, new, in_page):
        if in_page and new not in (old, None):
            with self.store.transaction():
                self.steps.append(
                    Step(merge=(old, new), action=self.store.change_class(ClassChange(old, new)))
                )
        else:
            self.table = {old: new}

    @rule()
    def make_another_run(self):
        with closing(self.store) as first:
            self.store = Store(None)
            for _ in range(2):  # As when the command is repeated.
                with self.store.transaction():
                    self.store.take_from(first)

    def expected(self, step):
        """A class, None for a drop, or `...` if the decision has lapsed."""
        file = step.file
        now, wanted = self.meaning(file.folder), step.label and self.meaning(step.label)
        if file not in self.files or (self.meaning(step.folder) != now and not (wanted and wanted == now)):
            return ...
        return ... if step.label == step.folder and not wanted else wanted

    @invariant()
    def no_decision_is_lost_in_silence_or_lands_on_another_image(self):
        verdicts, latest = self.verdicts(), self.latest()
        names = dict(enumerate(verdicts.classes)) | {DROPPED: None, UNDECIDED: ...}
        found = {file: names[label] for file, label in zip(self.rows, verdicts.decided, strict=True)}
        wanted = {file: self.expected(step) for file, step in latest.items()}
        for file in self.rows:
            if file.picture in self.unsure:
                assert found[file] is ... or any(each.picture == file.picture for each in latest)
            else:
                assert found[file] == wanted.get(file, ...), file
        lapsed = {each.decision.action for each in verdicts.lapsed()}
        for file, step in latest.items():
            if file.picture in self.unsure:
                continue
            assert (step.action in lapsed) == (wanted[file] is ...), step
        assert len(lapsed) + np.count_nonzero(verdicts.decided != UNDECIDED) == len(self.store.current())

    @rule()
    def train(self):
        verdicts = self.verdicts()
        mapped = apply_class_map(self.source, verdicts.class_map, self.root / "mapped", verdicts.decided >= 0)
        train = apply_decisions(mapped, verdicts, self.store.shown(), self.root / "reviewed")
        found = {
            row["key"]: (train.classes[row["label"]], row["verified"]) for row in train.table().to_pylist()
        }
        applying = [
            step
            for step in self.steps
            if self.latest().get(step.file) is step and self.expected(step) is not ...
        ]
        winners = {step.file.picture: step for step in applying if self.expected(step)}
        for file in [file for file in self.rows if file.picture not in self.unsure]:
            if step := winners.get(file.picture):
                assert found.get(file.key) == ((self.expected(step), True) if step.file is file else None)
            else:
                stays = self.meaning(file.folder) and file not in [step.file for step in applying]
                assert found.get(file.key) == ((self.meaning(file.folder), False) if stays else None)


TestReview = Review.TestCase
TestReview.settings = settings(max_examples=60, stateful_step_count=20)
