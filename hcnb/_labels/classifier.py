"""The audit of a classifier, from its predictions and the true labels of a few items."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcnb._bounds.certificate import percent, rounded
from hcnb._bounds.holdout import read_groups
from hcnb._checks import brief, check_same_order, index_of, refuse, warn_caller
from hcnb._files import Location, array_digest
from hcnb._labels import weights
from hcnb._labels.audit import Audit, Findings, counted, warn_of_unused_index
from hcnb._labels.classes import (
    Classes,
    class_name,
    is_blank,
    is_cannot_label,
    read_predictions,
    spelling,
)
from hcnb._labels.items import is_default, pack, plain, unpack
from hcnb._labels.ledger import AUDIT_FORMAT, CANNOT_LABEL, Answer, Ledger, RefusedItems, shown
from hcnb._labels.order import indices_by_part
from hcnb._labels.requirements import ROW_TYPES, SIGNS, Group, Row, read_requirements

MAX_GROUPS = 1000
_MAX_ROWS_SHOWN = 30
_LARGEST_OLD_BATCH = 10  # times the part of it that comes back in one call


@dataclass(frozen=True, repr=False)
class OtherModelBound:
    """Bounds on another model's error, which hold whenever the audit's own bounds do."""

    upper: float
    lower: float
    unlabelled: list[Any]  # the ids where the two models disagree, and that have no answer yet
    _sentence: str = field(repr=False)

    def __repr__(self) -> str:
        return self._sentence


class ClassifierAudit(Audit):
    """Certify a frozen classifier on a pool of items, from the true labels of a few of them.

    Have the items that `next` gives labelled, `add` the labels, and stop whenever you like.

    Parameters
    ----------
    predictions : array of shape (N,)
        Each item's predicted class, as a text or a number.
    confidence : array of shape (N,)
        Higher where the prediction is more likely right. The bounds hold for any such ranking.
    ids : N distinct integers or strings, optional
        They default to 0 to N - 1.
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
        if positive is None and targets.keys() - {"error"}:
            raise ValueError(
                f"{min(targets.keys() - {'error'})} is about one class against the others: name "
                "it with positive= (--positive on the command line)"
            )
        scores = self._start_ledger(confidence, ids)
        self._check_alignment(predictions, confidence, ids, groups)
        codes, predicted = read_predictions("predictions", predictions)
        if len(codes) != len(scores):
            raise ValueError(
                f"there are {len(codes):,} predictions and {len(scores):,} confidences"
            )
        names = Classes()
        codes = np.array([names.add(name) for name in predicted])[codes]
        names.declare(classes)
        positive_number = _positive_number(positive, names)
        self._ledger.classes = names.names
        if known is not None:
            pairs = self._ledger.read_by_id("known", known, "labels")
            self._ledger.add(self._read_labels("known", pairs, names))

        stored_groups = _checked_groups(groups, len(codes))
        members = [np.arange(len(codes))]
        if stored_groups:
            members = indices_by_part(unpack(stored_groups["of"]), len(stored_groups["names"]))
        is_known = self._known_mask()
        is_flagged = codes == positive_number
        item_weights = weights.for_requirements(scores, is_flagged, members, is_known, targets)
        self._fix_settings(targets, delta, seed, is_known, item_weights, codes)
        self._settings["model"] = {
            "predictions": pack(codes),
            "positive": positive_number,
            "groups": stored_groups,
            "source": _source,
        }
        if path is not None and not self._ledger.create_file(path):
            self._go_on_from(path, has_seed=seed is not None)

    def _check_alignment(self, predictions: Any, confidence: Any, ids: Any, groups: Any) -> None:
        """The arguments are matched by position. Refuse a pandas index that contradicts that."""
        check_same_order(predictions=predictions, confidence=confidence)
        check_same_order(predictions=predictions, ids=ids)
        check_same_order(predictions=predictions, groups=groups)
        if ids is None and index_of(confidence) is None:
            warn_of_unused_index("predictions", predictions)
        for name, values in ("predictions", predictions), ("groups", groups):
            index = index_of(values)
            if index is None or index.equals(index_of(ids)):
                continue
            if self._ledger.items.are_reordered_in(index):
                raise ValueError(
                    f"{name} is indexed by the ids, but in another order: pass {name}.loc[ids]"
                )

    @classmethod
    def open(cls, path: Location) -> Self:
        """Go on with the audit in that file. Every batch and label is saved there at once."""
        ledger = Ledger.open(path, AUDIT_FORMAT)
        if ledger.settings["model"] is None:
            raise ValueError(f"{path} was started in Python and has no predictions: use hcnb.load")
        return cls._from_ledger(ledger)

    def _go_on_from(self, path: Location, has_seed: bool) -> None:
        saved = self.open(path)
        ours = self._identity()
        if not has_seed:
            del ours["seed"]
        theirs = saved._identity()
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            raise ValueError(
                f"{Path(path)} holds an audit that differs from this one in its {differing[0]}: "
                "choose a new name, or go on with it through ClassifierAudit.open"
            )
        new = self._ledger
        corrected = saved._ledger.corrected()
        known = {at: label for at, label in new.answers.items() if label and at not in corrected}
        saved.add(dict(zip(new.ids(list(known)), known.values(), strict=True)), classes=new.classes)
        vars(self).clear()
        self._ledger = saved._ledger

    def _identity(self) -> dict[str, Any]:
        groups = self._model["groups"]
        return {
            "ids or their order": self._ledger.items.digest,
            "predictions": self._predictions_digest,
            "requirements": self._settings["targets"],
            "positive class": self._positive,
            "groups": groups and (groups["names"], groups["of"]),
            "known items": self._settings["known"],
            "delta": self._settings["delta"],
            "seed": self.seed,
        }

    # The model

    @property
    def _model(self) -> dict[str, Any]:
        return self._settings["model"]

    @cached_property
    def _predictions(self) -> np.ndarray:
        return unpack(self._model["predictions"])

    @cached_property
    def _predictions_digest(self) -> str:
        """The SHA-256 of each item's predicted class, whatever numbers the classes were given."""
        codes, numbers = pd.factorize(self._predictions)
        names = [spelling(self._ledger.classes[number]) for number in numbers]
        content = json.dumps(names) + array_digest(codes.astype("<u4"))
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def _positive(self) -> Any:
        number = self._model["positive"]
        return None if number is None else self._ledger.classes[number]

    @cached_property
    def _groups(self) -> list[Group]:
        positive = self._model["positive"]
        is_flagged = None if positive is None else self._predictions == positive
        groups = self._model["groups"]
        if groups is None:
            return [Group("all", self._order, is_flagged)]
        names = [tuple(name) if isinstance(name, list) else name for name in groups["names"]]
        orders = self._order.split(unpack(groups["of"]), len(names))
        return [Group(*pair, is_flagged) for pair in zip(names, orders, strict=True)]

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
            # A label may take the place of a bare loss from `record` that agrees with it.
            refined = {
                position
                for position, label in batch.items()
                if not isinstance(ledger.answers.get(position), str)
                and self._recorded_loss(position) == self._loss(position, label)
            }
            ledger.add(batch, correct, refined)
            if len(names.names) > len(ledger.classes):
                ledger.classes = names.names
                ledger.is_saved = False

    def _check_asked(self, batch: Iterable[int], listed: list[int]) -> None:
        if self._settings.get("began_in_version") == 1:
            # That version kept no record of its batches, but they came from the start of the order.
            steps = len(self._ledger.answers) + _LARGEST_OLD_BATCH * len(listed)
            start = set(self._unanswered(steps).tolist())
            batch = [position for position in batch if position not in start]
        self._ledger.check_asked(batch, listed)

    def _read_labels(
        self, source: str, pairs: list[tuple[int, Any]], names: Classes
    ) -> dict[int, Answer]:
        answers: list[tuple[int, Answer]] = []
        unknown: dict[int, Any] = {}
        for position, label in pairs:
            number = names.number_of(label)
            if number is not None:
                answers.append((position, str(names.names[number])))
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

    def record(self, losses: Mapping[Any, Any] | pd.Series, correct: bool = False) -> None:
        """Take losses in place of labels, as `Audit.record` does.

        A loss can bound the error, but no other metric and no other model. So prefer `add`.
        """
        if self._settings["targets"].keys() - {"error"}:
            raise ValueError("this audit's requirements need the labels themselves: call add")
        super().record(losses, correct)

    @property
    def answers(self) -> dict[Any, Any]:
        """Each label by id, known ones included. It is None where an item cannot be labelled."""
        self._ledger.refresh()
        names = {str(name): name for name in self._ledger.classes}
        labels = {
            position: None if answer is None else names[answer]
            for position, answer in self._ledger.answers.items()
            if answer is None or isinstance(answer, str)
        }
        return dict(zip(self._ledger.ids(list(labels)), labels.values(), strict=True))

    def _loss(self, position: int, answer: Answer) -> float:
        if not isinstance(answer, str):
            return super()._loss(position, answer)
        return float(answer != str(self._ledger.classes[self._predictions[position]]))

    def _positive_class_loss(self, position: int, answer: Answer) -> float:
        """1 for a false positive or a false negative."""
        if not isinstance(answer, str):
            return math.nan
        is_flagged = self._predictions[position] == self._model["positive"]
        return float(is_flagged != (answer == str(self._positive)))

    # Bounds

    @property
    def _is_about_overall_error(self) -> bool:
        return self._settings["targets"].keys() <= {"error"} and self._model["groups"] is None

    def _find(self, answers: Mapping[int, Answer]) -> Findings:
        findings = super()._find(answers)
        if self._is_about_overall_error:
            return findings
        targets = self._settings["targets"] or {"error": None}
        errors = findings.overall.losses
        mistakes = errors
        if targets.keys() - {"error"}:
            mistakes = self._losses(answers, self._positive_class_loss)
        # A wrong "certified" needs every unmet row to be certified, so each row gets all of delta.
        # A wrong "refuted" needs only one row, so the bounds that can refute share delta.
        delta = self._settings["delta"]
        refuting_delta = delta / (len(self._groups) * len(targets))
        rows = []
        for group in self._groups:
            for metric in [metric for metric in SIGNS if metric in targets]:
                losses = errors if metric == "error" else mistakes
                row_type = ROW_TYPES[metric]
                rows.append(row_type(group, metric, targets[metric], losses, delta, refuting_delta))
        return findings._replace(rows=rows)

    def table(self) -> pd.DataFrame:
        """A row for each requirement in each group: its estimate, bounds, target and verdict.

        `.attrs["guarantee"]` says what holds together, and with what probability.
        """
        table = pd.DataFrame([row.as_dict() for row in self._now().rows])
        table.attrs["guarantee"] = self._guarantee()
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
        other = self._other_classes(other_predictions)
        differs = other != self._predictions
        ledger = self._ledger
        with ledger.editing():
            overall = self._now().overall
            disputed = np.flatnonzero(differs)
            unlabelled = ledger.hand_out(disputed[~np.isin(disputed, [*ledger.answers])].tolist())
        numbers = {str(name): number for number, name in enumerate(ledger.classes)}
        labelled = [at for at, answer in ledger.answers.items() if isinstance(answer, str)]
        truth = [numbers[str(ledger.answers[at])] for at in labelled]
        its_errors = np.count_nonzero(other[labelled] != truth)
        our_errors = np.count_nonzero(self._predictions[labelled] != truth)
        # A disagreement without a label may go either way.
        undecided = len(disputed) - np.count_nonzero(differs[labelled])
        size = len(other)
        difference = its_errors - our_errors
        upper = overall.upper + (difference + undecided) / size
        lower = overall.lower + (difference - undecided) / size
        possible = its_errors / size, (its_errors + size - len(labelled)) / size
        lower, upper = np.clip([lower, upper], *possible).tolist()
        sentence = (
            f"With probability at least {percent(self._settings['delta'])}% over the audit's "
            f"random order, the other model's error on these {size:,} items is at most "
            f"{rounded(upper)}. With the same probability, it is at least "
            f"{rounded(lower, ROUND_FLOOR)}. The two models disagree on "
            f"{counted(len(disputed), 'item')}, with {len(unlabelled):,} still to label."
        )
        return OtherModelBound(upper, lower, unlabelled, sentence)

    def _other_classes(self, predictions: Any) -> np.ndarray:
        """Another model's class number for each item. It is -1 for a class that no label has."""
        source = "other_predictions"
        positions = None
        if self._is_by_id(predictions):
            predictions = pd.Series(predictions)
            positions = self._ledger.positions(source, predictions.index.tolist())
        codes, names = read_predictions(source, predictions)
        size = self._ledger.items.size
        if len(codes) != size or (positions is not None and len(set(positions)) != size):
            raise ValueError(f"{source} needs one class for each of the audit's {size:,} items")
        self._ledger.refresh()
        classes = Classes(self._ledger.classes)
        numbers = [classes.number_of(name) for name in names]
        if set(numbers) == {None}:
            raise ValueError(
                f"{source} has classes like {shown(names[0])}, and none of the audit's, which are "
                f"{brief(repr(classes.names))}: spell them alike"
            )
        other = np.array([-1 if number is None else number for number in numbers])[codes]
        return other if positions is None else other[np.argsort(positions)]

    def _is_by_id(self, predictions: Any) -> bool:
        if isinstance(predictions, Mapping):
            return True
        index = index_of(predictions)
        if isinstance(predictions, pd.Series) and not is_default(index):
            return True
        if (self._model["source"] or {}).get("is_reordered"):
            raise ValueError(
                "hcnb audit start sorted these items by id, so other_predictions must carry ids: "
                "pass pd.Series(predictions, index=ids)"
            )
        items = self._ledger.items
        if (
            index is not None
            and not items.are_numbered
            and min(items.find([0, len(index) - 1])) >= 0
        ):
            warn_caller(
                "other_predictions has pandas's default index, so it is read in the order of the "
                "audit's items. If that index holds their ids, pass .to_dict()."
            )
        return False

    # In words

    def __repr__(self) -> str:
        if self._is_about_overall_error:
            return super().__repr__()
        table = pd.DataFrame([row.as_texts() for row in self._now().rows])
        text = table.to_string(index=False, max_rows=_MAX_ROWS_SHOWN)
        return "\n".join([text, self._guarantee(), *self._notes(), *self._outlook()])

    def _guarantee(self) -> str:
        if self._is_about_overall_error:
            return super()._guarantee()
        rows = self._now().rows
        probability = f"{percent(self._settings['delta'])}%"
        sentences = [
            f"Each bound holds on these {len(self._order):,} items with probability at least "
            f"{probability} over the audit's random order, whenever the audit stops."
        ]
        if len(rows) > 1:
            sentences.append(
                f"The verdict on the {len(rows):,} rows together, certified or refuted, holds with "
                "the same probability. The bounds themselves hold one at a time, not all at once."
            )
        return " ".join([*sentences, self._labels_sentence()])

    def _notes(self) -> list[str]:
        return [*super()._notes(), *self._hopeless_notes(), *self._weak_claim_notes()]

    def _hopeless_notes(self) -> list[str]:
        """Why some rows can never be certified, whatever is labelled next."""
        reasons: dict[str, list[Row]] = {}
        for row in self._now().rows:
            if row.metric in ("precision", "recall", "f1") and not len(row.group.halves[1]):
                reason = (
                    f"Nothing is flagged, since no item is predicted as {shown(self._positive)}"
                )
                reasons.setdefault(reason, []).append(row)
            elif row.is_undefined:
                kind = "other than" if row.metric == "fpr" else "of the class"
                reason = f"No item is {kind} {shown(self._positive)}"
                reasons.setdefault(reason, []).append(row)
        notes = []
        if "fpr" in self._settings["targets"] and self._model["positive"] not in self._predictions:
            notes.append(
                f"The model never predicts {shown(self._positive)}, so its false-positive rate "
                "proves nothing."
            )
        for reason, rows in reasons.items():
            if self._model["groups"]:
                names = dict.fromkeys(shown(row.group.name) for row in rows)
                reason += f", in these groups: {brief(', '.join(names))}"
            metrics = " or ".join(dict.fromkeys(row.metric for row in rows))
            notes.append(f"{reason}. So no target for {metrics} can be certified there.")
        return notes

    def _weak_claim_notes(self) -> list[str]:
        targets = self._settings["targets"]
        if targets.keys() != {"error"}:
            return []
        counts = np.bincount(self._predictions)
        share = 1 - counts.max() / counts.sum()
        if share >= targets["error"]:
            return []
        commonest = shown(self._ledger.classes[counts.argmax()])
        return [
            f"A low error proves little here. The model predicts anything but {commonest} for only "
            f"{share:.2%} of the items, so it could meet the target and still miss every item of "
            "a rare class. Name that class with --positive (positive= in Python), and require a "
            "precision and a recall."
        ]

    def _outlook(self) -> list[str]:
        if self._is_about_overall_error or not self._settings["targets"]:
            return super()._outlook()
        return [f"The audit as a whole is {self.verdict}. {self._advice()}"]

    def _of(self, row: Row) -> str:
        if self._is_about_overall_error:
            return ""
        if self._model["groups"]:
            return f" for {row.metric} in the group {shown(row.group.name)}"
        return f" for {row.metric}"


