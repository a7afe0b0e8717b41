"""From an audit's ledger to its bounds and its verdict. Nothing here changes the ledger."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hcnb.labels.classes import spelling
from hcnb.labels.items import unpack
from hcnb.labels.ledger import Answer, Ledger
from hcnb.labels.order import Order
from hcnb.labels.requirements import ROW_TYPES, SIGNS, ErrorRow, Group, Losses, Row
from hcnb.plumbing.files import array_digest


class Setup:
    """What was fixed when an audit began, unpacked from its ledger's settings.

    The `model` is empty unless the audit is a classifier's. Only then are there predictions.
    """

    def __init__(self, ledger: Ledger) -> None:
        settings = ledger.settings
        self.ledger = ledger
        self.targets: dict[str, float] = settings["targets"]
        self.delta: float = settings["delta"]
        self.seed = int(settings["seed"])
        self.known: list[int] = settings["known"]
        self.model: dict[str, Any] = settings["model"] or {}
        self.source: dict[str, Any] = self.model.get("source") or {}  # if a file began it
        self.model_name: str | None = self.source.get("name") or self.source.get("file")
        self.has_groups = bool(self.model.get("groups"))
        self.metrics = [metric for metric in SIGNS if metric in self.targets] or ["error"]
        self.is_only_about_error = self.targets.keys() <= {"error"}
        self.is_about_overall_error = self.is_only_about_error and not self.has_groups

    @cached_property
    def order(self) -> Order:
        return Order.from_content(self.ledger.settings["order"], self.known)

    def unanswered(self, steps: int) -> list[int]:
        """The items with no answer, among the first `steps` of the order."""
        start = self.order.positions[:steps]
        return start[~np.isin(start, list(self.ledger.answers))].tolist()

    @cached_property
    def predictions(self) -> np.ndarray:
        """Each item's predicted class, as its number among the ledger's classes."""
        return unpack(self.model["predictions"])

    @cached_property
    def predictions_digest(self) -> str:
        """The SHA-256 of each item's predicted class, whatever numbers the classes were given."""
        codes, numbers = pd.factorize(self.predictions)
        names = [spelling(self.ledger.classes[number]) for number in numbers]
        content = json.dumps(names) + array_digest(codes.astype("<u4"))
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def positive(self) -> Any:
        """The name of the positive class, or None if there is none."""
        number = self.model.get("positive")
        return None if number is None else self.ledger.classes[number]

    @cached_property
    def everything(self) -> Group:
        positive = self.model["positive"]
        is_flagged = None if positive is None else self.predictions == positive
        return Group("all", self.order, is_flagged)

    @cached_property
    def groups(self) -> list[Group]:
        if not self.has_groups:
            return [self.everything]
        is_flagged = self.everything.is_flagged
        stored = self.model["groups"]
        # A group of several columns is named by a tuple, which JSON has turned into a list.
        names = [tuple(name) if isinstance(name, list) else name for name in stored["names"]]
        orders = self.order.split(unpack(stored["of"]), len(names))
        return [Group(name, order, is_flagged) for name, order in zip(names, orders, strict=True)]

    def loss(self, position: int, answer: Answer) -> float:
        """A text is a label, whose loss is 1 if the prediction differs. A number is a loss."""
        if isinstance(answer, str):
            return float(answer != str(self.ledger.classes[self.predictions[position]]))
        return math.nan if answer is None else float(answer)

    def positive_class_loss(self, position: int, answer: Answer) -> float:
        """The loss is 1 for a false positive or a false negative."""
        if not isinstance(answer, str):
            return math.nan
        is_flagged = self.predictions[position] == self.model["positive"]
        is_positive = answer == str(self.positive)
        return float(is_flagged != is_positive)


class Findings:
    """What some answers say about the model. Each bound is computed when it is first needed."""

    def __init__(self, setup: Setup, answers: Mapping[int, Answer]) -> None:
        self.setup = setup
        self.answers = dict(answers)  # a copy, since the ledger's may change before we use them
        self.revision = setup.ledger.revision

    def _losses(self, loss: Callable[[int, Answer], float]) -> Losses:
        answers = self.answers
        values = np.full(self.setup.ledger.items.size, math.nan)
        values[list(answers)] = [loss(position, answer) for position, answer in answers.items()]
        skipped = [position for position, answer in answers.items() if answer is None]
        return Losses(values, skipped)

    @cached_property
    def overall(self) -> ErrorRow:
        """The mean loss over the whole pool."""
        setup = self.setup
        everything = Group("all", setup.order)
        target = setup.targets.get("error")
        losses = self._losses(setup.loss)
        return ErrorRow(everything, "error", target, losses, setup.delta, setup.delta)

    @cached_property
    def rows(self) -> list[Row]:
        """A row for each requirement in each group."""
        setup = self.setup
        if setup.is_about_overall_error:
            return [self.overall]
        # A wrong "certified" needs every unmet row to be certified, so each row gets all of delta.
        # A wrong "refuted" needs only one row, so the bounds that can refute share delta.
        refuting_delta = setup.delta / (len(setup.groups) * len(setup.metrics))
        return [
            self._row(group, metric, setup.targets.get(metric), refuting_delta)
            for group in setup.groups
            for metric in setup.metrics
        ]

    @cached_property
    def whole_pool(self) -> list[Row]:
        """Each metric over all the groups. These rows have no target, and so no verdict."""
        setup = self.setup
        return [self._row(setup.everything, metric, None, setup.delta) for metric in setup.metrics]

    def _row(self, group: Group, metric: str, target: float | None, refuting_delta: float) -> Row:
        losses = self.overall.losses if metric == "error" else self._mistakes
        return ROW_TYPES[metric](group, metric, target, losses, self.setup.delta, refuting_delta)

    def labels_in(self, group: Group) -> int:
        """How many of its items have a label, with those that were known beforehand."""
        losses = self.overall.losses.values[group.order.positions]
        known = self.overall.losses.values[group.order.known]
        return int(np.isfinite(losses).sum() + np.isfinite(known).sum())

    @cached_property
    def _mistakes(self) -> Losses:
        return self._losses(self.setup.positive_class_loss)

    @cached_property
    def labels(self) -> int:
        """How many items have a label, without those that were known beforehand."""
        fresh = self.answers.keys() - self.setup.known
        return sum(self.answers[position] is not None for position in fresh)

    @property
    def verdict(self) -> str:
        verdicts = {row.verdict for row in self.rows}
        if "refuted" in verdicts:
            return "refuted"
        return "open" if "open" in verdicts else "certified"

    @property
    def labels_needed(self) -> int | None:
        """Roughly how many more labels would certify every row. None if one looks out of reach."""
        verdict = self.verdict
        if verdict == "certified":
            return 0
        if verdict == "refuted" or not self.setup.targets:
            return None
        open_rows = [row for row in self.rows if row.verdict == "open"]
        last_items = [row.last_needed(row.target) for row in open_rows if row.target]
        if None in last_items:
            return None
        last_step = np.flatnonzero(np.isin(self.setup.order.positions, np.array(last_items)))[-1]
        return len(self.setup.unanswered(steps=int(last_step) + 1)) or None
