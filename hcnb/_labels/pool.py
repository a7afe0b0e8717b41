"""Label a pool: buy labels actively, train through the user's own `fit`, and audit the result."""

import math
import secrets
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from hcnb._bounds.certificate import percent, rounded
from hcnb._checks import MAX_POINTS, as_array, index_of, one_of, probability, refuse, whole_number
from hcnb._files import Location, array_digest, dump_document, parse_document
from hcnb._labels.audit import Audit, decode, encode
from hcnb._labels.plan import MAX_LABELS, AuditPlan, plan_audit
from hcnb._progress import progress

FORMAT, VERSION = "hcnb-labels", 1
Rule = Callable[[np.ndarray, np.ndarray, int, np.random.Generator], ArrayLike]
_FIRST_LABELS, _GROWTH = 100, 0.2
_MAX_ASKED = 500  # in one call of the oracle, so that an exception inside it loses few labels
_AUDIT_SHARE = 0.35  # of a budget
_DESIGN = (0.25, 0.4)  # mild, because active learning leaves few errors among the doubtful items
_DELTA_SHARE = 0.15  # of what is left of delta, for each sequential audit


@dataclass(frozen=True, eq=False, repr=False)
class LabelledPool:
    """`bound` covers the error of `predictions`, and so also the share of wrong `labels`."""

    labels: np.ndarray  # those bought, and else the final classifier's
    predictions: np.ndarray  # the final classifier's, on every item
    bought: np.ndarray  # indices, in the order that they were asked
    bound: float
    meets_target: bool | None  # None with no target
    seed: int
    _delta: float

    def __repr__(self) -> str:
        verdict = {None: "", True: " That meets the target.", False: " That misses the target."}
        return (
            f"With probability at least {percent(self._delta)}%, the final classifier's error on "
            f"these {len(self.labels):,} items is at most {rounded(self.bound)}, "
            f"and so is the share of wrong labels. This reads {len(self.bought):,} labels in all, "
            f"and says nothing about unseen data.{verdict[self.meets_target]}"
        )


def label_pool(
    fit: Callable[[np.ndarray, np.ndarray], ArrayLike],
    oracle: Callable[[np.ndarray], ArrayLike],
    size: int,
    budget: int | None = None,
    target: float | None = None,
    delta: float = 0.05,
    seed: int | None = None,
    *,
    rule: str | Rule = "margin",
    audit_labels: int | None = None,
    known: Mapping[int, int] | None = None,
    path: Location | None = None,
) -> LabelledPool:
    """A label for every item of a pool, with a bound on their error, from few true labels.

    Parameters
    ----------
    fit : callable
        `fit(indices, labels)` trains on those items, and returns `size` x classes scores.
    oracle : callable
        `oracle(indices)` returns their true classes, from 0, for up to 500 items at a time. No
        item is asked twice.
    size : int
        The number of items.
    budget, target : int and float
        The most labels to use in all, and the error to certify. It stops at whichever comes
        first, and needs at least one.
    delta : float
        The probability that the bound fails.
    seed : int, optional
        Fresh unless given.
    rule : "margin", "random" or callable
        `rule(scores, unlabelled, count, rng)` returns up to `count` of the `unlabelled` indices.
    audit_labels : int, optional
        How much of the budget is kept for the audit; 35% by default.
    known : mapping, optional
        Labels that you already have, by index. They count towards the budget.
    path : path, optional
        A file for this pool alone, which keeps the labels and the audit in progress. The same call
        goes on from it. With none, an exception or Ctrl-C saves a temporary one, and its message
        names that file. The labels are also the exception's `.bought`.

    Returns
    -------
    LabelledPool
        With `.labels`, `.predictions`, `.bought`, `.bound`, `.meets_target` and `.seed`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 5000)
    >>> def fit(indices, labels):
    ...     return np.outer(x - x[indices][labels == 0].max(), [-1, 1])
    >>> result = label_pool(fit, lambda indices: x[indices] > 0.3, 5000, budget=600, seed=0)
    >>> len(result.bought), result.bound < 0.02
    (600, True)
    """
    size, delta = whole_number("size", size, maximum=MAX_POINTS), probability("delta", delta)
    if budget is None and target is None:
        raise ValueError("label_pool needs a budget, a target or both")
    target = None if target is None else probability("target", target)
    seed = None if seed is None else whole_number("seed", seed, minimum=0)
    limit = size if budget is None else min(size, whole_number("budget", budget, minimum=2))
    reserve = 0 if budget is None else min(MAX_LABELS, math.ceil(_AUDIT_SHARE * limit), limit - 1)
    if audit_labels is not None:
        if budget is None:
            raise refuse("audit_labels", audit_labels, "left out where there is no budget")
        reserve = whole_number("audit_labels", audit_labels, maximum=min(MAX_LABELS, limit - 1))
    if not callable(rule):
        one_of("rule", rule, ("margin", "random"))
    file = None if path is None else Path(path).expanduser()
    with progress("Labels", total=budget and limit, unit="label") as bar:
        run = _Run(fit, oracle, size, rule, file, bar, limit, reserve, target)
        run.resume({} if known is None else known, delta, seed)
        try:
            bound = run.finish()
        except BaseException as error:
            run.rescue(error)
            raise
    bought, labels = run.arrays()
    filled = run.predictions.copy()
    filled[bought] = labels
    meets_target = None if target is None else bound <= target
    return LabelledPool(
        filled, run.predictions, bought, bound, meets_target, run.state["seed"], delta
    )


