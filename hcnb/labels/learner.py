"""A pool's calls to the user's `fit`, and the checks on what it returns."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hcnb.labels.ledger import shown
from hcnb.plumbing.checks import as_array, refuse, warn_caller
from hcnb.plumbing.matching import match_rows

Fit = Callable[[np.ndarray, np.ndarray], ArrayLike]
HOW_TO_CORRECT = "correct it with hcnb.Pool(..., path=...).add({item: label}, correct=True)"
_LOWEST_SCORE = -1e300  # stands for the logarithm of 0, which would make a margin NaN


@dataclass
class Learner:
    """The user's `fit`, which sees classes as numbers from 0 however the labels name them."""

    fit: Fit
    size: int
    declared: Sequence[Any]  # the classes, if the user listed them

    def scores(self, labels: Mapping[int, Any]) -> tuple[np.ndarray, list[Any]]:
        """Train on `labels`. Return every item's scores, and the class of each column."""
        if not callable(self.fit):
            raise refuse("fit", self.fit, "a function, now that the classifier has to be trained")
        seen = list(dict.fromkeys(labels.values()))
        try:
            return self._fitted(labels)
        except Exception:
            if len(seen) != 1:
                raise
        warn_caller(
            f"Every training label is {shown(seen[0])}, and fit cannot train on one class. So the "
            "classifier predicts that class for every item."
        )
        return np.tile([1.0, 0.0], (self.size, 1)), seen

    def _fitted(self, labels: Mapping[int, Any]) -> tuple[np.ndarray, list[Any]]:
        if not labels:
            raise ValueError("there is nothing to train on: no item so far could be labelled")
        names = list(self.declared)
        if not names and any(isinstance(label, str) for label in labels.values()):
            names = sorted(set(labels.values()), key=str)
        numbers = _numbers(labels, names)
        try:
            scores = self.fit(np.array(list(labels), np.int64), numbers.copy())
        except IndexError as error:
            # An error that quotes the largest class number is probably about that number.
            if numbers.max() < 2 or str(numbers.max()) not in str(error):
                raise
            raise ValueError(f"fit fails with '{error}'. {self._suspect(labels, names)}") from error
        # The rows of a shuffled DataFrame may or may not be in the items' order.
        match_rows({"scores": scores, "the items": range(self.size)})
        scores = as_array("fit's result", scores)
        columns = max(2, numbers.max() + 1)
        if scores.ndim != 2 or len(scores) != self.size or scores.shape[1] < columns:
            message = (
                f"fit returns shape {scores.shape}: it must return {self.size:,} rows, with a "
                f"column for every class (at least {columns}), even one that it has not yet seen."
            )
            if scores.ndim == 2 and 2 <= scores.shape[1] < columns:
                message += f" {self._suspect(labels, names)}"
            raise ValueError(message)
        if scores.dtype.kind not in "biuf" or not (scores < np.inf).all():
            raise ValueError("fit returns NaN, infinity or something other than numbers as scores")
        scores = np.maximum(scores, _LOWEST_SCORE, dtype=float)  # a copy, which we may change
        if not names:
            return scores, list(range(scores.shape[1]))
        scores[:, len(names) :] = _LOWEST_SCORE  # a column without a name cannot be predicted
        return scores, names

    def _suspect(self, labels: Mapping[int, Any], names: list[Any]) -> str:
        """Name the item whose label most likely gives `fit` one class too many."""
        counts = Counter(labels.values())
        # A slip is likeliest in the rarest name, or in the largest number.
        odd = min(counts, key=counts.__getitem__) if names else max(counts)
        item = next(item for item, label in labels.items() if label == odd)
        advice = f"Item {item} has the label {shown(odd)}. If that is a slip, {HOW_TO_CORRECT}."
        if not names and 0 not in counts:
            advice += f" If the classes are not numbered from 0, pass classes={sorted(counts)}."
        return advice


def _numbers(labels: Mapping[int, Any], names: list[Any]) -> np.ndarray:
    if not names:
        return np.array(list(labels.values()), np.int64)
    number_of = {name: number for number, name in enumerate(names)}
    for item, label in labels.items():
        if label not in number_of:
            raise ValueError(
                f"item {item} has the label {shown(label)}, which is not among the classes: list "
                f"it there, or {HOW_TO_CORRECT}"
            )
    return np.array([number_of[label] for label in labels.values()], np.int64)