def audit_of(ledger: Ledger) -> Audit:
    """The audit that a stored ledger holds. Only a classifier's audit has predictions."""
    kind = Audit if ledger.settings["model"] is None else ClassifierAudit
    return kind._from_ledger(ledger)


def _positive_number(positive: Any, names: Classes) -> int | None:
    if positive is None:
        return None
    name = class_name(positive)
    if name is None:
        raise refuse("positive", positive, "one class, as a text or a number")
    number = names.number_of(name)
    if number is not None:
        return number
    if len(names.names) > 1:
        raise ValueError(
            f"the positive class {shown(name)} is not one of the classes "
            f"{brief(repr(names.names))}. If it is spelt right and the model never predicts it, "
            "list it in classes= (--class on the command line)"
        )
    return names.add(name)  # a model that flags nothing has only the other class


def _checked_groups(groups: Any, size: int) -> dict[str, Any] | None:
    """The groups as the ledger keeps them, sorted by name."""
    if groups is None:
        return None
    codes, names = read_groups(groups, size, MAX_GROUPS)
    by_text = np.argsort([str(name) for name in names], kind="stable")
    as_json = json.dumps(names[by_text].tolist(), default=lambda name: str(plain(name)))
    columns = getattr(groups, "columns", [getattr(groups, "name", None)])
    return {
        "columns": [column for column in columns if isinstance(column, str)],
        "names": json.loads(as_json),
        "of": pack(by_text.argsort()[codes]),
    }
