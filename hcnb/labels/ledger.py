"""The ledger: which items exist, which were handed out, each answer and each correction.

Every audit and pool keeps its labels here and nowhere else. A ledger may live in a file that
several people share. Each change is then made under a lock, on the file's latest content.
"""

import copy
import errno
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd
from filelock import FileLock

from hcnb.labels.items import Id, Items, plain
from hcnb.labels.migrations import migrated
from hcnb.plumbing.checks import brief
from hcnb.plumbing.files import (
    Location,
    check_replaceable,
    dump_document,
    parse_document,
    write_document,
)
from hcnb.plumbing.matching import index_of, may_number_rows

AUDIT_FORMAT = "hcnb-audit"
POOL_FORMAT = "hcnb-labels"
VERSION = 3  # the newest of both
CANNOT_LABEL = "cannot-label"
Answer = str | int | float | None  # None says that the item cannot be labelled
_STAMP_BYTES = 100


class RefusedItems(ValueError):
    """The message is about the first of `ids`. The others have the same fault."""

    def __init__(self, message: str, ids: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)


def shown(value: Any) -> str:
    """Spell an id or an answer for a message."""
    if isinstance(value, float):
        return f"{value:g}"
    return brief(repr(value))


@dataclass(eq=False, repr=False)
class Ledger:
    """An item goes by its position here. Users know it by its id, so messages give that."""

    kind: str  # the file's format
    items: Items
    settings: dict[str, Any] = field(default_factory=dict)  # fixed once the ledger is saved
    classes: list[Any] = field(default_factory=list)
    # In the order handed out. Keeping their ids here saves a search of millions for each batch.
    asked: dict[int, Id] = field(default_factory=dict)
    answers: dict[int, Answer] = field(default_factory=dict)
    corrections: list[dict[str, Any]] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)  # a pool's plans and audits
    file: Path | None = None
    copied_from: Path | None = None  # if set, new answers are refused, since none would be saved
    revision: int = 0  # rises whenever the answers may have changed
    is_saved: bool = False
    _stamp: bytes = b""  # tells whether someone else has written the file since we did

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has no file, so that labels which are tried on it never reach the real one."""
        twin = type(self)(**copy.deepcopy(vars(self), memo))
        twin.file = None
        return twin

    # Ids and positions

    def find(self, ids: Iterable[Any]) -> list[int]:
        """The position of each id, or -1 for one that no item has."""
        names = [plain(name) if isinstance(name, Hashable) else None for name in ids]
        found: dict[Any, int] = {name: position for position, name in self.asked.items()}
        others = [name for name in names if name not in found]
        found.update(zip(others, self.items.find(others), strict=True))
        return [found[name] for name in names]

    def positions(self, source: str, ids: Iterable[Any]) -> list[int]:
        """Like `find`, but refuse an unknown id. Messages call the argument `source`."""
        ids = list(ids)
        positions = self.find(ids)
        unknown = [plain(name) for name, at in zip(ids, positions, strict=True) if at < 0]
        if unknown:
            raise RefusedItems(
                f"{source} has the unknown id {shown(unknown[0])}: ids are like {self.name(0)}",
                unknown,
            )
        return positions

    def ids(self, positions: Sequence[int]) -> list[Id]:
        others = [position for position in positions if position not in self.asked]
        found = dict(zip(others, self.items.ids_at(others), strict=True))
        return [self.asked[at] if at in self.asked else found[at] for at in positions]

    def by_id(self, by_position: Mapping[int, Any]) -> dict[Id, Any]:
        return dict(zip(self.ids(list(by_position)), by_position.values(), strict=True))

    def name(self, position: int) -> str:
        """The item's id, for a message."""
        return shown(self.ids([position])[0])

    def rename(self, items: Items) -> None:
        """Give ids to items that only had numbers."""
        self.items = items
        self.asked = dict(zip(self.asked, items.ids_at(list(self.asked)), strict=True))
        self.is_saved = False

    def read_by_id(
        self, source: str, given: Any, what: str, locate: Callable[..., list[int]] = positions
    ) -> list[tuple[int, Any]]:
        """Return a position and a value for each entry of a user's mapping or Series.

        Messages call the argument `source`, and its values `what`. A pool reads its keys in its own
        way, and passes a `locate` that stands in for `positions`.
        """
        if not isinstance(given, Mapping | pd.Series):
            raise ValueError(f"{source} is a {type(given).__name__}: it must map ids to {what}")
        pairs = list(given.items())
        positions = locate(self, source, [name for name, _ in pairs])
        index = index_of(given)
        if (
            index is not None
            and may_number_rows(index)
            and not self._were_asked_for(positions, index)
        ):
            raise ValueError(
                f"the index of {source} may hold ids, or may only number the rows of a table. If "
                f"it holds the ids, pass {source}.to_dict(). If they are in a column, pass "
                f'table.set_index("id").{"label" if what == "labels" else "loss"}'
            )
        return [(at, value) for at, (_, value) in zip(positions, pairs, strict=True)]

    def _were_asked_for(self, positions: list[int], index: pd.Index) -> bool:
        """Whether these numbers can only be ids, as in `table.label.loc[audit.next(100)]`."""
        is_whole_table = self.items.are_numbered and len(index) == self.items.size
        if index.empty or (is_whole_table and len(self.asked) < self.items.size):
            return True
        if not all(at in self.asked or at in self.answers for at in positions):
            return False
        if index.max() >= len(self.asked):  # no sheet of the items asked for has that many rows
            return True
        listed = set(positions)
        return positions == [at for at in self.asked if at in listed]

    # Questions and answers

    def hand_out(self, positions: Sequence[int]) -> list[Id]:
        ids = self.ids(positions)
        if not self.asked.keys() >= set(positions):
            self.asked.update(zip(positions, ids, strict=True))
            self.is_saved = False
        return ids

    def check_asked(self, labelled: Iterable[int], listed: Iterable[int]) -> None:
        """Refuse a label for an item that nobody asked about, since its id is probably wrong.

        The check is waived if no item was ever handed out, or if the batch has `listed` every item
        that still lacks an answer.
        """
        if not self.asked or len(self.answers.keys() | listed) == self.items.size:
            return
        unasked = [at for at in labelled if at not in self.asked and at not in self.answers]
        if unasked:
            raise RefusedItems(
                f"the id {self.name(unasked[0])} was never handed out. Its label may be about "
                "another item, as when a tool numbers its own tasks or a spreadsheet cuts long "
                "numbers. If the ids are right, pass unasked=True (--unasked on the command line)",
                self.ids(unasked),
            )

    def merged(self, source: str, pairs: Iterable[tuple[int, Answer]]) -> dict[int, Answer]:
        """Gather the pairs into a batch. An item may be repeated only if its answers agree."""
        batch: dict[int, Answer] = {}
        for position, answer in pairs:
            if batch.setdefault(position, answer) != answer:
                raise RefusedItems(
                    f"{source} repeats the id {self.name(position)}, with different answers",
                    self.ids([position]),
                )
        return batch

    def labelled(self) -> list[int]:
        """The items that have a label or a loss."""
        return [position for position, answer in self.answers.items() if answer is not None]

    def corrected(self) -> set[int]:
        """The items whose label was ever corrected or withdrawn."""
        return {correction["position"] for correction in self.corrections}

    def contradictions(self, batch: Mapping[int, Answer]) -> list[int]:
        """The items for which the batch contradicts an earlier answer.

        A label does not contradict "cannot be labelled", unless that answer withdrew a label.
        Without this exception, adding an old batch again would undo the withdrawal.
        """
        corrected = self.corrected()
        return [
            position
            for position, answer in batch.items()
            if self.answers.get(position, answer) != answer
            and (self.answers[position] is not None or position in corrected)
        ]

    def add(self, batch: Mapping[int, Answer], correct: bool = False) -> None:
        """Take the whole batch, or none of it."""
        if self.copied_from:
            raise ValueError(
                f"hcnb.load gave a copy, so no label would be saved in {self.copied_from}. To go "
                "on with that audit, use hcnb.ClassifierAudit.open(path). "
                "For a copy to try things on, use hcnb.load(audit.to_json())"
            )
        changed = self.contradictions(batch)
        if changed and not correct:
            raise self.refusal(batch, changed)
        for position, name in zip(changed, self.ids(changed), strict=True):
            change = {"before": self.answers[position], "after": batch[position]}
            self.corrections.append({"position": position, "id": name} | change)
        has_news = not batch.items() <= self.answers.items()
        if has_news:
            self.answers.update(batch)
            self.revision += 1
            self.is_saved = False

    def refusal(self, batch: Mapping[int, Answer], changed: list[int]) -> RefusedItems:
        """The error for a batch that contradicts the earlier answers of the `changed` items."""
        answer = batch[changed[0]]
        earlier = self.answers[changed[0]]
        if earlier is None:
            state = "had its label withdrawn"
        elif isinstance(earlier, float):
            state = f"already has the loss {shown(earlier)}"
        else:
            state = f"already has another label, {shown(earlier)}"
        now = CANNOT_LABEL if answer is None else shown(answer)
        return RefusedItems(
            f"the id {self.name(changed[0])} {state}, and is now given {now}. To change it on "
            "purpose, pass correct=True (--correct on the command line)",
            self.ids(changed),
        )

    def set_classes(self, classes: list[Any]) -> None:
        if classes != self.classes:
            self.classes = classes
            self.is_saved = False

    def run_towards(self, goal: dict[str, Any]) -> dict[str, Any] | None:
        """A pool's file has one run for each goal that it was ever opened with."""
        return next((run for run in self.runs if run["goal"] == goal), None)

    def store_run(self, run: dict[str, Any]) -> None:
        """Add the run, in place of any other towards the same goal."""
        earlier = self.run_towards(run["goal"])
        if earlier is None:
            self.runs.append(run)
        else:
            self.runs[self.runs.index(earlier)] = run
        self.is_saved = False

    # The file

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> Self:
        content = migrated(content)
        return cls(
            kind=content["format"],
            items=Items.from_blocks(content["points"], content["ids"]),
            settings=content["settings"],
            classes=content["classes"],
            asked=dict(content["asked"]),
            answers=dict(content["answers"]),
            corrections=content["corrections"],
            runs=content["runs"],
        )

    @property
    def _version(self) -> int:
        """It is 2 unless the ledger has a field of version 3, so earlier releases can open it."""
        model = self.settings.get("model") or {}
        has_named_model = "file" in (model.get("source") or {})
        return VERSION if has_named_model or self.settings.get("rescued") else 2

    def _content(self) -> dict[str, Any]:
        return {
            "points": self.items.size,
            "ids": self.items.blocks,
            "settings": self.settings,
            "classes": self.classes,
            "asked": list(self.asked.items()),
            "answers": list(self.answers.items()),
            "corrections": self.corrections,
            "runs": self.runs,
        }

    @classmethod
    def open(cls, path: Location, kind: str) -> Self:
        """Read the ledger in that file. Every later change is saved there."""
        file = _absolute(path)
        stamp = _stamp_of(file)  # first, so that a write during our reading is noticed later
        ledger = cls.from_content(parse_document(file, {kind: VERSION}))
        ledger.file = file
        ledger._stamp = stamp
        ledger.is_saved = True
        return ledger

    def create_file(self, path: Location) -> bool:
        """Save the ledger there from now on. Return False instead if the file has any content."""
        file = _absolute(path)
        if _stamp_of(file):  # without the lock first, which a reader may have no right to take
            return False
        with _lock(file):
            if _stamp_of(file):
                return False
            self.file = file
            self._save(file)
        return True

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Changes inside this block are in the file when the block ends."""
        if self.file is None:
            yield
            return
        with _lock(self.file):
            self.refresh()
            yield
            if not self.is_saved:
                self._save(self.file)

    def refresh(self) -> None:
        """Take in what others have written."""
        if self.file is None:
            return
        stamp = _stamp_of(self.file)
        if not stamp:  # the file was deleted, and the next change brings it back
            self.is_saved = False
        if stamp in (b"", self._stamp):
            return
        saved = self.open(self.file, self.kind)
        if not self.is_about_the_same(saved):
            raise ValueError(f"{self.file} now holds something else: it was replaced after opening")
        # A failed save, as on a full disk, leaves answers that only we have.
        unsaved = {at: answer for at, answer in self.answers.items() if at not in saved.answers}
        self.answers = saved.answers | unsaved
        self.is_saved = not unsaved
        self.classes = list(dict.fromkeys([*saved.classes, *self.classes]))
        self.asked = saved.asked
        self.corrections = saved.corrections
        self.runs = saved.runs
        self._stamp = saved._stamp
        self.revision += 1

    def is_about_the_same(self, other: "Ledger") -> bool:
        return self.settings == other.settings and self.items.are_same(other.items)

    def _save(self, file: Path) -> None:
        self._write(file)
        self._stamp = _stamp_of(file)
        self.is_saved = True

    def _write(self, file: Path) -> None:
        # Replacing a file needs only the right to write its folder, so we ask for the file's too.
        if file.exists() and not os.access(file, os.W_OK):
            raise PermissionError(errno.EACCES, f"cannot write {file}: it is read-only for you")
        write_document(self.kind, self._version, self._content(), file, is_locked=True)

    def to_json(self) -> str:
        return dump_document(self.kind, self._version, self._content(), None)

    def save_copy(self, path: Location) -> None:
        """Write the ledger there once. A file is replaced only if nothing in it is lost."""
        file = _absolute(path)
        with _lock(file):
            check_replaceable(file, "copy of this audit", lambda: self._take_over_from(file))
            self._write(file)

    def _take_over_from(self, file: Path) -> bool:
        """Returns whether the file is an earlier state of this ledger."""
        try:
            saved = self.open(file, self.kind)
        except ValueError:
            return False
        if not self.is_about_the_same(saved):
            return False
        if not self._has_all_of(saved):
            raise ValueError(f"{file} has labels that this audit lacks: open it, and go on")
        self.asked = saved.asked | self.asked
        self.classes = list(dict.fromkeys([*self.classes, *saved.classes]))
        return True

    def _has_all_of(self, older: "Ledger") -> bool:
        """Whether we hold every answer of the `older` ledger, or a later correction of it."""
        count = len(older.corrections)
        if self.corrections[:count] != older.corrections:
            return False
        as_it_was = dict(self.answers)
        for correction in reversed(self.corrections[count:]):
            as_it_was[correction["position"]] = correction["before"]
        return all(
            position in as_it_was and answer in (None, as_it_was[position])
            for position, answer in older.answers.items()
        )


def _absolute(path: Location) -> Path:
    """A later change of the working folder must not move the ledger."""
    return Path(path).expanduser().absolute()


def _stamp_of(file: Path) -> bytes:
    """The end of the file, which holds its checksum. An empty or missing file gives no bytes."""
    if not file.is_file():
        return b""
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, size - _STAMP_BYTES))
        return stream.read()


def _lock(file: Path) -> FileLock:
    """Everyone who reaches the file takes the same lock, through any link and as any user."""
    target = Path(os.path.realpath(file))
    return FileLock(target.with_name(f".{target.name}.hcnb-lock"), mode=0o666)
