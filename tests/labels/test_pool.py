import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hcnb

SIZE = 3000
X = np.random.default_rng(0).normal(size=(SIZE, 8))
TRUTH = (X.sum(axis=1) + 0.2 * np.random.default_rng(1).normal(size=SIZE) > 0).astype(int)


def least_squares(indices, labels):
    return X @ np.linalg.lstsq(X[indices], np.eye(2)[labels] - 0.5)[0]


def memoriser(indices, labels):
    """Right on its own labels, and elsewhere surest where it is wrong."""
    wrong = np.arange(SIZE) % 10 == 0
    scores = np.eye(2)[TRUTH ^ wrong] * (1 + 5 * wrong[:, None] + X[:, :1] ** 2)
    scores[indices] = np.eye(2)[labels]
    return scores


class Oracle(list):
    def __call__(self, indices):
        self.extend(indices)
        return TRUTH[indices]


@pytest.mark.parametrize(
    "limits", [{"budget": 300}, {"target": 0.1}, {"budget": 700, "target": 0.09}]
)
def test_the_bound_fails_with_probability_at_most_delta(limits):
    runs = [
        hcnb.label_pool(memoriser, TRUTH.take, SIZE, delta=0.3, seed=seed, **limits)
        for seed in range(40)
    ]
    assert sum(run.bound < np.mean(run.predictions != TRUTH) for run in runs) <= 0.3 * 40


@pytest.mark.parametrize(
    "rule", ["margin", "random", lambda _, pool, count, __: pool[: count // 2]]
)
def test_a_budget_is_spent_exactly_and_each_item_asked_once(rule):
    result = hcnb.label_pool(least_squares, oracle := Oracle(), SIZE, 400, seed=0, rule=rule)
    assert result.bought.tolist() == oracle and len({*oracle}) == 400
    assert np.array_equal(result.labels[oracle], TRUTH[oracle]) and result.meets_target is None
    assert (
        np.mean(result.labels != TRUTH) <= np.mean(result.predictions != TRUTH) < result.bound < 0.2
    )


def test_the_margin_rule_buys_near_the_boundary_and_the_audit_is_never_trained_on():
    seen = []
    result = hcnb.label_pool(
        lambda *given: seen.append(given[0]) or least_squares(*given),
        TRUTH.take,
        SIZE,
        400,
        seed=0,
        audit_labels=100,
    )
    distance = abs(X.sum(axis=1))[result.bought]
    assert distance[100:300].mean() < distance[:100].mean() / 2
    assert np.array_equal(seen[-1], result.bought[:300])


def test_it_stops_at_the_target_or_the_budget_or_the_end_of_the_pool():
    easy, short, impossible = (
        hcnb.label_pool(least_squares, TRUTH.take, SIZE, budget, target, seed=0)
        for budget, target in ((2000, 0.15), (300, 0.02), (None, 0.001))
    )
    assert easy.meets_target and len(easy.bought) < 600 and "meets the target" in str(easy)
    assert not short.meets_target and len(short.bought) == 300 and short.bound < 0.2
    assert not impossible.meets_target and np.array_equal(impossible.labels, TRUTH)
    assert impossible.bound == np.mean(impossible.predictions != TRUTH)


@pytest.mark.parametrize("size, budget", [(1, 2), (2, 2), (10, 2), (10, 99)])
def test_a_tiny_pool(size, budget):
    result = hcnb.label_pool(lambda *a: least_squares(*a)[:size], TRUTH.take, size, budget, seed=0)
    assert len(result.bought) == min(size, budget)
    assert np.mean(result.predictions != TRUTH[:size]) <= result.bound <= 1


def test_audits_share_delta_and_never_a_seed(monkeypatch):
    made, start = [], hcnb.Audit.__init__
    monkeypatch.setattr(
        hcnb.Audit, "__init__", lambda *a, **k: made.append(a[4:]) or start(*a, **k)
    )
    hcnb.label_pool(memoriser, TRUTH.take, SIZE, target=0.03, seed=0)
    deltas, seeds = zip(*made, strict=True)
    assert len({*seeds}) == len(seeds) > 2 and sum(deltas) < 0.05


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("failing", ["fit", "oracle"])
def test_no_label_is_lost_to_an_exception(failure, failing, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    calls = {"fit": least_squares, "oracle": (oracle := Oracle())}

    def fail_late(*arguments):
        if len(oracle) > 130:
            raise failure
        return calls[failing](*arguments)

    with pytest.raises(failure) as caught:
        hcnb.label_pool(**calls | {failing: fail_late}, size=SIZE, budget=400, seed=0)
    assert caught.value.bought == {index: TRUTH[index] for index in oracle}
    path = re.search("path='(.*)'", caught.value.__notes__[0])[1]
    resumed = hcnb.label_pool(**calls, size=SIZE, budget=400, seed=0, path=path)
    whole = hcnb.label_pool(least_squares, TRUTH.take, SIZE, 400, seed=0)
    assert oracle == resumed.bought.tolist() == whole.bought.tolist()


def test_a_version_1_file_of_labels_opens_whole(tmp_path):
    saved = Path(__file__).parent / "labels-v1.json"  # never regenerated
    (file := tmp_path / "labels.json").write_bytes(saved.read_bytes())
    result = hcnb.label_pool(least_squares, TRUTH.take, SIZE, 20, path=file, known={9: 1})
    assert result.bought[:3].tolist() == [5, 2, 9] and result.labels[[5, 2, 9]].tolist() == [
        1,
        0,
        1,
    ]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"budget": None}, "needs a budget, a target or both"),
        ({"audit_labels": 200}, "at most 199"),
        ({"rule": "coreset"}, "'margin', 'random'"),
        ({"rule": lambda *_: [0, 0]}, "distinct unlabelled indices"),
        ({"fit": lambda *_: X[:, 0]}, r"fit returns shape \(3000,\)"),
        ({"fit": lambda *_: X * np.nan}, "NaN"),
        ({"oracle": lambda indices: TRUTH[indices] - 1}, "oracle, for item .* gives the label -1"),
        ({"oracle": lambda indices: TRUTH[indices][1:]}, "44 labels, one for each index"),
        ({"known": {SIZE: 0}}, "at most 2,999"),
    ],
)
def test_bad_input_is_named(change, message, tmp_path):
    usual = {"fit": least_squares, "oracle": TRUTH.take, "size": SIZE, "budget": 200}
    with pytest.raises(ValueError, match=message):
        hcnb.label_pool(**usual | change, path=tmp_path / "labels.json")


