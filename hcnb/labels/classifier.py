"""The audit of a classifier, from its predictions and the true labels of a few items."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcnb.certificate import percent, rounded
from hcnb.labels import sentences, weights
from hcnb.labels.audit import Audit, SequentialAudit
from hcnb.labels.classes import Classes, is_blank, is_cannot_label
from hcnb.labels.items import pack, plain
from hcnb.labels.ledger import AUDIT_FORMAT, CANNOT_LABEL, Answer, Ledger, RefusedItems, shown
from hcnb.labels.predictions import (
    checked_groups,
    number_of_positive,
    read_other_predictions,
    read_predictions,
)
from hcnb.labels.requirements import read_requirements
from hcnb.plumbing.checks import brief
from hcnb.plumbing.files import Location
from hcnb.plumbing.groups import as_one_table

# A batch of version 1 may come back in parts. We take it to be at most this many times a part.
_LARGEST_OLD_BATCH = 10


@dataclass(frozen=True, repr=False)
class OtherModelBound:
    """Bounds on another model's error, which hold whenever the audit's own bounds do."""

    upper: float
    lower: float
    unlabelled: list[Any]  #: The ids where the two models disagree, and that have no answer yet.
    _sentence: str = field(repr=False)

    def __repr__(self) -> str:
        return self._sentence


class ClassifierAudit(SequentialAudit):
    """Certify a frozen classifier on a pool of items, from the true labels of a few of them.

    Have the items that `next` gives labelled, `add` the labels, and stop whenever you like.

    Parameters
    ----------
    predictions : array of shape (N,)
        Each item's predicted class, as a text or a number.
    confidence : array of shape (N,)
        Higher where the prediction is more likely right. The bounds hold for any such ranking.
    ids : N distinct integers or strings, optional
        They default to 0 to N - 1. A Series with any other index needs them.
    require : texts
        What to certify or refute: "error<=0.05", "precision>=0.8", "recall>=0.7", "f1>=0.75" or
        "fpr<=0.01", with targets of your own. "fpr" is the false-positive rate.
    positive : class, optional
        The class that precision, recall, F1 and the false-positive rate are about.
    groups : array of shape (N,), optional
        Each item's group, such as its country. Every requirement must then hold in every group.
    known : mapping or Series, optional
        The labels, by id, that you had beforehand. They are counted exactly.
    classes : list, optional
        Classes that the model never predicts. Any other such label is refused as a slip.
    delta : float
        The probability that a "certified" verdict is wrong; likewise a "refuted" one.
    seed : int, optional
        Fresh unless given. A model that was changed after an audit needs a new one.
    path : path, optional
        A file that keeps every batch and label. The same call goes on from it, and so does `open`.

    Examples
    --------
    >>> audit = ClassifierAudit(["cat", "dog"] * 500, np.ones(1000), require="error<=0.05", seed=0)
    >>> audit.add({item: "dog" if item % 2 else "cat" for item in audit.next(100)})
    >>> audit.verdict
    'certified'
    """

    def __init__(
        self,
        predictions: ArrayLike,
        confidence: ArrayLike,
        ids: Iterable[int | str] | None = None,
        *,
        require: str | Iterable[str] = (),
        positive: Any = None,
        groups: ArrayLike | None = None,
        known: Mapping[Any, Any] | pd.Series | None = None,
        classes: Iterable[Any] = (),
        delta: float = 0.05,
        seed: int | None = None,
        path: Location | None = None,
        _source: dict[str, Any] | None = None,  # the file that `hcnb audit start` read
    ) -> None:
        targets = read_requirements(require)
        class_metrics = targets.keys() - {"error"}
        if class_metrics and positive is None:
            raise ValueError(
                f"{min(class_metrics)} is about one class against the others: name it with "
                "positive= (--positive on the command line)"
            )
        columns = {"predictions": predictions, "groups": as_one_table(groups)}
        scores, predictions, groups = self._start_ledger(ids, confidence, **columns)
        ledger = self._ledger
        codes, predicted = read_predictions("predictions", predictions)
        if len(codes) != len(scores):
            raise ValueError(
                f"there are {len(codes):,} predictions and {len(scores):,} confidences"
            )
        names = Classes()
        codes = np.array([names.add(name) for name in predicted])[codes]
        names.declare(classes)
        positive_number = number_of_positive(positive, names)
        ledger.set_classes(names.names)
        if known is not None:
            pairs = ledger.read_by_id("known", known, "labels")
            ledger.add(self._read_labels("known", pairs, names))

        stored_groups, members = checked_groups(groups, len(codes))
        is_known = self._known_mask()
        is_flagged = codes == positive_number
        item_weights = weights.for_requirements(scores, is_flagged, members, is_known, targets)
        self._fix_settings(targets, delta, seed, is_known, item_weights, codes)
        ledger.settings["model"] = {
            "predictions": pack(codes),
            "positive": positive_number,
            "groups": stored_groups,
            "source": _source,
        }
        if path is not None and not ledger.create_file(path):
            self._go_on_from(path, has_seed=seed is not None)

    @classmethod
    def open(cls, path: Location) -> Self:
        """Go on with the audit in that file. Every batch and label is saved there at once."""
        ledger = Ledger.open(path, AUDIT_FORMAT)
        if ledger.settings["model"] is None:
            raise ValueError(f"{path} was started in Python and has no predictions: use hcnb.load")
        return cls._from_ledger(ledger)

    def _go_on_from(self, path: Location, has_seed: bool) -> None:
        """Become the audit in that file, if the same call made it."""
        saved = self.open(path)
        ours = self._identity()
        theirs = saved._identity()
        if not has_seed:
            del ours["seed"]
        for aspect in ours:
            if ours[aspect] != theirs[aspect]:
                raise ValueError(
                    f"{Path(path)} holds an audit that differs from this one in its {aspect}: "
                    "choose a new name, or go on with it through ClassifierAudit.open"
                )
        # After a known label is corrected, the same call still has the old one, and must work.
        corrected = saved._ledger.corrected()
        new = self._ledger
        known = {at: new.answers[at] for at in new.labelled() if at not in corrected}
        saved.add(new.by_id(known), classes=new.classes)
        vars(self).clear()  # all that was cached is about the new ledger
        self._ledger = saved._ledger

    def _identity(self) -> dict[str, Any]:
        setup = self._setup
        groups = setup.model["groups"]
        return {
            "ids or their order": self._ledger.items.digest,
            "predictions": setup.predictions_digest,
            "requirements": setup.targets,
            "positive class": setup.positive,
            "groups": (groups["names"], groups["of"]) if groups else None,
            "known items": setup.known,
            "delta": setup.delta,
            "seed": setup.seed,
        }

    # Labels

    def add(
        self,
        labels: Mapping[Any, Any] | pd.Series,
        correct: bool = False,
        *,
        unasked: bool = False,
        classes: Iterable[Any] = (),
    ) -> None:
        """Take true labels by id, in any order. A batch with any fault is refused whole.

        Parameters
        ----------
        labels : mapping or Series
            Classes as the predictions spell them. "cannot-label" is the same as `skip`. An item
            whose label is None, NaN or empty is still pending.
        correct : bool
            True lets a label replace an earlier one. The change is logged.
        unasked : bool
            True accepts labels for items that were never handed out.
        classes : list
            More classes that the model never predicts.
        """
        ledger = self._ledger
        with ledger.editing():
            names = Classes(ledger.classes)
            names.declare(classes)
            pairs = ledger.read_by_id("labels", labels, "labels")
            batch = self._read_labels("labels", pairs, names)
            if not unasked:
                self._check_asked(batch, listed=[position for position, _ in pairs])
            ledger.add(batch, correct)
            ledger.set_classes(names.names)

    def _check_asked(self, batch: Iterable[int], listed: list[int]) -> None:
        if self._ledger.settings.get("began_in_version") == 1:
            # That version kept no record of its batches, but they came from the start of the order.
            steps = len(self._ledger.answers) + _LARGEST_OLD_BATCH * len(listed)
            start = set(self._setup.unanswered(steps))
            batch = [position for position in batch if position not in start]
        self._ledger.check_asked(batch, listed)

    def _read_labels(
        self, source: str, pairs: list[tuple[int, Any]], names: Classes
    ) -> dict[int, Answer]:
        answers: list[tuple[int, Answer]] = []
        unknown: dict[int, Any] = {}
        for position, label in pairs:
            name = names.name_of(label)
            if name is not None:
                answers.append((position, str(name)))
            elif is_cannot_label(label):
                answers.append((position, None))
            elif not is_blank(plain(label)):
                unknown[position] = plain(label)
        if unknown:
            position, label = next(iter(unknown.items()))
            raise RefusedItems(
                f"the label {shown(label)} is not exactly one of the classes "
                f"{brief(repr(names.names))}. Correct it for the id {self._ledger.name(position)}, "
                f"write {CANNOT_LABEL}, or pass classes= (--class on the command line) for a class "
                "that the model never predicts",
                self._ledger.ids(list(unknown)),
            )
        return self._ledger.merged(source, answers)

    @property
    def answers(self) -> dict[Any, Any]:
        """Each label by id, known ones included. It is None where an item cannot be labelled."""
        self._ledger.refresh()
        names = Classes(self._ledger.classes)
        labels = {
            position: names.name_of(answer)
            for position, answer in self._ledger.answers.items()
            if answer is None or isinstance(answer, str)  # an old file may hold bare losses
        }
        return self._ledger.by_id(labels)

    # Bounds

    def table(self) -> pd.DataFrame:
        """A row for each requirement in each group: its estimate, bounds, target and verdict.

        `.attrs["guarantee"]` says what holds together, and with what probability.
        """
        findings = self._now()
        table = pd.DataFrame([row.as_dict() for row in findings.rows])
        table.attrs["guarantee"] = sentences.guarantee(findings)
        return table

    def bound_for(self, other_predictions: Any) -> OtherModelBound:
        """Bound another model's error on the same items, from the same labels.

        The bounds hold for any number of models at once, even for one trained on these labels.

        Parameters
        ----------
        other_predictions : mapping, Series or array of shape (N,)
            The other model's class for every item: by id, or in the order of `predictions`.

        Returns
        -------
        OtherModelBound
            With `.upper`, `.lower`, and `.unlabelled`: the ids whose labels would tighten them.
            Those count as handed out.
        """
        setup = self._setup
        ledger = self._ledger
        other = read_other_predictions(other_predictions, ledger)
        differs = other != setup.predictions
        disputed = np.flatnonzero(differs)
        with ledger.editing():
            overall = self._now().overall
            is_answered = np.isin(disputed, list(ledger.answers))
            unlabelled = ledger.hand_out(disputed[~is_answered].tolist())

        names = Classes(ledger.classes)
        labelled = [at for at, answer in ledger.answers.items() if isinstance(answer, str)]
        truth = [names.number_of(ledger.answers[at]) for at in labelled]
        its_errors = np.count_nonzero(other[labelled] != truth)
        our_errors = np.count_nonzero(setup.predictions[labelled] != truth)
        difference = its_errors - our_errors
        # A disagreement without a label may go either way.
        undecided = len(disputed) - np.count_nonzero(differs[labelled])
        size = len(other)
        upper = overall.upper + (difference + undecided) / size
        lower = overall.lower + (difference - undecided) / size
        # Neither bound goes beyond what the labels themselves settle.
        least = its_errors / size
        most = (its_errors + size - len(labelled)) / size
        lower, upper = np.clip([lower, upper], least, most).tolist()
        sentence = (
            f"With probability at least {percent(setup.delta)}% over the audit's "
            f"random order, the other model's error on these {size:,} items is at most "
            f"{rounded(upper)}. With the same probability, it is at least "
            f"{rounded(lower, ROUND_FLOOR)}. The two models disagree on "
            f"{sentences.counted(len(disputed), 'item')}, with {len(unlabelled):,} still to label."
        )
        return OtherModelBound(upper, lower, unlabelled, sentence)


def audit_of(ledger: Ledger) -> SequentialAudit:
    """The audit that a stored ledger holds. Only a classifier's audit has predictions."""
    kind = Audit if ledger.settings["model"] is None else ClassifierAudit
    return kind._from_ledger(ledger)
