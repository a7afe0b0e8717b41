"""Label a pool: buy labels actively, train through the user's own `fit`, and audit the result."""

import math
import secrets
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hcnb._bounds.certificate import percent, rounded
from hcnb._checks import (
    MAX_POINTS,
    index_of,
    one_of,
    probability,
    refuse,
    warn_caller,
    whole_number,
)
from hcnb._files import Location
from hcnb._labels.classes import Classes, read_pool_labels
from hcnb._labels.items import Id, Items, is_default, plain
from hcnb._labels.learner import HOW_TO_CORRECT, Fit, Learner, agree_only_by_chance
from hcnb._labels.ledger import POOL_FORMAT, Answer, Ledger, shown
from hcnb._labels.plan import MAX_LABELS
from hcnb._labels.rounds import Goal, Outcome, Rounds, Rule, Run
from hcnb._labels.sentences import counted
from hcnb._progress import progress

_AUDIT_SHARE = 0.35  # of a budget
_MAX_ASKED = 500  # in one call of the oracle, so that an exception inside it loses few labels


@dataclass(frozen=True, eq=False, repr=False)
class LabelledPool:
    """`bound` covers the error of `predictions`, and `label_bound` the share of wrong `labels`."""

    labels: np.ndarray  # those bought, and else the final classifier's
    predictions: np.ndarray  # the final classifier's, on every item
    bought: np.ndarray  # indices, in the order that they were asked
    bound: float
    label_bound: float
    meets_target: bool | None  # None with no target
    seed: int
    _sentence: str

    def __repr__(self) -> str:
        return self._sentence


