"""Label a pool: buy labels actively, train through the user's own `fit`, and audit the result."""

import secrets
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hcnb.certificate import percent, rounded
from hcnb.labels.classes import Classes
from hcnb.labels.items import Items
from hcnb.labels.learner import Fit, Learner
from hcnb.labels.ledger import POOL_FORMAT, Answer, Ledger, shown
from hcnb.labels.pool_labels import (
    check_looked_up_by_position,
    oracle_labels,
    positions_of,
    read_batch,
)
from hcnb.labels.rounds import Goal, Outcome, Rounds, Rule
from hcnb.labels.sentences import counted, what_was_read
from hcnb.plumbing.checks import MAX_POINTS, brief, one_of, seed_or_fresh, warn_caller, whole_number
from hcnb.plumbing.files import Location
from hcnb.plumbing.matching import match_rows
from hcnb.plumbing.progress import progress

_MAX_ASKED = 500  # in one call of the oracle, so that an exception inside it loses few labels


@dataclass(frozen=True, eq=False, repr=False)
class LabelledPool:
    """`bound` is on the error of `predictions`. `label_bound` is on the error of `labels`."""

    labels: np.ndarray  #: The true label where one was bought, and elsewhere the prediction.
    predictions: np.ndarray  #: The final classifier's prediction for every item.
    bought: np.ndarray  #: The indices of the bought labels, in the order that they were asked for.
    bound: float
    label_bound: float
    meets_target: bool | None  #: It is None if there was no target.
    seed: int
    _sentence: str

    def __repr__(self) -> str:
        return self._sentence


