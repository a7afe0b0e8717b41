"""Precision, recall, F1 and the false-positive rate: their bounds, and what holds together."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import hcnb
from hcnb.labels import requirements, weights
from hcnb.labels.order import Order
from hcnb.labels.requirements import ROW_TYPES, SIGNS, Group, Losses, costs_of, fraction_of

METRICS = ["precision", "recall", "f1", "fpr"]


def true_value(metric, flagged, positive):
    """By scikit-learn. It is NaN where the metric has no denominator."""
    if metric == "fpr":
        return 1 - metrics.recall_score(~positive, ~flagged, zero_division=np.nan)
    return getattr(metrics, f"{metric}_score")(positive, flagged, zero_division=np.nan)


def row_after(metric, target, flagged, mistakes, item_weights, order, count, delta):
    """The row once the first `count` items of that order are labelled."""
    order = np.array(order)
    losses = np.full(len(order), np.nan)
    losses[order[:count]] = mistakes[order[:count]]
    drawn = Order(order, item_weights[order], order[:0], weights.bets_for(None))
    group = Group("all", drawn, flagged)
    return ROW_TYPES[metric](group, metric, target, Losses(losses, []), delta, delta)


def test_the_reference_values():
    steps = np.arange(1, 1001)
    flagged = (steps % 5 == 0) & (steps <= 300) | (steps > 960)
    mistakes = np.isin(steps, [5, 55, 105, 155, 205, 255, 101, 201])
    given = flagged, mistakes, np.where(flagged, 4.0, 1.0), range(1000), 300, 0.05
    assert row_after("recall", None, *given).lower == 0.742
    assert row_after("f1", None, *given).lower == 0.814


@pytest.mark.parametrize("metric", METRICS)
def test_a_requirement_is_met_exactly_where_its_costs_are_within_what_is_allowed(metric):
    for fp, fn, rate in itertools.product(range(7), range(9), [0.13, 0.41, 0.77]):
        flagged = np.arange(16) < 7
        positive = np.r_[np.arange(7) >= fp, np.arange(9) < fn]
        numerator, denominator = fraction_of(metric, fp, fn, 7, 16)
        if rate == 0.13:
            assert numerator / denominator == pytest.approx(true_value(metric, flagged, positive))
        is_met = (numerator / denominator <= rate) == (SIGNS[metric] == "<=")
        fp_cost, fn_cost, allowed = requirements.costs_of(metric, rate, 7, 16)
        assert (fp_cost * fp + fn_cost * fn <= allowed) == is_met


def chances_of_a_wrong_verdict(metric, mistakes, item_weights, delta):
    """Over every order of six items, for targets just beyond the truth on either side."""
    flagged = np.arange(6) < 3
    mistakes = np.array(mistakes, bool)
    item_weights = np.array(item_weights, float)
    truth = true_value(metric, flagged, flagged ^ mistakes)
    easier = 1e-6 if SIGNS[metric] == "<=" else -1e-6
    chances = {"certified": 0.0, "refuted": 0.0}
    # Items of one kind are alike, so we visit each sequence of kinds once.
    kinds = list(zip(flagged, mistakes, item_weights, strict=True))

    def visit(verdict, target, drawn, chance):
        """Follow every way on from the items `drawn`, until the verdict comes."""
        left = [at for at in range(6) if at not in drawn]
        given = metric, target, flagged, mistakes, item_weights, drawn + left
        if drawn and row_after(*given, len(drawn), delta).verdict == verdict:
            chances[verdict] += chance
            return
        for kind in {kinds[at] for at in left}:
            alike = [at for at in left if kinds[at] == kind]
            share = item_weights[alike].sum() / item_weights[left].sum()
            visit(verdict, target, [*drawn, alike[0]], chance * share)

    visit("certified", truth - easier, [], 1.0)
    visit("refuted", truth + easier, [], 1.0)
    return chances


@pytest.fixture
def coarse_grid(monkeypatch):
    """Any grid is valid, and a coarse one lets a verdict come sooner. It is also far quicker."""
    monkeypatch.setattr(requirements, "_GRID", np.arange(1, 10) / 10)
    monkeypatch.setattr(requirements, "_FINE_GRID", np.empty(0))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "mistakes, item_weights",
    [([1, 0, 0, 1, 0, 0], [4, 4, 4, 1, 1, 1]), ([1, 1, 0, 1, 0, 0], [1, 1, 3, 1, 3, 3])],
)
def test_over_every_order_a_verdict_is_wrong_with_probability_at_most_delta(
    metric, mistakes, item_weights, coarse_grid
):
    chances = chances_of_a_wrong_verdict(metric, mistakes, item_weights, 0.6)
    assert 0 < max(chances.values()) <= 0.6


@pytest.mark.parametrize("cost", ["false_positive", "false_negative"])
def test_that_enumeration_catches_a_cost_that_is_too_small(cost, coarse_grid, monkeypatch):
    monkeypatch.setattr(requirements, "costs_of", lambda *a: costs_of(*a)._replace(**{cost: 0.01}))
    chances = chances_of_a_wrong_verdict("recall", [1, 1, 0, 1, 1, 0], [2, 2, 2, 1, 1, 1], 0.3)
    assert chances["certified"] > 0.3


RNG = np.random.default_rng(0)
POSITIVE = RNG.random(1500) < 0.15
SCORES = RNG.normal(size=1500) + 2.5 * POSITIVE
FLAGGED = SCORES > 1.6
CONFIDENCE = abs(SCORES - 1.6)


def audited(count, confidence=CONFIDENCE, **options):
    audit = hcnb.ClassifierAudit(FLAGGED, confidence, positive=True, **options)
    audit.add({item: POSITIVE[item] for item in audit.next(count)})
    return audit


@pytest.mark.parametrize("sign", [1, -1], ids=["honest", "reversed"])
@pytest.mark.parametrize("metric", METRICS)
def test_a_user_who_stops_at_the_best_moment_is_misled_with_probability_at_most_delta(
    metric, sign, coarse_grid
):
    """The bounds keep their best moment, so one look near the end stands for every earlier one."""
    truth = true_value(metric, FLAGGED, POSITIVE)
    target = truth - 1e-6 if metric == "fpr" else truth + 1e-6
    options = {"require": f"{metric}{SIGNS[metric]}{target:.9f}", "delta": 0.3}
    count = 150 if metric == "precision" else 700
    verdicts = [audited(count, sign * CONFIDENCE, seed=s, **options).verdict for s in range(80)]
    assert 0 < verdicts.count("certified") <= 0.3 * 80


ALL = ["error<=0.12", "precision>=0.6", "recall>=0.7", "f1>=0.65", "fpr<=0.1"]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 25))
def test_with_every_item_labelled_each_metric_is_scikit_learns(seed, size):
    rng = np.random.default_rng(seed)
    predictions, labels = rng.choice(["a", "b", "c"], (2, size))
    groups = rng.integers(2, size=size)
    known = dict(enumerate(labels[: size // 3]))
    options = {"positive": "b", "groups": groups, "known": known, "classes": ["a", "b", "c"]}
    audit = hcnb.ClassifierAudit(predictions, rng.random(size), require=ALL, **options)
    audit.add(dict(enumerate(labels)))
    for row in audit.table().itertuples():
        own = groups == row.group
        if row.metric == "error":
            expected = 1 - metrics.accuracy_score(labels[own], predictions[own])
        else:
            expected = true_value(row.metric, predictions[own] == "b", labels[own] == "b")
        assert [row.lower, row.estimate, row.upper] == pytest.approx([expected] * 3, nan_ok=True)
        margin = round(expected - row.target, 9) * (1 if SIGNS[row.metric] == ">=" else -1)
        assert row.verdict == ("certified" if margin >= 0 else "refuted")


@pytest.mark.parametrize("count", [30, 600])
def test_each_verdict_is_read_off_its_bounds(count):
    hard = ["error<=0.03", "precision>=0.9", "recall>=0.95", "f1>=0.9", "fpr<=0.02"]
    verdicts = set()
    for require in ALL, hard:
        for row in audited(count, require=require, seed=count).table().itertuples():
            sign = 1 if SIGNS[row.metric] == ">=" else -1
            worse, better = sorted([sign * row.lower, sign * row.upper])
            assert (row.verdict == "certified") == (worse >= sign * row.target)
            assert (row.verdict == "refuted") == (better < sign * row.target)
            verdicts.add(row.verdict)
    assert verdicts >= ({"open"} if count == 30 else {"certified", "refuted"})


def test_only_the_bounds_that_can_refute_share_delta():
    groups = np.arange(1500) % 3
    audit = audited(600, require=ALL, groups=groups, seed=0)
    halved = audited(600, require=ALL, groups=groups, seed=0, delta=0.05 / 15).table()
    rows = audit._now().rows
    for row, strict in zip(rows, halved.itertuples(), strict=True):
        alone = type(row)(row.group, row.metric, row.target, row.losses, 0.05, 0.05 / 15)
        assert (row.lower, row.upper) == (alone.lower, alone.upper)
        assert strict.lower <= row.lower and row.upper <= strict.upper
    assert "verdict on the 15 rows together" in audit.table().attrs["guarantee"]


def test_a_model_is_certified_only_if_every_group_meets_the_target():
    weak = np.arange(1500) < 150
    labels = np.where(weak & ~FLAGGED & (np.arange(1500) % 3 == 0), True, FLAGGED)
    verdicts = []
    for groups in None, weak:
        options = {"require": "recall>=0.7", "positive": True, "groups": groups, "seed": 0}
        audit = hcnb.ClassifierAudit(FLAGGED, CONFIDENCE, **options)
        while audit.verdict == "open":
            audit.add({item: labels[item] for item in audit.next(100)})
        verdicts.append(audit.verdict)
    assert verdicts == ["certified", "refuted"]
    assert audit.table().set_index("group").verdict[True] == "refuted"
    assert np.mean(weak[list(audit.answers)]) > 0.3  # the small group gets its share of the labels


def test_missing_labels_count_against_both_bounds():
    whole = audited(400, require=ALL, seed=0)
    gapped = hcnb.ClassifierAudit(FLAGGED, CONFIDENCE, require=ALL, positive=True, seed=0)
    items = gapped.next(400)
    gapped.add({item: POSITIVE[item] for item in items if POSITIVE[item] == FLAGGED[item]})
    full, partial = whole.table(), gapped.table()
    assert (partial.lower <= full.lower + 1e-9).all() and (partial.upper >= full.upper - 1e-9).all()


@pytest.mark.parametrize("metric", ["precision", "recall", "f1"])
def test_a_model_that_flags_nothing_is_never_certified(metric):
    options = {"require": f"{metric}>=0.01", "positive": "fraud"}
    audit = hcnb.ClassifierAudit(["ok"] * 50, range(50), **options)
    assert audit.verdict == "refuted" and "Nothing is flagged" in str(audit)
    audit.add(dict.fromkeys(range(50), "ok"))
    assert audit.verdict == "refuted" and audit.table().lower.isna().all()
    groups = ["here", "there"] * 25
    audit = hcnb.ClassifierAudit(["fraud", "ok"] * 25, range(50), groups=groups, **options)
    assert "in these groups: 'there'" in str(audit)


def test_the_forecast_covers_the_hardest_requirement():
    easy, hard = (["precision>=0.4", f"recall>={target}"] for target in (0.3, 0.72))
    forecasts = []
    taken = []
    for seed in range(8):
        audit = audited(300, require=hard, seed=seed)
        if audit.verdict == "open" and audit.labels_needed:
            forecasts.append(audit.labels_needed)
            while audit.verdict == "open":
                audit.add({item: POSITIVE[item] for item in audit.next(50)})
            taken.append(audit.labels - 300)
    assert len(taken) > 2 and 1 / 2 < np.mean(forecasts) / np.mean(taken) < 2
    assert audited(300, require=easy, seed=0).labels_needed == 0


@pytest.mark.parametrize(
    "require, message",
    [
        ("recall<=0.7", "must be texts of the forms"),
        ("accuracy>=0.9", "'error<=T'"),
        ("recall", "forms"),
        ("recall>=70", "strictly between 0 and 1"),
        (["f1>=0.5", "F1 ≥ 60%"], "f1 has two targets, 0.5 and 0.6"),
        ("recall>=0.7", "name it with positive="),
    ],
)
def test_a_bad_requirement_is_named(require, message):
    with pytest.raises(ValueError, match=message):
        hcnb.ClassifierAudit([0, 1], [1, 2], require=require)


@pytest.mark.parametrize("metric", METRICS)
def test_mistakes_that_were_known_beforehand_count(metric):
    known = {item: POSITIVE[item] for item in np.flatnonzero(FLAGGED != POSITIVE)[::2]}
    audit = audited(900, require=f"{metric}{SIGNS[metric]}0.5", known=known, seed=0)
    (row,) = audit.table().itertuples()
    truth = true_value(metric, FLAGGED, POSITIVE)
    assert truth - 0.1 < row.lower <= truth + 1e-12 and truth - 1e-12 <= row.upper < truth + 0.1