class Pool:
    """A label for every item of a pool, with a bound on their error, from few true labels.

    Have the items that `next` gives labelled, and `add` the labels, until `next` gives none. With
    a `path`, the process may stop at any point, and the same call goes on from there.

    Parameters
    ----------
    fit : callable
        `fit(indices, labels)` trains on those items, and returns `size` x classes scores. Its
        labels are class numbers, from 0.
    size : int
        The number of items.
    budget, target : int and float
        The most labels to use in all, and the error to certify. It stops at whichever comes
        first, and needs at least one.
    delta : float
        The probability that the bounds fail.
    seed : int, optional
        Fresh unless given.
    batch : int, optional
        The fewest labels that are worth a round trip to the labellers. A batch is smaller only
        where the training labels or the budget run out.
    path : path, optional
        A file for this pool alone, which keeps every batch, label and audit.
    rule : "margin", "random" or callable
        `rule(scores, unlabelled, count, rng)` returns up to `count` of the `unlabelled` indices.
    audit_labels : int, optional
        How much of the budget is kept for the audit; 35% by default.
    known : mapping, optional
        Labels that you already have, by index. They count towards the budget.
    classes : list, optional
        The class of each column of the scores. Without it, labels are either class numbers, or
        names that are numbered in the alphabetical order of those seen so far.
    ids : `size` distinct integers or strings, optional
        The file keeps them, and refuses a pool with others. If they are texts, labels may
        also come by id. An integer key is always an index.
    target_of : "classifier" or "labels"
        Whether the target is for `bound`, or for the tighter `label_bound`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 5000)
    >>> def fit(indices, labels):
    ...     return np.outer(x - x[indices][labels == 0].max(), [-1, 1])
    >>> pool = Pool(fit, 5000, budget=600, batch=200, seed=0)
    >>> while indices := pool.next():
    ...     pool.add({index: "warm" if x[index] > 0.3 else "cold" for index in indices})
    >>> str(pool.result.labels[-1]), pool.result.label_bound < 0.02
    ('warm', True)
    """

    def __init__(
        self,
        fit: Fit,
        size: int,
        budget: int | None = None,
        target: float | None = None,
        delta: float = 0.05,
        seed: int | None = None,
        *,
        batch: int | None = None,
        path: Location | None = None,
        rule: str | Rule = "margin",
        audit_labels: int | None = None,
        known: Mapping[int, Any] | pd.Series | None = None,
        classes: Iterable[Any] = (),
        ids: Iterable[int | str] | None = None,
        target_of: str = "classifier",
    ) -> None:
        self._size = whole_number("size", size, maximum=MAX_POINTS)
        self._goal = _checked_goal(self._size, budget, audit_labels, target, target_of, delta)
        self._fit = fit
        self._rule = rule if callable(rule) else one_of("rule", rule, ("margin", "random"))
        self._batch = 1 if batch is None else whole_number("batch", batch)
        seed = None if seed is None else whole_number("seed", seed, minimum=0)
        declared = Classes()
        declared.declare(classes)

        items = Items.checked(ids, self._size)
        self._ledger = Ledger(POOL_FORMAT, items)
        self._was_finished = False
        if path is not None and not self._ledger.create_file(path):
            self._ledger = Ledger.open(path, POOL_FORMAT)
            self._check_reopened(items, seed)
        with self._ledger.editing():
            if items.have_ids and not self._ledger.items.have_ids:
                self._ledger.rename(items)
            if declared.names and declared.names != self._ledger.classes:
                self._ledger.classes = declared.names
                self._ledger.is_saved = False
            self._add_known({} if known is None else known)
            self._begin_run(secrets.randbits(53) if seed is None else seed)

    # The run towards this goal. A file may hold runs towards other goals too.

    def _stored_run(self) -> dict[str, Any] | None:
        goal = self._goal._asdict()
        return next((run for run in self._ledger.runs if run["goal"] == goal), None)

    def _rounds(self, stored: dict[str, Any] | None = None) -> Rounds:
        """Rounds on a copy of the run, so that a failing `fit` leaves the stored one as it was."""
        stored = stored or self._stored_run()
        if stored is None:
            raise ValueError(f"{self._ledger.file} no longer holds this run: open it again")
        run = Run(**stored)
        run.chosen = list(run.chosen)
        return Rounds(run, self._size, self._ledger.answers)

    def _names(self) -> dict[str, str]:
        return {"fit": _name_of(self._fit), "rule": _name_of(self._rule)}

    def _begin_run(self, seed: int) -> None:
        ledger = self._ledger
        goal = self._goal
        if self._stored_run():
            return
        count = len(ledger.answers)
        if count > goal.limit:
            raise refuse("budget", goal.limit, f"at least the {count:,} labels already known")
        if ledger.runs and count == goal.limit < self._size:
            raise ValueError(
                f"{ledger.file} already has {count:,} labels, which leaves none of the budget for "
                "a new audit: raise the budget, or repeat the earlier call for its result"
            )
        run = Run(
            goal=goal._asdict(),
            seed=str(seed),
            names=self._names(),
            delta_left=goal.delta,
            audit_at=3 / (goal.target or 1),  # about half of the shortest audit
            chosen=list(ledger.answers),
        )
        Rounds(run, self._size, ledger.answers).adopt(list(ledger.asked))
        ledger.runs.append(vars(run))
        ledger.is_saved = False

    def _advance(self) -> Rounds:
        """Go on until some labels are pending, or the run is finished."""
        ledger = self._ledger
        while True:
            ledger.refresh()
            before = self._stored_run()
            rounds = self._rounds(before)
            if rounds.pending or rounds.is_finished:
                return rounds
            # Training may take hours, so it runs outside the lock. If someone else has moved the
            # run on by the time it ends, their step stands and ours is dropped.
            rounds.advance(Learner(self._fit, self._size, ledger.classes), self._rule, self._batch)
            with ledger.editing():
                if before in ledger.runs:
                    ledger.runs[ledger.runs.index(before)] = vars(rounds.run)
                    ledger.is_saved = False

    # Reopening a file

    def _check_reopened(self, items: Items, seed: int | None) -> None:
        ledger = self._ledger
        if ledger.items.size != self._size:
            raise ValueError(f"{ledger.file} is about a pool of {ledger.items.size:,} items")
        both_have_ids = items.have_ids and ledger.items.have_ids
        if both_have_ids and not items.are_same(ledger.items):
            raise ValueError(f"{ledger.file} is about other ids, or the same in another order")
        stored = self._stored_run()
        # The ids 0, 1, 2 and so on identify nothing, since a reordered pool may have them too.
        is_identified = both_have_ids and not items.are_numbered
        fit_is_alike = is_identified or self._fit is None or self._check_fresh_fit(stored)
        if stored is None:
            return
        rounds = self._rounds()
        rounds.catch_up(self._batch)
        self._was_finished = rounds.is_finished
        changed = [
            role
            for role, name in self._names().items()
            if stored["names"].get(role, name) != name and self._fit is not None
        ]
        if self._was_finished and not fit_is_alike:
            changed.append("fit")
        if seed not in (None, int(stored["seed"])):
            changed.append("seed")
        if changed:
            state = "its result stands" if self._was_finished else "it keeps its seed and its work"
            others = " and ".join(sorted(set(changed)))
            warn_caller(
                f"{ledger.file} holds a run that began with another {others}, and {state}. To "
                "start afresh, choose a new path, and pass the old labels as known."
            )

    def _check_fresh_fit(self, own: dict[str, Any] | None) -> bool:
        """Refuse what looks like another pool. Returns whether `fit` repeats the stored classifier.

        `fit` may be random, or go on from its last state, so only a gross difference is refused.
        """
        runs = [run for run in [own, *self._ledger.runs[::-1]] if run and run["classifier"]]
        if not runs:
            return True
        rounds = self._rounds(runs[0])
        trained_on = rounds.run.trained_on
        learner = Learner(self._fit, self._size, self._ledger.classes)
        try:
            scores, classes = learner.scores(rounds.labels(trained_on))
        except Exception as error:  # the file must still open, so that a label can be corrected
            warn_caller(f"Could not check that {self._ledger.file} is about this pool: {error!r}")
            return True
        fresh = np.delete(np.array(classes, object)[scores.argmax(axis=1)], trained_on)
        stored = np.delete(rounds.run.predictions(), trained_on)
        if agree_only_by_chance(fresh, stored):
            raise ValueError(
                f"{self._ledger.file} seems to be about another pool, or this one in another "
                "order: a fresh fit on its labels agrees with its classifier little better than "
                "chance. If it is the same pool, open it once with fit=None and with texts as "
                "ids=, and pass those ids from then on"
            )
        return np.array_equal(fresh, stored)

    # Asking and answering

    def next(self) -> list[int]:
        """The indices to label, in increasing order. They stay next until they are answered.

        The list is empty once the pool is done.
        """
        pending = self._advance().pending
        with self._ledger.editing():
            self._ledger.hand_out(pending)
        return pending

    def add(
        self, labels: Mapping[Any, Any] | pd.Series, correct: bool = False, *, unasked: bool = False
    ) -> None:
        """Take true labels by index. If some are bad, the others are kept, and an error says so.

        Parameters
        ----------
        labels : mapping or Series
            Class numbers or names. "cannot-label" is the same as `skip`.
        correct : bool
            True lets a label replace an earlier one. The change is logged.
        unasked : bool
            True accepts labels for items that were never handed out.
        """
        self._add("labels", labels, correct, unasked)

    def skip(self, indices: Iterable[int], correct: bool = False) -> None:
        """Mark items that cannot be labelled. Each uses up a label, and counts as an error.

        With `correct=True`, this withdraws any label that they have.
        """
        keys = [indices] if np.isscalar(indices) else list(indices)
        with self._ledger.editing():
            self._ledger.add(dict.fromkeys(self._positions("indices", keys)), correct)

    @property
    def answers(self) -> dict[int, Any]:
        """Each label by index. It is None where an item cannot be labelled."""
        self._ledger.refresh()
        return dict(self._ledger.answers)

    def _add(self, source: str, labels: Any, correct: bool = False, unasked: bool = False) -> None:
        ledger = self._ledger
        with ledger.editing():
            pairs = ledger.read_by_id(source, labels, "labels", self._positions)
            batch, problems = read_pool_labels(source, pairs, ledger, correct)
            if not unasked:
                ledger.check_asked(batch, listed=[position for position, _ in pairs])
            refused = set() if correct else set(ledger.contradictions(batch))
            ledger.add({at: label for at, label in batch.items() if at not in refused}, correct)
        if problems:
            raise ValueError(problems[0])
        if refused:
            raise ledger.refusal({at: batch[at] for at in sorted(refused)})
        self._warn_of_strange_class(batch)

    def _add_known(self, known: Any) -> None:
        ledger = self._ledger
        pairs = ledger.read_by_id("known", known, "labels", self._positions)
        batch, problems = read_pool_labels("known", pairs, ledger)
        if problems:
            raise ValueError(problems[0])
        # After a known label is corrected, the same call still has the old one, and must work.
        for position in ledger.corrected():
            batch.pop(position, None)
        stored = self._stored_run()
        if stored and stored["audit"] and batch.keys() - ledger.answers.keys():
            raise ValueError(f"{ledger.file} holds an audit, so known cannot add labels to it")
        if differing := ledger.contradictions(batch):
            raise ValueError(f"known and {ledger.file} give item {differing[0]} different labels")
        ledger.add(batch)

    def _positions(self, source: str, keys: list[Any]) -> list[int]:
        """The items that the keys name. A text is read as an id, and an integer as an index."""
        ledger = self._ledger
        keys = [plain(key) for key in keys]
        if ledger.items.have_ids and any(isinstance(key, str) for key in keys):
            return ledger.positions(source, keys)
        if ledger.items.have_ids and not ledger.asked.keys() >= set(keys):
            as_ids = ledger.find(keys)
            if -1 not in as_ids and as_ids != keys:
                warn_caller(
                    f"The keys of {source} are read as indices from 0, though they are all among "
                    "the ids too. If they are meant as ids, the result is wrong: give the pool "
                    "its ids as texts, and key the labels by those."
                )
        return [whole_number(f"an index of {source}", key, 0, self._size - 1) for key in keys]

    def _warn_of_strange_class(self, batch: dict[int, Answer]) -> None:
        """In training, `fit` fails on a mistyped class. In an audit, only this check sees one."""
        classifier = (self._stored_run() or {}).get("classifier")
        if not classifier or self._ledger.classes:
            return
        classes = {0, 1, *classifier["classes"]}
        for position, label in batch.items():
            if label is not None and label not in classes:
                warn_caller(
                    f"Item {position} has the label {shown(label)}, which is not among the "
                    f"classifier's classes. If that is a slip, {HOW_TO_CORRECT}."
                )
                return

    # The result

    @property
    def result(self) -> LabelledPool:
        """The labels and their bounds, once `next` gives no more indices."""
        rounds = self._advance()
        if rounds.pending:
            raise ValueError(
                f"the pool is not done: it waits for {counted(len(rounds.pending), 'label')}, "
                "whose indices next() gives"
            )
        ledger = self._ledger
        labels = rounds.labels(rounds.run.chosen)
        never_asked = [item for item in ledger.answers if item not in ledger.asked]
        bought = [item for item in [*never_asked, *ledger.asked] if item in labels]
        predictions = rounds.run.predictions()
        filled = predictions.copy()
        filled[list(labels)] = np.array(list(labels.values()), object)
        outcome = rounds.outcome()
        skipped = len(rounds.run.chosen) - len(bought)
        return LabelledPool(
            labels=_narrowed(filled),
            predictions=_narrowed(predictions),
            bought=np.array(bought, np.int64),
            bound=outcome.bound,
            label_bound=outcome.label_bound,
            meets_target=outcome.meets_target,
            seed=int(rounds.run.seed),
            _sentence=self._sentence(outcome, len(bought), skipped),
        )

    def _sentence(self, outcome: Outcome, bought: int, skipped: int) -> str:
        # Someone who audits again and again may stop at the first lucky bound. So every run that
        # ever began an audit counts against the probability.
        deltas = [
            run["goal"]["delta"]
            for run in self._ledger.runs
            if run["audit"] or run["delta_left"] < run["goal"]["delta"]
        ]
        spent = min(1.0, float(sum(Decimal(repr(delta)) for delta in deltas)))
        labels = f"{bought:,} labels in all"
        if self._ledger.corrections:
            labels += f", after {counted(len(self._ledger.corrections), 'correction')}"
        sentences = [
            f"With probability at least {percent(spent)}%, the final classifier's error on these "
            f"{self._size:,} items is at most {rounded(outcome.bound)}, and the share of wrong "
            f"labels is at most {rounded(outcome.label_bound)}.",
            f"This reads {labels}, and says nothing about unseen data.",
        ]
        if len(deltas) > 1:
            sentences.append(
                f"The file has been audited under {len(deltas)} different settings, which have "
                f"spent a delta of {spent:g} in all."
            )
        if skipped:
            sentences.append(f"Items that cannot be labelled count as errors: {skipped:,}.")
        if outcome.meets_target is not None:
            subject = "The second bound" if self._goal.target_of == "labels" else "That"
            sentences.append(
                f"{subject} {'meets' if outcome.meets_target else 'misses'} the target."
            )
        if self._was_finished:
            sentences.append(
                "This is a stored result: the classifier comes from an earlier call's fit, rule "
                "and seed."
            )
        return " ".join(sentences)

    def _rescue(self, error: BaseException) -> None:
        """Say on an exception where the labels are, after saving them somewhere if need be."""
        ledger = self._ledger
        vars(error)["bought"] = dict(ledger.answers)
        if not ledger.answers:
            return
        spare = Path(tempfile.gettempdir(), f"hcnb-labels-{secrets.token_hex(4)}.json")
        file = ledger.file if ledger.file and ledger.is_saved else None
        if file is None:
            with suppress(OSError):
                ledger.save_copy(spare)
                file = spare
        where = "could not be saved: they are this exception's .bought"
        if file:
            where = f"are kept: to go on, repeat the call with path={str(file)!r}"
        error.add_note(f"The {len(ledger.answers):,} labels bought so far {where}")


