"""What every sequential audit offers, and `Audit`, which takes any loss in [0, 1]."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hcnb.certificate import percent, rounded
from hcnb.concentration import kl_upper
from hcnb.holdout import HoldoutBound, assumption
from hcnb.labels import sentences, weights
from hcnb.labels.findings import Findings, Setup
from hcnb.labels.items import Items
from hcnb.labels.ledger import AUDIT_FORMAT, Answer, Ledger
from hcnb.labels.order import Weights, draw_order
from hcnb.labels.plan import checked_confidence
from hcnb.plumbing.checks import as_array, probability, seed_or_fresh, whole_number
from hcnb.plumbing.files import Location
from hcnb.plumbing.matching import match_rows


class SequentialAudit:
    """What `Audit` and `ClassifierAudit` share. They differ in the answers that they take."""

    _latest: Findings | None = None

    def _start_ledger(self, ids: Any, confidence: ArrayLike, **columns: Any) -> list[Any]:
        """Start an empty ledger. Return the confidences and the other columns, in its order."""
        items = Items.checked(ids, len(checked_confidence(confidence)))
        self._ledger = Ledger(AUDIT_FORMAT, items)
        if ids is not None and not isinstance(ids, pd.Series | pd.Index):
            ids = items.index.to_numpy()  # it may have been a generator
        confidence, *others = match_rows({"confidence": confidence, **columns}, ids, ids is None)
        return [checked_confidence(confidence), *others]

    def _known_mask(self) -> np.ndarray:
        is_known = np.zeros(self._ledger.items.size, bool)
        is_known[self._ledger.labelled()] = True
        return is_known

    def _fix_settings(
        self,
        targets: dict[str, float],
        delta: float,
        seed: int | None,
        is_known: np.ndarray,
        item_weights: Weights,
        predictions: np.ndarray | None = None,
    ) -> None:
        """Draw the random order, and store it with all else that must precede the labels."""
        seed = seed_or_fresh(seed)
        bets = weights.bets_for(targets["error"] if targets.keys() == {"error"} else None)
        self._ledger.settings = {
            "targets": targets,
            "delta": probability("delta", delta),
            "seed": str(seed),  # a JSON tool may round a long number
            "known": np.flatnonzero(is_known).tolist(),
            "order": draw_order(np.flatnonzero(~is_known), item_weights, bets, seed, predictions),
            "model": None,
        }

    @classmethod
    def _from_ledger(cls, ledger: Ledger) -> Self:
        audit = cls.__new__(cls)
        audit._ledger = ledger
        return audit

    @cached_property
    def _setup(self) -> Setup:
        return Setup(self._ledger)

    # Asking and answering

    def next(self, count: int) -> list[Any]:
        """The next `count` ids to label, or all that are left. They stay next until answered."""
        count = whole_number("count", count)
        with self._ledger.editing():
            ahead = self._setup.unanswered(steps=len(self._ledger.answers) + count)
            return self._ledger.hand_out(ahead[:count])

    def skip(self, ids: Iterable[Any], correct: bool = False) -> None:
        """Mark items that cannot be labelled: each counts as 1 in `upper` and as 0 in `lower`.

        With `correct=True`, this withdraws any label that they have.
        """
        with self._ledger.editing():
            positions = self._ledger.positions("ids", [ids] if np.isscalar(ids) else ids)
            self._ledger.add(dict.fromkeys(positions), correct)

    # What the answers say

    def _now(self) -> Findings:
        ledger = self._ledger
        ledger.refresh()
        if self._latest is None or self._latest.revision != ledger.revision:
            self._latest = Findings(self._setup, ledger.answers)
        return self._latest

    @property
    def lower(self) -> float:
        """A lower bound on the mean loss over all N items."""
        return self._now().overall.lower

    @property
    def upper(self) -> float:
        """An upper bound on the mean loss over all N items."""
        return self._now().overall.upper

    @property
    def estimate(self) -> float:
        """A guess at the mean loss, with no guarantee. It is NaN before the first fresh label."""
        return self._now().overall.estimate

    @property
    def labels(self) -> int:
        """How many items have a label, without those that were known beforehand."""
        return self._now().labels

    @property
    def seed(self) -> int:
        return self._setup.seed

    @property
    def verdict(self) -> str:
        """It is "certified" once every target is met, "refuted" once one is missed, or "open"."""
        return self._now().verdict

    @property
    def labels_needed(self) -> int | None:
        """Roughly how many more labels would certify every target. None if one seems too hard."""
        return self._now().labels_needed

    def holdout_bound(self, *, independent_sample: bool = False) -> HoldoutBound:
        """Bound the expected loss on unseen data, whenever the audit stops.

        Parameters
        ----------
        independent_sample : bool
            True declares that the items are independent draws from the distribution in question,
            and that they played no part in training or choosing the model, even unlabelled. The
            `known` items may instead all be training data. Nothing can check that.
        """
        if independent_sample is not True:
            raise ValueError(
                "an audit speaks of unseen data only if its pool is an independent sample that "
                "played no part in training or selection: if so, pass independent_sample=True"
            )
        if not len(self._setup.order.positions):
            raise ValueError("every item was known beforehand: use hcnb.holdout_bound")
        return _bound_on_unseen_data(self._now())

    def __repr__(self) -> str:
        return sentences.describe(self._now())

    def to_json(self, path: Location | None = None) -> str:
        """The audit as text for `hcnb.load`. A `path` is replaced only if nothing in it is lost."""
        self._ledger.refresh()
        if path is not None:
            self._ledger.save_copy(path)
        return self._ledger.to_json()


class Audit(SequentialAudit):
    """Bounds on a frozen model's mean loss over a pool, which hold after every label at once.

    Label the items that `next` gives, `record` their losses, and stop whenever you like.

    Parameters
    ----------
    confidence : array of shape (N,)
        Higher where the model is more likely right. The bounds hold for any such ranking.
    ids : N distinct integers or strings, optional
        They default to 0 to N - 1. A Series with any other index needs them.
    target : float, optional
        The mean loss to certify or refute.
    delta : float
        The probability that `upper` is ever too low; likewise that `lower` is ever too high.
    seed : int, optional
        Fresh unless given. A model that was changed after an audit needs a new one.
    known : mapping or Series, optional
        The losses, by id, of items that were labelled beforehand. They are counted exactly.

    Examples
    --------
    >>> audit = Audit(np.ones(1000), target=0.05, seed=0)
    >>> audit.record(dict.fromkeys(audit.next(100), False))
    >>> round(audit.upper, 4), audit.labels, audit.verdict
    (0.0383, 100, 'certified')
    """

    def __init__(
        self,
        confidence: ArrayLike,
        ids: Iterable[int | str] | None = None,
        target: float | None = None,
        delta: float = 0.05,
        seed: int | None = None,
        *,
        known: Mapping[Any, Any] | pd.Series | None = None,
    ) -> None:
        (scores,) = self._start_ledger(ids, confidence)
        targets = {} if target is None else {"error": probability("target", target)}
        if known is not None:
            self._ledger.add(self._read_losses("known", known))
        is_known = self._known_mask()
        item_weights = weights.for_error(scores[~is_known], targets.get("error"))
        self._fix_settings(targets, delta, seed, is_known, item_weights)

    def record(self, losses: Mapping[Any, Any] | pd.Series, correct: bool = False) -> None:
        """Take losses by id, in any order: booleans for "is wrong", or numbers in [0, 1].

        A batch with an unknown id is refused whole. So is one that contradicts an earlier loss,
        unless `correct` is True. The new loss then replaces the old one, and the change is logged.
        """
        with self._ledger.editing():
            self._ledger.add(self._read_losses("losses", losses), correct)

    def _read_losses(self, source: str, losses: Any) -> dict[int, Answer]:
        pairs = self._ledger.read_by_id(source, losses, "losses")
        positions = [position for position, _ in pairs]
        values = as_array(source, [value for _, value in pairs])
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise ValueError(f"{source} must have one boolean or number for each id")
        is_outside = ~((values >= 0) & (values <= 1))
        if is_outside.any():
            name = self._ledger.name(positions[is_outside.argmax()])
            raise ValueError(
                f"{source} has {values[is_outside][0]} for id {name}: a loss must be from 0 to 1"
            )
        numbers = values.astype(float).tolist()
        return self._ledger.merged(source, zip(positions, numbers, strict=True))


def findings_of(audit: SequentialAudit) -> Findings:
    """All that the audit knows now. A report needs more of it than users are offered."""
    return audit._now()


def ledger_of(audit: SequentialAudit) -> Ledger:
    """The commands need it to find a row's item, and users are not offered it."""
    return audit._ledger


