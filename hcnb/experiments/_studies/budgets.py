"""Label budgets: `label_pool` on the paper's network, with each rule at each budget."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from hcnb._bounds.coreset import frank_wolfe
from hcnb._files import array_digest
from hcnb._labels.pool import label_pool
from hcnb._labels.rounds import fixed_audit, margins_of
from hcnb._posterior._models.runtime import isolated
from hcnb._posterior.losses import loss_matrix
from hcnb._posterior.noise import Stream, generator
from hcnb._posterior.posterior import fit_posterior
from hcnb.experiments import _mlp
from hcnb.experiments._parameters import Parameters
from hcnb.experiments._studies.rows import Found, Row, round_up, settings_columns
from hcnb.experiments._studies.workspace import Workspace

_RULES = ("margin", "coreset", "random")
_DELTA = 0.05
_TARGET = 0.01  # the margin rule also runs with no budget, until it certifies this error
# Each budget as a share of the largest, and the share of that budget which the audit gets.
_SPLITS = ((1 / 60, 0.4), (1 / 10, 1 / 3), (1 / 3, 0.3), (1, 0.5))
_SMALLEST_BUDGET = 5
_REPLAYS = 12  # audits of each final network
_BATCH = 100
_PREDICTION_BATCH = 1024
_LEARNING_RATE = 1e-3
_MIN_CANDIDATES = 2000
_CANDIDATES_PER_LABEL = 4


def measure(work: Workspace) -> dict[str, Any]:
    rules = {rule: work.cached(_try_rule, rule) for rule in _RULES}
    return {"points": len(work.data.images), "delta": _DELTA, "rules": rules}


def _try_rule(work: Workspace, rule: str) -> list[Row]:
    truth = work.data.full[1]
    seed = work.settings.seed
    learner = _Learner(work)
    chooser = learner.by_coreset if rule == "coreset" else rule
    outcomes = []
    for goal in _goals(work.settings.labels, rule):
        learner.restart()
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


def _goals(largest_budget: int, rule: str) -> list[dict[str, Any]]:
    """The arguments of `label_pool` that say when to stop, for each call."""
    goals: list[dict[str, Any]] = []
    for share, audit_share in _SPLITS:
        if share * largest_budget >= _SMALLEST_BUDGET:
            budget = round(share * largest_budget)
            goals.append({"budget": budget, "audit_labels": round(audit_share * budget)})
    if rule == "margin":
        goals.append({"target": _TARGET})
    return goals


def _mean_bound(learner: "_Learner", wrong: np.ndarray, audit_labels: int, seed: int) -> float:
    """The luck of a single audit would hide the differences between the rules."""
    margins = margins_of(learner.scores)
    known_errors = wrong[learner.indices].sum()
    bounds = []
    for audit_seed in generator(seed, Stream.SPOT_CHECK).integers(2**53, size=_REPLAYS):
        audit = fixed_audit(margins, audit_labels, learner.indices, audit_seed)
        bounds.append(audit.bound(wrong[audit.indices], known_errors, _DELTA))
    return float(np.mean(bounds))


class _Learner:
    """Each round goes on from the last one's weights.

    The budgets share their first rounds, so each round is kept, under a digest of its history.
    """

    def __init__(self, work: Workspace) -> None:
        self._inputs = work.data.full[0]
        self._settings = work.settings
        self._device = work.device
        self._rounds: dict[str, tuple[nn.Module, np.ndarray]] = {}
        self._picks: dict[tuple[str, int], np.ndarray] = {}

    def restart(self) -> None:
        self._history = ""
        self._model = _mlp.initialise(_mlp.build_mlp(), self._settings.seed).to(self._device)

    def fit(self, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        self.indices = indices
        self._train = self._inputs[indices], labels
        self._history = array_digest(np.array(self._history), indices)
        if self._history not in self._rounds:
            with isolated():
                model = self._trained(copy.deepcopy(self._model))
                self._rounds[self._history] = model, self._scores_of(model)
        self._model, self.scores = self._rounds[self._history]
        return self.scores

    def _trained(self, model: nn.Module) -> nn.Module:
        """Adam, until a pass over the labels makes no mistake."""
        like = next(model.parameters())
        inputs, labels = (torch.from_numpy(part).to(like) for part in self._train)
        optimiser = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
        rng = generator(self._settings.seed, Stream.BATCHES, len(labels))
        for _ in range(self._settings.epochs):
            mistakes = 0
            for batch in torch.from_numpy(rng.permutation(len(labels))).split(_BATCH):
                logits = model(inputs[batch])[:, 0]
                optimiser.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
                optimiser.step()
                mistakes += int(((logits > 0) != labels[batch]).sum())
            if not mistakes:
                break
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
        """The points that Frank-Wolfe picks on the pseudo-losses, run again until there are enough.

        Only points near the boundary are run, since the draws agree on the others.
        """
        key = self._history, count
        if key not in self._picks:
            settings = self._settings
            size = max(_MIN_CANDIDATES, _CANDIDATES_PER_LABEL * count)
            near = unlabelled[np.argsort(margins_of(scores[unlabelled]), kind="stable")[:size]]
            posterior = fit_posterior(self._model, self._train, settings.sigma)
            pseudo_labelled = self._inputs[near], scores[near].argmax(axis=1)
            matrix = loss_matrix(posterior, pseudo_labelled, settings.draws, settings.seed, "plain")
            losses = np.asarray(matrix)
            picked = np.zeros(len(near), bool)
            while picked.sum() < count and losses.any():
                picked |= frank_wolfe(losses, count - int(picked.sum())).weights > 0
                losses[picked] = 0
            self._picks[key] = near[picked]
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