def label_pool(
    fit: Fit,
    oracle: Callable[[np.ndarray], Any],
    size: int,
    budget: int | None = None,
    target: float | None = None,
    delta: float = 0.05,
    seed: int | None = None,
    *,
    batch: int | None = None,
    path: Location | None = None,
    rule: str | Rule = "margin",
    audit_labels: int | None = None,
    known: Mapping[int, Any] | pd.Series | None = None,
    classes: Iterable[Any] = (),
    ids: Iterable[int | str] | None = None,
    target_of: str = "classifier",
) -> LabelledPool:
    """Run a `Pool` to its end, where a function can give the labels at once.

    Without a `path`, an exception or Ctrl-C saves a temporary file, and its message names that
    file. The labels are also the exception's `.bought`.

    Parameters
    ----------
    oracle : callable
        `oracle(indices)` returns their true classes: in that order, or in a mapping or Series by
        index. It gets them in increasing order, and up to 500 at a time unless `batch` is given.
    others
        As for `Pool`.

    Returns
    -------
    LabelledPool
        With `.labels`, `.predictions`, `.bought`, `.bound`, `.label_bound`, `.meets_target` and
        `.seed`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 5000)
    >>> def fit(indices, labels):
    ...     return np.outer(x - x[indices][labels == 0].max(), [-1, 1])
    >>> result = label_pool(fit, lambda indices: x[indices] > 0.3, 5000, budget=600, seed=0)
    >>> len(result.bought), result.bound < 0.02
    (600, True)
    """
    pool = Pool(
        fit,
        size,
        budget,
        target,
        delta,
        seed,
        batch=batch,
        path=path,
        rule=rule,
        audit_labels=audit_labels,
        known=known,
        classes=classes,
        ids=ids,
        target_of=target_of,
    )
    with progress("Labels", total=budget and pool._goal.limit, unit="label") as bar:
        try:
            while pending := pool.next():
                _ask(oracle, pending if batch else pending[:_MAX_ASKED], pool)
                bar.update(len(pool.answers) - bar.n)
            return pool.result
        except BaseException as error:
            pool._rescue(error)
            raise