@dataclass(frozen=True, eq=False, repr=False)
class StoredPool:
    """The labels in a pool's file. To go on with the pool, repeat the call that made it."""

    ids: pd.Index
    answers: dict[int, Any]  #: As `Pool.answers`.

    @classmethod
    def of(cls, ledger: Ledger) -> "StoredPool":
        return cls(ledger.items.index, ledger.answers)

    def __repr__(self) -> str:
        return f"A pool of {len(self.ids):,} items, of which {len(self.answers):,} have an answer."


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
        A file for this pool alone, which keeps every batch, label and audit. It needs `ids`.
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
        The file keeps them, and refuses a pool with others. They may not be 0 to size - 1. If they
        are texts, labels may also come by id. An integer key is always an index.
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
        self._goal = Goal.checked(self._size, budget, audit_labels, target, target_of, delta)
        self._fit = fit
        self._rule = rule if callable(rule) else one_of("rule", rule, ("margin", "random"))
        self._batch = 1 if batch is None else whole_number("batch", batch)
        has_seed = seed is not None
        seed = seed_or_fresh(seed)
        declared = Classes()
        declared.declare(classes)

        items = Items.checked(ids, self._size)
        # `fit` scores the items by position, so a shuffled Series of ids is ambiguous.
        match_rows({"fit's scores": range(self._size)}, ids if isinstance(ids, pd.Series) else None)
        self._ledger = Ledger(POOL_FORMAT, items)
        self._was_finished = False
        if path is not None:
            self._use_file(Path(path).expanduser(), items, seed if has_seed else None)
        ledger = self._ledger
        with ledger.editing():
            if ledger.items.are_numbered and not items.are_numbered:
                ledger.rename(items)
            if declared.names:
                ledger.set_classes(declared.names)
            if known is not None:
                self._add_known(known)
            if self._stored_run() is None:
                rounds = Rounds.begin(self._goal, seed, self._names(), ledger)
                ledger.store_run(vars(rounds.run))

    def _stored_run(self) -> dict[str, Any] | None:
        return self._ledger.run_towards(self._goal._asdict())

    def _names(self) -> dict[str, str]:
        return {"fit": _name_of(self._fit), "rule": _name_of(self._rule)}

    def _use_file(self, file: Path, items: Items, seed: int | None) -> None:
        """Start the file, or go on from it. Only ids can show that it is about this pool."""
        is_new = not (file.is_file() and file.stat().st_size)
        saved = None if is_new else Ledger.open(file, POOL_FORMAT)
        is_rescued = saved is not None and saved.items.are_numbered and "rescued" in saved.settings
        lacks_ids = items.are_numbered or (is_new and _are_numbers_as_texts(items.index))
        if lacks_ids and self._fit is not None and not is_rescued:
            raise ValueError(
                "a pool with a path needs ids=, such as file names or database keys, so that its "
                "labels are never taken for another pool's, or for this one in another order. "
                "The row numbers 0 to N - 1 cannot show that"
            )
        if saved is None and self._ledger.create_file(file):
            return
        saved = saved or Ledger.open(file, POOL_FORMAT)  # someone else has just made it
        if saved.items.size != items.size:
            raise ValueError(f"{saved.file} is about a pool of {saved.items.size:,} items")
        if not (items.are_numbered or saved.items.are_numbered or items.are_same(saved.items)):
            raise ValueError(f"{saved.file} is about other ids, or the same in another order")
        self._ledger = saved
        self._warn_of_late_arguments(seed)

    def _warn_of_late_arguments(self, seed: int | None) -> None:
        stored = self._stored_run()
        if stored is None:
            return
        rounds = Rounds(stored, self._ledger)
        rounds.catch_up(self._batch)  # a file of version 1 did not keep its audit's progress
        self._was_finished = rounds.is_finished
        changed = set()
        for role, name in self._names().items():
            if self._fit is not None and stored["names"].get(role, name) != name:
                changed.add(role)
        if seed not in (None, int(stored["seed"])):
            changed.add("seed")
        if changed:
            state = "its result stands" if self._was_finished else "it keeps its seed and its work"
            warn_caller(
                f"{self._ledger.file} holds a run that began with another "
                f"{' and '.join(sorted(changed))}, and {state}. To start afresh, choose a new "
                "path, and pass the old labels as known."
            )

    def _advance(self) -> Rounds:
        """Go on until some labels are pending, or the run is finished."""
        ledger = self._ledger
        while True:
            ledger.refresh()
            before = self._stored_run()
            if before is None:
                raise ValueError(f"{ledger.file} no longer holds this run: open it again")
            rounds = Rounds(before, ledger)
            if rounds.pending or rounds.is_finished:
                return rounds
            # Training may take hours, so it runs outside the lock. If someone else has moved the
            # run on by the time it ends, their step stands and ours is dropped.
            rounds.advance(Learner(self._fit, self._size, ledger.classes), self._rule, self._batch)
            with ledger.editing():
                if before in ledger.runs:
                    ledger.store_run(vars(rounds.run))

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

        A wrong class number refuses the whole batch, whose other numbers may be shifted too.

        Parameters
        ----------
        labels : mapping or Series
            Class numbers or names. "cannot-label" is the same as `skip`.
        correct : bool
            True lets a label replace an earlier one. The change is logged.
        unasked : bool
            True accepts labels for items that were never handed out.
        """
        self._ledger.refresh()
        check_looked_up_by_position(self._ledger, "labels", labels)
        self._add("labels", labels, correct, unasked)

    def skip(self, indices: Iterable[int], correct: bool = False) -> None:
        """Mark items that cannot be labelled. Each uses up a label, and counts as an error.

        With `correct=True`, this withdraws any label that they have.
        """
        keys = [indices] if np.isscalar(indices) else list(indices)
        with self._ledger.editing():
            self._ledger.add(dict.fromkeys(positions_of(self._ledger, "indices", keys)), correct)

    @property
    def answers(self) -> dict[int, Any]:
        """Each label by index. It is None where an item cannot be labelled."""
        self._ledger.refresh()
        return dict(self._ledger.answers)

    def _add(self, source: str, labels: Any, correct: bool = False, unasked: bool = False) -> None:
        ledger = self._ledger
        with ledger.editing():
            batch, problems, listed = read_batch(ledger, source, labels, correct)
            if not unasked:
                ledger.check_asked(batch, listed)
            self._check_classes(batch)
            refused = set() if correct else set(ledger.contradictions(batch))
            ledger.add({at: label for at, label in batch.items() if at not in refused}, correct)
        if problems:
            raise ValueError(problems[0])
        if refused:
            raise ledger.refusal(batch, sorted(refused))

    def _add_known(self, known: Any) -> None:
        ledger = self._ledger
        batch, problems, _ = read_batch(ledger, "known", known)
        if problems:
            raise ValueError(problems[0])
        # After a known label is corrected, the same call still has the old one, and must work.
        for position in ledger.corrected():
            batch.pop(position, None)
        stored = self._stored_run()
        if stored and stored["audit"] and batch.keys() - ledger.answers.keys():
            raise ValueError(f"{ledger.file} holds an audit, so known cannot add labels to it")
        differing = ledger.contradictions(batch)
        if differing:
            raise ValueError(f"known and {ledger.file} give item {differing[0]} different labels")
        ledger.add(batch)

    def _check_classes(self, batch: dict[int, Answer]) -> None:
        """In training, `fit` fails on a mistyped class. In an audit, only this check sees one.

        The whole batch is refused, since its other labels may be numbered in the same wrong way.
        """
        stored = self._stored_run()
        if self._ledger.classes or not stored or not stored["audit"]:
            return
        known = {None, 0, 1, *stored["classifier"]["classes"], *self._ledger.answers.values()}
        for position, label in batch.items():
            if label not in known:
                raise ValueError(
                    f"item {position} has the label {shown(label)}, which is not among the classes "
                    f"so far, {brief(repr(stored['classifier']['classes']))}. Correct the batch, "
                    "or list every class in classes= if this is a new one"
                )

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
        # In decimals, since in floats three times 0.05 is not 0.15.
        spent = min(1.0, float(sum(Decimal(repr(delta)) for delta in deltas)))
        sentences = [
            f"With probability at least {percent(spent)}%, the final classifier's error on these "
            f"{self._size:,} items is at most {rounded(outcome.bound)}, and the share of wrong "
            f"labels is at most {rounded(outcome.label_bound)}.",
            what_was_read(f"{bought:,} labels in all", self._ledger),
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
            verb = "meets" if outcome.meets_target else "misses"
            sentences.append(f"{subject} {verb} the target.")
        if self._was_finished:
            sentences.append(
                "This is a stored result: the classifier comes from an earlier call's fit, rule "
                "and seed."
            )
        return " ".join(sentences)

    # For label_pool

    def _ask(self, oracle: Callable[[np.ndarray], Any], indices: list[int]) -> None:
        answer = oracle(np.array(indices))
        try:
            check_looked_up_by_position(self._ledger, "oracle's answer", answer)
            self._add("oracle", oracle_labels(answer, indices, self._ledger.ids(indices)))
        except ValueError as error:
            vars(error)["refused"] = indices, answer
            error.add_note(
                "Its .refused holds the indices that were asked, and the oracle's answer"
            )
            raise
        missing = set(indices) - self.answers.keys()
        if missing:
            raise ValueError(f"oracle gives no label for item {min(missing)}")

    def _rescue(self, error: BaseException) -> None:
        """Say on an exception where the labels are, after saving them somewhere if need be."""
        ledger = self._ledger
        vars(error)["bought"] = dict(ledger.answers)
        if not ledger.answers:
            return
        file = ledger.file if ledger.is_saved else None
        if file is None:
            spare = Path(tempfile.gettempdir(), f"hcnb-labels-{secrets.token_hex(4)}.json")
            with suppress(OSError):
                # It is opened at once, by the same call, and so it needs no ids.
                replace(ledger, settings={"rescued": True}).save_copy(spare)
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
    **options: Any,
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
        As for `Pool`. The `options` are its keywords, such as `batch`, `path` and `ids`.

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
    pool = Pool(fit, size, budget, target, delta, seed, **options)
    total = None if budget is None else pool._goal.limit
    with progress("Labels", total=total, unit="label") as bar:
        try:
            while pending := pool.next():
                pool._ask(oracle, pending if options.get("batch") else pending[:_MAX_ASKED])
                bar.update(len(pool.answers) - bar.n)
            return pool.result
        except BaseException as error:
            pool._rescue(error)
            raise


def _are_numbers_as_texts(ids: pd.Index) -> bool:
    return all(name == str(position) for position, name in enumerate(ids))


def _narrowed(classes: np.ndarray) -> np.ndarray:
    """Turn an array of objects into one of numbers or of texts, unless it has both."""
    values = classes.tolist()
    return np.array(values) if len(set(map(type, values))) == 1 else classes


def _name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    return getattr(function, "__qualname__", type(function).__qualname__)
