import json
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import hcnb
from tests.labels.test_strata import obvious_bound

# Written by the first release that had plans. It is never regenerated.
VERSION_1 = Path(__file__).parent / "audit-plan-v1.json"


def pool(kind, points=1500):
    rng = np.random.default_rng(1)
    skill = rng.random(points)
    wrong = rng.random(points) < 0.5 * (1 - skill) ** 6
    rankings = {
        "helpful": skill,
        "useless": rng.normal(size=points),
        "misleading": -skill,
        "hiding every error": wrong + 0.1 * skill,
        "two values": (skill > 0.5) * 1.0,
        "all tied": np.ones(points),
    }
    return rankings[kind], wrong


@pytest.mark.parametrize(
    "kind", ["helpful", "useless", "misleading", "hiding every error", "two values", "all tied"]
)
def test_coverage_by_trials(kind, remembered_bounds):
    (confidence, wrong), trials, delta = pool(kind), 600, 0.2
    failures = 0
    for seed in range(trials):
        plan = hcnb.plan_audit(confidence, 80, labelled=range(100), seed=seed)
        failures += plan.bound(wrong[plan.indices], wrong[:100].sum(), delta) < wrong.mean()
    assert 0 < failures <= binom.ppf(0.999, trials, delta)


def test_every_sample_of_a_stratum_is_equally_likely():
    """With the enumeration over strata, this gives the coverage of a plan."""
    plans = [hcnb.plan_audit(np.arange(6), 4, seed=s, design=(0.5, 0.5)) for s in range(2700)]
    samples, counts = np.unique([plan.indices for plan in plans], axis=0, return_counts=True)
    expected = [a + b for a, b in product(combinations(range(3), 2), combinations(range(3, 6), 2))]
    assert [tuple(sample) for sample in samples] == expected and (abs(counts - 300) < 60).all()


@given(st.data(), st.integers(1, 40), st.sampled_from([None, "uniform", (0.01, 0.99), (0.9, 0.1)]))
def test_any_budget_gives_distinct_fresh_points_and_a_possible_bound(data, points, design):
    def each(values):
        return np.array(data.draw(st.lists(values, min_size=points, max_size=points)))

    confidence = each(st.sampled_from([-np.inf, 0, 0.5, 1, np.inf]))
    wrong, labelled = each(st.booleans()), each(st.booleans()) & (np.arange(points) > 0)
    budget = data.draw(st.integers(1, int((~labelled).sum())))
    plan = hcnb.plan_audit(confidence, budget, labelled, seed=0, design=design)
    assert len(set(plan.indices)) == budget and not labelled[plan.indices].any()
    read = labelled | np.isin(np.arange(points), plan.indices)
    bound = plan.bound(wrong[plan.indices], wrong[labelled].sum())
    assert (wrong & read).mean() <= bound <= (wrong | ~read).mean()


def test_a_helpful_ranking_beats_uniform_sampling(remembered_bounds):
    wrong = np.arange(5000) < 150

    def mean_bound(**options):
        plans = [hcnb.plan_audit(np.arange(5000), 300, seed=s, **options) for s in range(30)]
        return np.mean([plan.bound(wrong[plan.indices]) for plan in plans])

    assert mean_bound() - 0.03 < 0.8 * (mean_bound(design="uniform") - 0.03)


def test_the_doubtful_stratum_widens_with_the_expected_error():
    def sizes(confidence, **options):
        return hcnb.plan_audit(confidence, 100, **options)._stratum_sizes

    assert sizes(np.linspace(0.99, 1, 1000)) == sizes(np.arange(1000)) == (100, 900)
    assert sizes(np.linspace(0, 1, 1000)) == sizes(range(1000), design=(0.7, 0.75)) == (700, 300)


def test_leaving_out_the_known_errors_is_refused():
    plan = hcnb.plan_audit(np.arange(100), 10, labelled=torch.arange(50))
    with pytest.raises(ValueError, match=r"50 labelled points.* pass known_errors"):
        plan.bound(torch.zeros(10))
    assert plan.bound(torch.zeros(10), 0) < plan.bound(np.zeros(10), known_errors=5)


def test_the_seed_is_fresh_unless_given():
    first, second = (hcnb.plan_audit(np.arange(1000), 50) for _ in "12")
    assert first.seed != second.seed and not np.array_equal(first.indices, second.indices)
    same = hcnb.plan_audit(torch.arange(1000.0, requires_grad=True), 50, seed=first.seed)
    assert np.array_equal(same.indices, first.indices)
    with pytest.raises(ValueError, match="read-only"):
        first.indices[0] = 1


