"""The long runs of `label_pool` on the paper's network: each rule at each budget, and a target."""

import copy
from dataclasses import dataclass, field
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
from hcnb.experiments import _mlp, _pipeline
from hcnb.experiments._data import Images
from hcnb.experiments._parameters import RunParameters
from hcnb.experiments._settings import Settings

RULES = ("margin", "coreset", "random")
DELTA, TARGET = 0.05, 0.01
# Each budget as a share of the largest, and the share of it that the audit gets.
_SPLITS = ((1 / 60, 0.4), (1 / 10, 1 / 3), (1 / 3, 0.3), (1, 0.5))
_REPLAYS, _BATCH, _LEARNING_RATE = 12, 100, 1e-3
_MIN_CANDIDATES, _CANDIDATES_PER_LABEL = 2000, 4


def run_rule(data: Images, settings: Settings, params: RunParameters, rule: str) -> dict[str, Any]:
    truth, learner, rows = data.full[1], _Learner(data, settings, params), []
    plans: list[dict[str, Any]] = [
        {"budget": (budget := round(share * settings.labels)), "audit_labels": round(kept * budget)}
        for share, kept in _SPLITS
        if share * settings.labels >= 5
    ]
    for plan in plans + [{"target": TARGET}] * (rule == "margin"):
        learner.restart()
        chooser = learner.by_coreset if rule == "coreset" else rule
        result = label_pool(
            learner.fit,
            truth.take,
            len(truth),
            delta=DELTA,
            seed=settings.seed,
            rule=chooser,
            **plan,
        )
        wrong, trained = result.predictions != truth, learner.indices
        counts = {"labels": len(result.bought), "audit_labels": len(result.bought) - len(trained)}
        row = counts | {"target": plan.get("target"), "error": wrong.mean(), "bound": result.bound}
        if "budget" in plan:  # one audit's luck would hide the differences between the rules
            seeds = generator(settings.seed, Stream.SPOT_CHECK).integers(2**53, size=_REPLAYS)
            margins = margins_of(learner.scores)
            audits = [fixed_audit(margins, counts["audit_labels"], trained, s) for s in seeds]
            bounds = [a.bound(wrong[a.indices], wrong[trained].sum(), DELTA) for a in audits]
            row["mean_bound"] = np.mean(bounds)
        rows.append(row)
    return {"runs": rows}


@dataclass
class _Learner:
    """Goes on from the last round's weights. Runs share their first rounds, which are kept."""

    data: Images
    settings: Settings
    params: RunParameters
    _rounds: dict[str, tuple[nn.Module, np.ndarray]] = field(default_factory=dict)
    _picks: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)

    def restart(self) -> None:
        self._history, device = "", _pipeline.pick_device(self.params.device)
        self._model = _mlp.initialise(_mlp.build_mlp(), self.settings.seed).to(device)

    def fit(self, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        self._history = array_digest(np.array(self._history), indices)
        self.indices, self._train = indices, (self.data.full[0][indices], labels)
        if self._history not in self._rounds:
            with isolated():
                self._rounds[self._history] = self._trained(copy.deepcopy(self._model))
        self._model, self.scores = self._rounds[self._history]
        return self.scores

    def _trained(self, model: nn.Module) -> tuple[nn.Module, np.ndarray]:
        """Adam, until a pass over the labels makes no mistake."""
        like = next(model.parameters())
        inputs, labels = (torch.from_numpy(part).to(like) for part in self._train)
        optimiser = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
        rng = generator(self.settings.seed, Stream.BATCHES, len(labels))
        for _ in range(self.settings.epochs):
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
        with torch.no_grad():
            parts = torch.from_numpy(self.data.full[0]).split(1024)
            logits = torch.cat([model(part.to(like)) for part in parts]).cpu().numpy()
        return model, np.hstack([np.zeros_like(logits), logits])

    def by_coreset(
        self, scores: np.ndarray, unlabelled: np.ndarray, count: int, _rng: np.random.Generator
    ) -> np.ndarray:
        """The points that Frank-Wolfe picks on the pseudo-losses, run again until there are enough.

        Only points near the boundary are run, since the draws agree on the others.
        """
        if (key := (self._history, count)) not in self._picks:
            size = max(_MIN_CANDIDATES, _CANDIDATES_PER_LABEL * count)
            near = unlabelled[np.argsort(margins_of(scores[unlabelled]), kind="stable")[:size]]
            posterior = fit_posterior(self._model, self._train, self.settings.sigma)
            pseudo_labelled = self.data.full[0][near], scores[near].argmax(axis=1)
            draws = self.settings.draws, self.settings.seed
            losses = np.asarray(loss_matrix(posterior, pseudo_labelled, *draws, "plain"))
            picked = np.zeros(len(near), bool)
            while picked.sum() < count and losses.any():
                picked |= frank_wolfe(losses, count - int(picked.sum())).weights > 0
                losses[picked] = 0
            self._picks[key] = near[picked]
        return self._picks[key]