def _ask(oracle: Callable[[np.ndarray], Any], indices: list[int], pool: Pool) -> None:
    answer = oracle(np.array(indices))
    if isinstance(answer, pd.DataFrame) and answer.shape[1] == 1:
        answer = answer.iloc[:, 0]
    pool._add("oracle", _by_index(answer, indices, pool._ledger.ids(indices)))
    if missing := sorted(set(indices) - pool.answers.keys()):
        raise ValueError(f"oracle gives no label for item {missing[0]}")


def _by_index(answer: Any, indices: list[int], ids: list[Id]) -> Mapping[Any, Any] | pd.Series:
    """An oracle's answer is read by its keys if they name what was asked, and else in order."""
    index = index_of(answer)
    has_own_index = index is not None and not is_default(index)
    if has_own_index or isinstance(answer, Mapping):
        keys = {plain(key) for key, _ in answer.items()}
        if keys <= set(indices):
            return answer
        if keys <= set(ids):
            index_by_id = dict(zip(ids, indices, strict=True))
            pairs = [(index_by_id[plain(key)], label) for key, label in answer.items()]
            return pd.Series([label for _, label in pairs], [at for at, _ in pairs], dtype=object)
    if isinstance(answer, Mapping):
        return answer  # the pool refuses it, and names a wrong key
    is_sequence = hasattr(answer, "__len__") and not isinstance(answer, str | set | frozenset)
    if not is_sequence or getattr(answer, "ndim", 1) == 0 or len(answer) != len(indices):
        raise refuse("oracle's answer", answer, f"{len(indices)} labels, one for each index")
    if has_own_index:
        warn_caller(
            "The index of the oracle's answer does not name the items that were asked, so its "
            "labels are read in the order of the indices, which is increasing. If that is their "
            "order, return .to_numpy(). If the index holds ids, pass them as ids=."
        )
    return dict(zip(indices, answer if index is None else answer.to_numpy(), strict=True))


def _checked_goal(
    size: int, budget: Any, audit_labels: Any, target: Any, target_of: str, delta: float
) -> Goal:
    if budget is None and target is None:
        raise ValueError("a pool needs a budget, a target or both")
    limit = size
    reserve = 0
    if budget is not None:
        limit = min(size, whole_number("budget", budget, minimum=2))
        most = min(MAX_LABELS, limit - 1)
        reserve = min(most, math.ceil(_AUDIT_SHARE * limit))
        if audit_labels is not None:
            reserve = whole_number("audit_labels", audit_labels, maximum=most)
    elif audit_labels is not None:
        raise refuse("audit_labels", audit_labels, "left out where there is no budget")
    one_of("target_of", target_of, ("classifier", "labels"))
    if target is None:
        return Goal(limit, reserve, None, "classifier", probability("delta", delta))
    return Goal(
        limit, reserve, probability("target", target), target_of, probability("delta", delta)
    )


def _narrowed(classes: np.ndarray) -> np.ndarray:
    """An array of objects as an array of numbers or of texts, unless it has both."""
    values = classes.tolist()
    return np.array(values) if len(set(map(type, values))) == 1 else classes


def _name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    return getattr(function, "__qualname__", type(function).__qualname__)
