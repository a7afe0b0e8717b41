"""Active learning: three strategies each buy labels in rounds, and each round is audited."""

import math
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit

from hcnb.experiments import mlp, pipeline
from hcnb.experiments.readers import Parameters
from hcnb.experiments.studies.coreset_rule import pick_by_coreset
from hcnb.experiments.studies.rows import Found, Row, round_up, settings_columns
from hcnb.experiments.studies.workspace import Workspace
from hcnb.labels.plan import plan_audit
from hcnb.labels.strata import Stratum, max_errors
from hcnb.models.noise import Stream, generator
from hcnb.models.points import Predictions
from hcnb.plumbing.files import Snapshot
from hcnb.plumbing.progress import progress
from hcnb.posterior import fit_posterior
from hcnb.sampling.losses import loss_matrix

_STRATEGIES = ("coreset", "random", "smallest margin")
_ROUNDS = 6
_GROWTH = 10  # the last round has this many times the labels of the first
_CANDIDATES = 5000  # random unlabelled points, among which a strategy chooses
_AUDIT_BUDGET = 1000
_NO_SELECTION = {"picked": math.nan, "pseudo_risk": math.nan, "disputed": math.nan}
_max_errors = cache(max_errors)


def measure(work: Workspace) -> dict[str, Any]:
    """Each strategy's rounds, up to the run's number of labels."""
    last = work.settings.labels
    first = math.ceil(last / _GROWTH)
    counts = np.unique(np.linspace(first, last, _ROUNDS + 1).round())
    batches = np.diff(counts, append=last)  # the last round buys nothing
    rounds: dict[str, list[dict[str, Any]]] = {}
    for strategy in _STRATEGIES:
        rounds[strategy] = []
        labelled = mlp.nested_subset(work.data.training_points, first, work.settings.seed).tolist()
        for batch in progress(strategy, batches, unit="round"):
            outcome = work.cached(_round, strategy, labelled, int(batch))
            labelled = labelled + outcome.pop("next")
            rounds[strategy].append(outcome)
    return {"points": len(work.data.images), "candidates": _CANDIDATES, "rounds": rounds}


def _round(work: Workspace, strategy: str, labelled: list[int], batch: int) -> dict[str, Any]:
    """Train afresh on the labels so far, audit the frozen network, and choose `batch` more."""
    data = work.data
    settings = work.settings
    train, _ = pipeline.labelled_points(data.full, data.training_points, labelled, settings.seed)
    model = mlp.initialise(mlp.build_mlp(), settings.seed).to(work.device)
    mlp.train(model, train, settings.epochs, settings.seed, Snapshot())  # the round is cached
    predicted = pipeline.predictions(model, data.full)
    wrong = predicted.margins <= 0
    outcome: dict[str, Any] = {
        "labels": len(labelled),
        "error": float(wrong.mean()),
        "test_error": float(wrong[data.training_points :].mean()),
        "known_errors": int(wrong[labelled].sum()),
        "strata": _audit(predicted, labelled, settings.seed, strategy),
    }

    rng = generator(settings.seed, Stream.SUBSET, len(labelled))
    unlabelled = np.setdiff1d(np.arange(data.training_points), labelled)
    candidates = rng.permutation(unlabelled)[: max(_CANDIDATES, batch)]
    picked = np.empty(0, int)
    if batch and strategy == "smallest margin":
        picked = np.argsort(predicted.confidence[candidates], kind="stable")[:batch]
    elif batch and strategy == "coreset":
        pseudo_labelled = data.full[0][candidates], predicted.classes[candidates]
        posterior = fit_posterior(model, train, settings.sigma)
        # Draws that disagree put most points in the band, so a screen would not pay.
        losses = loss_matrix(posterior, pseudo_labelled, settings.draws, settings.seed, "plain")
        picked = pick_by_coreset(losses, batch)
        disagreement = np.asarray(losses).mean(axis=1)
        outcome["selection"] = {
            "picked": len(picked),
            "pseudo_risk": float(disagreement.mean()),
            "disputed": float(np.mean(disagreement > 0)),
        }

    # The candidates are in random order, so the first of them fill the batch at random.
    filling = np.setdiff1d(np.arange(batch), picked)
    chosen = np.append(picked, filling)[:batch]
    outcome["next"] = candidates[chosen].tolist()
    return outcome


def _audit(predicted: Predictions, labelled: list[int], seed: int, strategy: str) -> list[dict]:
    """Each audit has a seed of its own, and its labels never reach the training."""
    budget = min(_AUDIT_BUDGET, len(predicted.margins) - len(labelled))
    entropy = seed, _STRATEGIES.index(strategy), len(labelled)
    audit_seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    plan = plan_audit(expit(predicted.confidence.astype(float)), budget, labelled, audit_seed)
    errors = predicted.margins[plan.indices] <= 0
    return [stratum._asdict() for stratum in plan._strata(errors)]


def rows(found: list[Found], params: Parameters) -> list[Row]:
    """A row for each round, with its audit's bound."""
    table = []
    for record, source in found:
        points = record.values["points"]
        for strategy, rounds in record.values["rounds"].items():
            for outcome in rounds:
                strata = tuple(Stratum(**stratum) for stratum in outcome["strata"])
                errors = outcome["known_errors"] + _max_errors(strata, params.delta)
                table.append(
                    {
                        **settings_columns(record.settings),
                        "points": points,
                        "strategy": strategy,
                        "labels": outcome["labels"],
                        "error": outcome["error"],
                        "test_error": outcome["test_error"],
                        "audit_labels": sum(stratum.labels for stratum in strata),
                        "bound": round_up(errors / points),
                        **_NO_SELECTION,
                        **outcome.get("selection", {}),
                        "source": source,
                    }
                )
    return table