@pytest.mark.parametrize("limits", [{"budget": 1600}, {"target": 0.05}])
def test_interrupted_audits_go_on_and_a_finished_run_repeats_itself(limits, tmp_path):
    oracle, calls = Oracle(), []

    def flaky(indices):
        calls.append(1)
        if len(calls) % 2:
            raise KeyboardInterrupt
        return oracle(indices)

    def run(oracle, **options):
        return hcnb.label_pool(least_squares, oracle, SIZE, seed=0, **limits, **options)

    resumed, whole = None, run(TRUTH.take)
    while not resumed:
        with suppress(KeyboardInterrupt):
            resumed = run(flaky, path=tmp_path / "labels.json")
    for result in resumed, run(None, path=tmp_path / "labels.json"):
        assert (result.bound, result.bought.tolist()) == (whole.bound, whole.bought.tolist())
    assert oracle == whole.bought.tolist()


def test_an_oracles_series_is_read_by_its_index_and_one_bad_label_loses_no_other(tmp_path):
    series = pd.Series(TRUTH)
    result = hcnb.label_pool(least_squares, lambda i: series[series.index.isin(i)], SIZE, 200)
    assert np.array_equal(result.labels[result.bought], TRUTH[result.bought])
    with pytest.raises(ValueError, match="gives the label None") as caught:
        hcnb.label_pool(None, lambda i: [None, *TRUTH[i[1:]]], SIZE, 200, path=tmp_path / "f")
    assert len(caught.value.bought) == 43
