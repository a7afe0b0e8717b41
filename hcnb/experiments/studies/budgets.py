"""Label budgets: `label_pool` on the paper's network, with each rule at each budget."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hcnb.experiments import mlp
from hcnb.experiments.muscle import weak_view
from hcnb.experiments.readers import Parameters
from hcnb.experiments.settings import Settings
from hcnb.experiments.studies.coreset_rule import pick_by_coreset
from hcnb.experiments.studies.rows import Found, Row, round_up, settings_columns
from hcnb.experiments.studies.workspace import Workspace
from hcnb.labels.pool import label_pool
from hcnb.labels.rounds import fixed_audit, margins_of
from hcnb.models.noise import Stream, generator
from hcnb.models.runtime import isolated
from hcnb.plumbing.files import array_digest
from hcnb.posterior import fit_posterior
from hcnb.sampling.losses import loss_matrix

_RULES = ("margin", "coreset", "random")
_DELTA = 0.05
_TARGET = 0.01  # the margin rule also runs with no budget, until it certifies this error
# Each budget as a share of the largest, and the share of that budget which the audit gets.
_SPLITS = ((1 / 60, 0.4), (1 / 10, 1 / 3), (1 / 3, 0.3), (1, 0.5))
_SMALLEST_BUDGET = 5
_REPLAYS = 12  # audits of each final network
_PREDICTION_BATCH = 1024
_MIN_CANDIDATES = 2000
_CANDIDATES_PER_LABEL = 4
_IMAGE = (28, 28, 1)


class Training(NamedTuple):
    """How each round trains. tests/benchmarks/shifts.py chose it, on odd against even digits."""

    shift: int = 2  # the most pixels by which an image moves
    batch: int = 100
    learning_rate: float = 1e-3  # of Adam; it falls to 0 within each round
    least_steps: int = 20  # of an epoch, however few the labels
    last_round: int = 10  # the last round has this many times the steps of another


TRAINING = Training()


def measure(work: Workspace) -> dict[str, Any]:
    rules = {rule: work.cached(_try_rule, rule) for rule in _RULES}
    return {"points": len(work.data.images), "delta": _DELTA, "rules": rules}


def _try_rule(work: Workspace, rule: str) -> list[Row]:
    inputs, truth = work.data.full
    learner = Learner(inputs, work.settings, work.device)
    return run_goals(learner, truth, rule, goals_of(work.settings.labels, rule))


def run_goals(learner: "Learner", truth: np.ndarray, rule: str, goals: list[Row]) -> list[Row]:
    """One call of `label_pool` for each goal."""
    seed = learner.settings.seed
    chooser = learner.by_coreset if rule == "coreset" else rule
    outcomes = []
    for goal in goals:
        learner.restart(goal["budget"] - goal["audit_labels"] if "budget" in goal else None)
        result = label_pool(
            learner.fit, truth.take, len(truth), delta=_DELTA, seed=seed, rule=chooser, **goal
        )
        wrong = result.predictions != truth
        audit_labels = len(result.bought) - len(learner.indices)
        outcome = {
            "labels": len(result.bought),
            "audit_labels": audit_labels,
            "target": goal.get("target"),
            "error": wrong.mean(),
            "bound": result.bound,
        }
        if "budget" in goal:
            outcome["mean_bound"] = _mean_bound(learner, wrong, audit_labels, seed)
        outcomes.append(outcome)
    return outcomes


def goals_of(largest_budget: int, rule: str) -> list[dict[str, Any]]:
    """The arguments of `label_pool` that say when to stop, for each call."""
    goals: list[dict[str, Any]] = []
    for share, audit_share in _SPLITS:
        if share * largest_budget >= _SMALLEST_BUDGET:
            budget = round(share * largest_budget)
            goals.append({"budget": budget, "audit_labels": round(audit_share * budget)})
    if rule == "margin":
        goals.append({"target": _TARGET})
    return goals


def _mean_bound(learner: "Learner", wrong: np.ndarray, audit_labels: int, seed: int) -> float:
    """The luck of a single audit would hide the differences between the rules."""
    margins = margins_of(learner.scores)
    known_errors = wrong[learner.indices].sum()
    bounds = []
    for audit_seed in generator(seed, Stream.SPOT_CHECK).integers(2**53, size=_REPLAYS):
        audit = fixed_audit(margins, audit_labels, learner.indices, audit_seed)
        bounds.append(audit.bound(wrong[audit.indices], known_errors, _DELTA))
    return float(np.mean(bounds))


class Learner:
    """Each round goes on from the last one's weights.

    The budgets share their first rounds, so each round is kept, under a digest of its history.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        settings: Settings,
        device: torch.device,
        training: Training = TRAINING,
    ) -> None:
        self.settings = settings
        self._inputs = inputs
        self._device = device
        self._training = training
        self._rounds: dict[str, tuple[nn.Module, np.ndarray]] = {}
        self._picks: dict[tuple[str, int], np.ndarray] = {}

    def restart(self, final_labels: int | None) -> None:
        """The round with `final_labels` is the last. With a target, no round knows that it is."""
        self._final_labels = final_labels
        self._history = ""
        self._model = mlp.initialise(mlp.build_mlp(), self.settings.seed).to(self._device)

    def fit(self, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        self.indices = indices
        self._train = self._inputs[indices], labels
        steps_per_epoch = math.ceil(len(labels) / self._training.batch)
        steps = self.settings.epochs * max(steps_per_epoch, self._training.least_steps)
        if len(labels) == self._final_labels:
            steps *= self._training.last_round
        self._history = array_digest(np.array(self._history), indices, np.array(steps))
        if self._history not in self._rounds:
            with isolated():
                # Any classifier can be audited, so bfloat16 will do where the processor has it.
                torch.set_float32_matmul_precision("medium")
                model = self._trained(copy.deepcopy(self._model), steps)
                self._rounds[self._history] = model, self._scores_of(model)
        self._model, self.scores = self._rounds[self._history]
        return self.scores

    def _trained(self, model: nn.Module, steps: int) -> nn.Module:
        """Adam on random batches of shifted images."""
        training = self._training
        like = next(model.parameters())
        inputs, labels = (torch.from_numpy(part).to(like) for part in self._train)
        images = inputs.view(-1, *_IMAGE)
        optimiser = torch.optim.Adam(model.parameters(), fused=True)
        rng = generator(self.settings.seed, Stream.BATCHES, len(labels))
        for step in range(steps):
            batch = torch.from_numpy(rng.integers(len(labels), size=training.batch))
            shifted = weak_view(images[batch], training.shift, flip=False, rng=rng)
            logits = model(shifted.flatten(1))[:, 0]
            nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
            optimiser.param_groups[0]["lr"] = training.learning_rate * (1 - step / steps)
            optimiser.step()
            optimiser.zero_grad()
        return model

    @torch.no_grad()
    def _scores_of(self, model: nn.Module) -> np.ndarray:
        """A column for each of the two classes."""
        like = next(model.parameters())
        batches = torch.from_numpy(self._inputs).split(_PREDICTION_BATCH)
        logits = torch.cat([model(batch.to(like)) for batch in batches]).cpu().numpy()
        return np.hstack([np.zeros_like(logits), logits])

    def by_coreset(
        self, scores: np.ndarray, unlabelled: np.ndarray, count: int, _rng: np.random.Generator
    ) -> np.ndarray:
        """The coreset of the pseudo-losses, among the points near the boundary.

        The draws agree on the other points, so they are not run.
        """
        key = self._history, count
        if key not in self._picks:
            settings = self.settings
            size = max(_MIN_CANDIDATES, _CANDIDATES_PER_LABEL * count)
            near = unlabelled[np.argsort(margins_of(scores[unlabelled]), kind="stable")[:size]]
            posterior = fit_posterior(self._model, self._train, settings.sigma)
            pseudo_labelled = self._inputs[near], scores[near].argmax(axis=1)
            losses = loss_matrix(posterior, pseudo_labelled, settings.draws, settings.seed, "plain")
            self._picks[key] = near[pick_by_coreset(losses, count)]
        return self._picks[key]


def rows(found: list[Found], _params: Parameters) -> list[Row]:
    """A row for each rule and goal."""
    table = []
    for record, source in found:
        shared = settings_columns(record.settings)
        shared.update(points=record.values["points"], delta=record.values["delta"], source=source)
        for rule, outcomes in record.values["rules"].items():
            for outcome in outcomes:
                bound = round_up(outcome["bound"])
                table.append({**shared, "rule": rule, **outcome, "bound": bound})
    return table