def test_the_posteriors_risk_is_covered_through_the_pseudo_risk(remembered_bounds):
    rng, points, draws, delta = np.random.default_rng(0), 300, 60, 0.2
    flips, wrong = rng.random(points) * (np.arange(points) < 120), np.arange(points) >= 270
    risk = np.where(wrong, 1 - flips, flips).mean()  # flips and errors are disjoint: no give
    failures = alone = 0
    for seed in range(100):
        plan = hcnb.plan_audit(-flips, 60, seed=seed)
        errors, pseudo = wrong[plan.indices], rng.random((points, draws)) < flips[:, None]
        bound = plan.bound(errors, delta=delta, pseudo_losses=pseudo)
        failures, alone = failures + (bound < risk), alone + (plan.bound(errors, 0, delta) < risk)
    assert failures <= 100 * delta < alone
    halves = hcnb.risk_bounds(pseudo, 1, delta=delta / 2).direct, plan.bound(errors, 0, delta / 2)
    assert bound == pytest.approx(sum(halves))


def test_a_plan_saves_and_loads_and_is_never_overwritten(tmp_path):
    confidence, wrong = pool("helpful")
    plan, file = hcnb.plan_audit(confidence, 80, range(9)), tmp_path / "plan.json"
    text, errors = plan.to_json(file), wrong[plan.indices]
    plan.to_json(file)
    with pytest.raises(ValueError, match=r"plan\.json already holds something other"):
        hcnb.plan_audit(confidence, 80).to_json(file)
    reformatted = json.dumps(json.loads(text), indent=4, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "edited.json").write_bytes(reformatted.encode("utf-8-sig"))
    for source in (file, str(file), text, tmp_path / "edited.json"):
        again = hcnb.load(source)
        assert (again.seed, again.indices.tolist()) == (plan.seed, plan.indices.tolist())
        assert again.bound(errors, 2) == plan.bound(errors, 2)


def test_a_version_1_plan_opens_whole():
    plan = hcnb.load(VERSION_1)
    assert (plan.seed, len(plan.indices), plan._stratum_sizes) == (7, 13, (5, 47))
    unknown = obvious_bound(*plan._strata(errors := np.arange(13) < 2), 0.05)
    assert plan.bound(errors, known_errors=1) == (1 + unknown) / 55
    assert json.loads(plan.to_json())["indices"] == json.loads(VERSION_1.read_text())["indices"]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda text: text[:200], "is damaged, or is not one of"),
        (lambda text: "[1, 2]", "is damaged, or is not one of"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "version 9.*upgrade"),
        (lambda text: text.replace("[5, 47]", "[5, 40]"), "was edited or damaged"),
    ],
)
def test_a_spoilt_file_is_named(spoil, message, tmp_path):
    (tmp_path / "plan.json").write_text(spoil(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=rf"plan\.json .*{message}"):
        hcnb.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"budget": 0}, "budget=0 .* at least 1"),
        ({"budget": 10**6}, "budget=1000000 .* at most 100,000"),
        ({"budget": 9, "labelled": [0, 1]}, "budget=9 .* at most 8"),
        ({"confidence": [0.5, np.nan]}, "confidence is NaN at point 1"),
        ({"confidence": np.ones((10, 3))}, r"confidence has shape \(10, 3\)"),
        ({"confidence": []}, r"confidence has shape \(0,\)"),
        ({"confidence": ["high"] * 3}, "confidence .* numbers"),
        ({"confidence": np.broadcast_to(1.0, 10**12)}, "10,000,000 points"),
        ({"confidence": range(10**12)}, "10,000,000 points"),
        ({"labelled": [-1]}, "labelled contains -1"),
        ({"labelled": [0, 1] * 5}, "labelled repeats an index"),
        ({"labelled": [True, False]}, r"labelled has shape \(2,\)"),
        ({"labelled": 3}, r"labelled has shape \(\)"),
        ({"seed": -1}, "seed=-1"),
        ({"design": (10, 30)}, "design=10 .* between 0 and 1"),
        ({"design": "random"}, "design='random' .* 'uniform'"),
    ],
)
def test_a_bad_plan_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        hcnb.plan_audit(**{"confidence": np.arange(10), "budget": 2} | change)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"errors": 1}, r"errors has shape \(\).* 3 booleans"),
        ({"errors": np.zeros(10)}, r"errors has shape \(10,\)"),
        ({"errors": [0, 7, 1]}, "errors contains 7"),
        ({"errors": [0, np.nan, 1]}, "errors contains nan"),
        ({"errors": [0, None, 1]}, "errors has missing values"),
        ({"errors": np.ma.array([0, 0, 1], mask=[1, 0, 0])}, "errors has masked entries"),
        ({"known_errors": torch.tensor(3)}, "known_errors=3 .* at most 2"),
        ({"delta": 0}, "delta=0"),
        ({"pseudo_losses": np.zeros((3, 5))}, "one row for each of the 10 points"),
    ],
)
def test_bad_answers_are_refused(change, message):
    plan = hcnb.plan_audit(np.arange(10), 3, labelled=[0, 1])
    with pytest.raises(ValueError, match=message):
        plan.bound(**{"errors": [0, 0, 1], "known_errors": 0} | change)


def test_probabilities_that_were_rounded_above_1_are_still_read_as_probabilities():
    confidence = np.linspace(0.3, 1, 1000)
    plans = [hcnb.plan_audit(scale * confidence, 100, seed=0) for scale in (1, 1.00001, 2)]
    assert repr(plans[0]) == repr(plans[1]) != repr(plans[2])