def _bound_on_unseen_data(findings: Findings) -> HoldoutBound:
    setup = findings.setup
    sample = findings.overall.sample
    # Half of delta is for the audit's order, and half for the drawing of the pool.
    half = setup.delta / 2
    most = sample.upper(half)
    least = sample.lower(half)
    estimate = sample.estimate()

    # The independent sample is the whole pool if the known items were picked from it, and the
    # other items if the known ones were training data. We cannot tell, so we cover both. Each
    # case has a size, and the least and the most loss that it leaves out.
    others = len(setup.order.positions)
    cases = [(len(setup.order), np.zeros(2)), (others, sample.known_range)]
    uppers = []
    lowers = []
    means = []
    for size, left_out in cases:
        highest_mean = min(1.0, (most - left_out[1]) / size)
        lowest_mean = max(0.0, (least - left_out[0]) / size)
        divergence = -math.log(half) / size
        uppers.append(kl_upper(highest_mean, divergence))
        lowers.append(1 - kl_upper(1 - lowest_mean, divergence))
        means.append((estimate - left_out.mean()) / size)
    upper = max(uppers)
    mean = float(np.nan_to_num(means[np.argmax(uppers)]))

    sentence = (
        f"With probability at least {percent(setup.delta)}% over the pool and the audit's random "
        f"order, the expected loss on unseen data is at most {rounded(upper)}, whenever the "
        f"audit stops. This reads {findings.labels:,} fresh labels. "
    )
    if setup.known:
        sentence += assumption(f"the {others:,} items that were not known beforehand")
        sentence += (
            " The known items may all be training data, or may all have been picked from the "
            "same sample, by confidence for instance. The bound does not hold if they mix the "
            "two, or if they were picked from the sample and then trained on."
        )
    else:
        sentence += assumption(f"the {others:,} items")
    return HoldoutBound(upper, mean, sentence, lower=min(lowers))