def margins_of(scores: np.ndarray) -> np.ndarray:
    top = np.partition(scores, -2, axis=1)[:, -2:]
    return top[:, 1] - top[:, 0]


def fixed_audit(margins: np.ndarray, count: int, labelled: np.ndarray, seed: int) -> AuditPlan:
    return plan_audit(margins, count, labelled, seed, design=_DESIGN)


@dataclass
class _Run:
    fit: Callable[[np.ndarray, np.ndarray], ArrayLike]
    oracle: Callable[[np.ndarray], ArrayLike]
    size: int
    rule: str | Rule
    file: Path | None
    bar: tqdm
    limit: int  # of all the labels
    reserve: int  # for the last audit
    target: float | None

    def resume(self, known: Mapping[int, int], delta: float, seed: int | None) -> None:
        """An interrupted audit is replayed, so that it costs neither more labels nor more delta."""
        settings = [self.limit, self.reserve, self.target, delta]
        self.state: dict[str, Any] = {
            "settings": settings,
            "seed": secrets.randbits(53) if seed is None else seed,
            "delta_left": delta,
            "audit_at": 3 / (self.target or 1),  # about half of the shortest audit
            "frozen": None,  # the classifier under audit
        }
        self.answers: dict[int, int] = {}
        if self.file and self.file.exists():
            saved = parse_document(self.file, {FORMAT: VERSION})
            if saved["size"] != self.size:
                raise ValueError(f"{self.file} is about a pool of {saved['size']:,} items")
            self.answers = dict(saved["labels"])
            if saved["state"]["settings"] == settings:
                self.state = saved["state"]
        self._add_known(known)
        frozen = self.state["frozen"]
        self.bought = dict([*self.answers.items()][: frozen["labels"] if frozen else None])
        self.bar.update(len(self.bought))
        self._save(self.file)  # so that a folder which cannot be written costs no label

    def _add_known(self, known: Mapping[int, int]) -> None:
        if not hasattr(known, "items"):
            raise ValueError(f"known is a {type(known).__name__}: it must map indices to labels")
        for key, value in known.items():
            index = whole_number("an index of known", key, 0, self.size - 1)
            label = _class_index("known", value)
            if self.state["frozen"] and index not in self.answers:
                raise ValueError(f"{self.file} holds an audit, so known cannot add labels to it")
            if self.answers.setdefault(index, label) != label:
                raise ValueError(f"known and {self.file} give item {index} different labels")
        if (count := len(self.answers)) > self.limit:
            raise refuse("budget", self.limit, f"at least the {count:,} labels already known")

    def finish(self) -> float:
        """Train in rounds, with sequential audits between them if there is a target."""
        training, target, state = self.limit - self.reserve, self.target, self.state
        is_one_round = self.rule == "random" and target is None
        first = training if is_one_round else min(_FIRST_LABELS, math.ceil(training / 3))
        self._buy(self._select(first - len(self.bought), "random"))
        while True:
            self._fit()
            if len(self.bought) >= training:
                return self._last_audit()
            if target is not None and len(self.bought) >= state["audit_at"]:
                audit = self._sequential_audit(target, training)
                if audit.verdict == "certified" or len(self.bought) == self.limit < self.size:
                    return audit.upper
                wait = 2 if audit._forecast()[0] > 3 * target else 1.3
                left = (1 - _DELTA_SHARE) * state["delta_left"]
                state.update(delta_left=left, audit_at=wait * len(self.bought), frozen=None)
                self._fit()  # its labels are training labels now
            count = min(math.ceil(_GROWTH * len(self.bought)), training - len(self.bought))
            self._buy(self._select(count, self.rule))

    def _freeze(self) -> tuple[np.ndarray, dict[int, bool], int]:
        """Keep the classifier for an audit. Returns its margins, its known errors and a seed."""
        self.state["frozen"] = frozen = self.state["frozen"] or {
            "labels": len(self.bought),
            "predictions": encode(self.predictions),
            "margins": encode(margins_of(self.scores), "<f8"),
        }
        self._save(self.file)
        margins = decode(frozen["margins"], "<f8")
        errors = {n: bool(label != self.predictions[n]) for n, label in self.bought.items()}
        return margins, errors, int(self._stream(b"audit").integers(2**53))

    def _sequential_audit(self, target: float, training: int) -> Audit:
        """It is abandoned when finishing looks dearer than more training and another audit."""
        margins, errors, seed = self._freeze()
        delta = _DELTA_SHARE * self.state["delta_left"]
        audit = Audit(margins, None, target, delta, seed, known=errors)
        shortest = audit.labels_needed or 0
        affordable = 0.5 * len(self.bought) + 3 * shortest
        while audit.verdict != "certified" and len(self.bought) < self.limit:
            needed = audit._forecast(forgiven=1)[1]  # one early error should not end it
            is_dear = audit.verdict == "refuted" or needed is None or needed > affordable
            if is_dear and len(self.bought) <= training:
                break
            count = max(10, shortest // 20, min(audit.labels // 4, (needed or 0) // 2))
            asked = np.array(audit.next(min(count, self.limit - len(self.bought))))
            wrong = self._buy(asked) != self.predictions[asked]
            audit.record(dict(zip(asked.tolist(), wrong.tolist(), strict=True)))
        return audit

    def _last_audit(self) -> float:
        margins, errors, seed = self._freeze()
        known, count = sum(errors.values()), min(MAX_LABELS, self.limit - len(self.bought))
        if not count:
            return (known + self.size - len(self.bought)) / self.size
        plan = fixed_audit(margins, count, self.arrays()[0], seed)
        wrong = self._buy(plan.indices) != self.predictions[plan.indices]
        return plan.bound(wrong, known, self.state["delta_left"])

    def _stream(self, purpose: bytes) -> np.random.Generator:
        """Keyed on the items bought so far: no audit may reuse the draws that chose any of them."""
        key = *purpose, *bytes.fromhex(array_digest(self.arrays()[0]))
        return np.random.default_rng(np.random.SeedSequence(self.state["seed"], spawn_key=key))

    def _select(self, count: int, rule: str | Rule) -> np.ndarray:
        if count <= 0:
            return np.empty(0, np.int64)
        rng = self._stream(b"selection")
        unlabelled = rng.permutation(np.delete(np.arange(self.size), self.arrays()[0]))
        picked = unlabelled[:count]
        if rule == "margin":  # half of the nearest, which are then less alike
            nearest = np.argsort(margins_of(self.scores[unlabelled]), kind="stable")[: 2 * count]
            picked = unlabelled[np.sort(nearest)[:count]]
        elif callable(rule):
            picked = as_array("the rule's result", rule(self.scores, unlabelled.copy(), count, rng))
            usable = len(np.intersect1d(picked, unlabelled))
            if picked.shape != (usable,) or usable > count:
                raise ValueError(f"rule must return at most {count} distinct unlabelled indices")
        others = unlabelled[~np.isin(unlabelled, picked)]
        return np.append(picked.astype(np.int64), others[: count - len(picked)])

    def _buy(self, indices: np.ndarray) -> np.ndarray:
        new = [index for index in indices.tolist() if index not in self.answers]
        self.bar.update(len(indices) - len(new))
        for start in range(0, len(new), _MAX_ASKED):
            self._ask(asked := new[start : start + _MAX_ASKED])
            self._save(self.file)
            self.bar.update(len(asked))
        self.bought.update((index, self.answers[index]) for index in indices.tolist())
        return np.array([self.answers[index] for index in indices.tolist()])

    def _ask(self, indices: list[int]) -> None:
        answer: Any = self.oracle(np.array(indices))
        if (index := index_of(answer)) is not None and sorted(index) == sorted(indices):
            answer = answer.loc[indices]
        labels = answer.to_numpy() if index is not None else answer
        if not hasattr(labels, "__len__") or len(labels) != len(indices):
            raise refuse("oracle's answer", answer, f"{len(indices)} labels, one for each index")
        for item, label in zip(indices, labels, strict=True):
            with suppress(ValueError):  # one bad label must not lose the others
                self.answers[item] = _class_index("oracle", label)
        for item, label in zip(indices, labels, strict=True):
            if item not in self.answers:
                _class_index(f"oracle, for item {item},", label)

    def _fit(self) -> None:
        if frozen := self.state["frozen"]:
            self.predictions = decode(frozen["predictions"]).astype(np.int64)
            return
        scores = as_array("fit's result", self.fit(*self.arrays()))
        classes = max(2, 1 + max(self.bought.values()))
        if scores.ndim != 2 or len(scores) != self.size or scores.shape[1] < classes:
            raise ValueError(
                f"fit returns shape {scores.shape}: it must return {self.size:,} rows, with a "
                f"column for every class (at least {classes}), even one that it has not yet seen"
            )
        if scores.dtype.kind not in "biuf" or not (scores < np.inf).all():
            raise ValueError("fit returns NaN, infinity or something else than numbers as scores")
        self.scores = np.maximum(scores, -1e300, dtype=float)  # a copy, with no log of 0
        self.predictions = self.scores.argmax(axis=1)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([*self.bought], np.int64), np.array([*self.bought.values()], np.int64)

    def _save(self, file: Path | None) -> None:
        if file:
            labels = [*(self.bought | self.answers).items()]
            content = {"size": self.size, "labels": labels, "state": self.state}
            dump_document(FORMAT, VERSION, content, file)

    def rescue(self, error: BaseException) -> None:
        vars(error)["bought"] = dict(self.answers)
        if not self.answers:
            return
        where = "could not be saved: they are this exception's .bought"
        for file in filter(
            None,
            [self.file, Path(tempfile.gettempdir(), f"hcnb-labels-{secrets.token_hex(4)}.json")],
        ):
            with suppress(OSError):
                self._save(file)
                where = f"are kept: to go on, repeat the call with path={str(file)!r}"
                break
        error.add_note(f"The {len(self.answers):,} labels bought so far {where}")


def _class_index(source: str, label: Any) -> int:
    with suppress(TypeError, ValueError, RuntimeError):
        value = label.item() if hasattr(label, "item") else label
        if not np.ma.is_masked(label) and value >= 0 and value % 1 == 0:
            return int(value)
    raise ValueError(f"{source} gives the label {label}: it must be a class index, from 0")
