import json
import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import hcnb
from hcnb.labels import rounds
from hcnb.labels.plan import AuditPlan
from hcnb.labels.sequential import Sample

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
def test_the_bound_fails_with_probability_at_most_delta(limits, remembered_bounds):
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
    assert set(seen[-1]) == set(result.bought[:300])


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


def stubborn(indices, labels):
    """Wrong on a fifth of the items, its own labels included, and least sure of those."""
    wrong = np.arange(SIZE) % 5 == 0
    return np.eye(2)[TRUTH ^ wrong] * (2 - wrong[:, None] + np.tanh(X[:, :1]) / 10)


@pytest.mark.parametrize("limits", [{"budget": 1200}, {"target": 0.19, "budget": 1500}])
def test_the_errors_on_its_own_labels_count(limits):
    known = {item: TRUTH[item] for item in range(0, SIZE, 5)}  # every error, and nothing else
    result = hcnb.label_pool(stubborn, TRUTH.take, SIZE, seed=0, known=known, **limits)
    assert 0.2 <= result.bound < 0.22 and not result.meets_target
    assert result.label_bound == pytest.approx(result.bound - 0.2)
    assert np.array_equal(result.labels, TRUTH)


def test_a_sequential_audit_certifies_with_the_errors_on_its_own_labels():
    known = {item: TRUTH[item] for item in range(0, SIZE, 5)}
    result = hcnb.label_pool(stubborn, TRUTH.take, SIZE, target=0.25, seed=0, known=known)
    assert 0.2 <= result.bound <= 0.25 and len(result.bought) < 1000


def test_audits_share_delta_and_never_a_seed(monkeypatch):
    deltas, seeds = set(), []

    def watch(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: note(given[-1]) or original(*given))

    watch(Sample, "upper", deltas.add)
    watch(AuditPlan, "bound", deltas.add)
    watch(rounds, "draw_order", seeds.append)
    watch(rounds, "fixed_audit", seeds.append)
    hcnb.label_pool(memoriser, TRUTH.take, SIZE, budget=1500, target=0.03, seed=0)
    assert len(set(seeds)) == len(seeds) == len(deltas) > 2
    assert sum(deltas) == pytest.approx(0.05)


def test_a_target_for_the_delivered_labels_takes_fewer():
    results = [
        hcnb.label_pool(least_squares, TRUTH.take, SIZE, target=0.03, seed=0, target_of=about)
        for about in ("classifier", "labels")
    ]
    for result in results:
        assert result.meets_target and np.mean(result.labels != TRUTH) <= result.label_bound <= 0.03
    assert results[0].bound <= 0.03 < results[1].bound
    assert len(results[1].bought) < len(results[0].bought)


def test_the_bound_on_the_labels_fails_with_probability_at_most_delta():
    options = {"target": 0.085, "delta": 0.3, "target_of": "labels"}
    runs = [hcnb.label_pool(memoriser, TRUTH.take, SIZE, seed=s, **options) for s in range(20)]
    assert sum(run.label_bound < np.mean(run.labels != TRUTH) for run in runs) <= 0.3 * 20


def finish(pool, truth=TRUTH):
    """Answers every batch, and returns their sizes."""
    sizes = []
    while indices := pool.next():
        assert indices == sorted(indices) == pool.next()
        pool.add({index: truth[index] for index in indices})
        sizes.append(len(indices))
    return sizes


def test_a_batch_saves_round_trips():
    assert finish(hcnb.Pool(least_squares, SIZE, 2000, batch=500)) == [500, 500, 300, 700]
    assert min(finish(hcnb.Pool(least_squares, SIZE, target=0.1, batch=200, seed=0))) == 200


def test_labels_may_come_tomorrow_with_a_random_fit(tmp_path):
    def random_fit(indices, labels):
        return least_squares(indices, labels) + np.random.default_rng().normal(0, 0.2, (SIZE, 2))

    def today():
        return hcnb.Pool(random_fit, SIZE, 400, batch=80, path=tmp_path / "labels.json", ids=FILES)

    paid = []
    while indices := today().next():
        assert today().next() == indices
        with pytest.raises(ValueError, match=f"waits for {len(indices)} labels"):
            _ = today().result
        today().add({index: TRUTH[index] for index in indices})
        paid += indices
        if len(paid) == 400:
            break
    assert today().result.bought.tolist() == paid and len(set(paid)) == 400


def test_class_names_give_the_same_result_as_numbers():
    names = np.array(["cat", "dog"])
    by_number = hcnb.label_pool(least_squares, TRUTH.take, SIZE, 300, seed=0)
    by_name = hcnb.label_pool(least_squares, names[TRUTH].take, SIZE, 300, seed=0)
    assert np.array_equal(by_name.labels, names[by_number.labels])
    assert np.array_equal(by_name.predictions, names[by_number.predictions])
    from_1 = hcnb.label_pool(least_squares, (TRUTH + 1).take, SIZE, 300, seed=0, classes=[1, 2])
    assert by_name.bound == from_1.bound == by_number.bound


def test_it_draws_at_random_until_it_has_seen_two_classes():
    def needs_two(indices, labels):
        assert len(set(labels)) == 2
        return least_squares(indices, labels)

    rare = (X.sum(axis=1) > np.sort(X.sum(axis=1))[-8]).astype(int)
    result = hcnb.label_pool(needs_two, rare.take, SIZE, 2500, seed=0)
    assert not rare[result.bought[:100]].any() and len(result.bought) == 2500
    with pytest.warns(UserWarning, match="Every training label is 'ok'"):
        result = hcnb.label_pool(needs_two, lambda indices: ["ok"] * len(indices), SIZE, 300)
    assert set(result.labels) == {"ok"} and result.bound < 0.05


FILES = np.array([f"file-{n}.png" for n in range(SIZE)])
TABLE = pd.DataFrame({"item": range(SIZE), "label": TRUTH}, FILES)


@pytest.mark.parametrize(
    "oracle",
    [
        lambda indices: {index: TRUTH[index] for index in indices[::-1]},
        lambda indices: {FILES[index]: TRUTH[index] for index in indices[::-1]},
        lambda indices: TABLE[TABLE.item.isin(indices)].label[::-1],
        lambda indices: TABLE.set_index("item").loc[indices[::-1]],
        lambda indices: pd.Series(TRUTH[indices]),
        lambda indices: TRUTH[indices, None] * 1.0,
    ],
)
def test_an_oracle_is_read_by_whatever_ids_it_carries(oracle, recwarn):
    result = hcnb.label_pool(least_squares, oracle, SIZE, 200, ids=FILES)
    assert np.array_equal(result.labels[result.bought], TRUTH[result.bought]) and not recwarn


def test_an_oracles_answer_with_an_unknown_index_is_refused_and_kept():
    with pytest.raises(ValueError, match="does not name exactly the items") as caught:
        hcnb.label_pool(least_squares, lambda i: TABLE[TABLE.item.isin(i)].label, SIZE, 200)
    indices, answer = caught.value.refused
    assert answer.tolist() == TRUTH[indices].tolist()


def test_labels_that_nobody_asked_for_are_refused_unless_insisted_on():
    pool = hcnb.Pool(least_squares, SIZE, 300, seed=0)
    numbered = dict(enumerate(TRUTH[pool.next()]))
    with pytest.raises(ValueError, match=r"never handed out.*unasked=True"):
        pool.add(numbered)
    assert not pool.answers
    pool.add(dict(enumerate(TRUTH[:20])), unasked=True)
    finish(pool)
    assert set(range(20)) < set(pool.result.bought) and len(pool.result.bought) == 300


def test_the_good_part_of_a_bad_answer_is_kept():
    pool = hcnb.Pool(least_squares, SIZE, 300, seed=0)
    first, second, *others = pool.next()
    pool.add({first: 0})
    with pytest.raises(ValueError, match=f"for item {second}, gives the label 'yes'"):
        pool.add({first: 1, second: "yes"} | {index: TRUTH[index] for index in others})
    assert pool.next() == [second] and pool.answers[first] == 0
    with pytest.raises(ValueError, match=f"id {first} already has another label"):
        pool.add({first: 1, second: 0})
    assert pool.answers[second] == 0


@pytest.mark.parametrize("fit", [least_squares, lambda i, y: least_squares(i, y % 2)])
def test_a_slip_is_named_and_can_be_corrected(fit, tmp_path):
    def pool():
        return hcnb.Pool(fit, SIZE, 300, seed=0, path=tmp_path / "labels.json", ids=FILES)

    item, *others = pool().next()
    pool().add({item: 11} | {index: TRUTH[index] for index in others})
    with pytest.raises(ValueError, match=f"Item {item} has the label 11"):
        pool().next()
    pool().add({item: TRUTH[item]}, correct=True)
    finish(mended := pool())
    assert mended.result.bound == hcnb.label_pool(fit, TRUTH.take, SIZE, 300, seed=0).bound
    assert "after 1 correction" in str(mended.result)


def test_classes_from_1_and_a_slip_in_an_audit_are_named():
    pool = hcnb.Pool(least_squares, SIZE, 300)
    with pytest.raises(ValueError, match=r"has the label 2.*classes=\[1, 2\]"):
        finish(pool, TRUTH + 1)
    pool = hcnb.Pool(least_squares, SIZE, 300, rule="random")
    pool.add({index: TRUTH[index] for index in pool.next()})
    item = pool.next()[0]
    with pytest.raises(ValueError, match=f"item {item} has the label 11"):
        pool.add({item: 11})
    with pytest.raises(ValueError, match="has the label 2"):  # numbered from 1 this time
        pool.add({index: TRUTH[index] + 1 for index in pool.next()})
    assert len(pool.next()) == 105, "some of that batch was taken"


def test_a_correction_moves_the_bound_and_never_the_audited_predictions(tmp_path):
    pool = hcnb.Pool(least_squares, SIZE, 400, seed=0, path=tmp_path / "labels.json", ids=FILES)
    finish(pool)
    before = pool.result
    item = next(at for at in before.bought if before.predictions[at] == TRUTH[at])
    pool.add({item: 1 - TRUTH[item]}, correct=True)
    assert np.array_equal(pool.result.predictions, before.predictions) and not pool.next()
    assert pool.result.bound == pytest.approx(before.bound + 1 / SIZE)
    assert pool.result.label_bound == pytest.approx(before.label_bound)
    pool.skip(item, correct=True)
    assert pool.result.label_bound == pytest.approx(before.label_bound + 1 / SIZE)


def test_a_correction_reopens_a_target_that_it_undoes():
    pool = hcnb.Pool(least_squares, SIZE, target=0.1, seed=0)
    finish(pool)
    pool.add({item: 1 - TRUTH[item] for item in pool.result.bought[-60:]}, correct=True)
    assert pool.next()


@pytest.fixture
def finished(tmp_path):
    """Calls `label_pool` on a file that already holds a finished run with a budget of 400."""

    def call(fit=least_squares, oracle=TRUTH.take, **options):
        usual = {"budget": 400, "seed": 0, "path": call.path, "ids": FILES}
        return hcnb.label_pool(fit, oracle, SIZE, **usual | options)

    call.path = tmp_path / "labels.json"
    call.first = call()
    return call


def test_another_pool_is_refused(finished):
    before = finished.path.read_bytes()
    for ids in None, range(SIZE):
        with pytest.raises(ValueError, match="needs ids="):
            finished(ids=ids)
    with pytest.raises(ValueError, match="other ids, or the same in another order"):
        finished(ids=FILES[::-1])
    assert finished.path.read_bytes() == before
    assert finished(fit=None, ids=None).bound == finished.first.bound


@pytest.mark.parametrize("change", [{"fit": memoriser}, {"rule": "random"}, {"seed": 1}])
def test_a_stored_result_says_so(change, finished, recwarn):
    assert "stored result" in str(finished()) and "stored" not in str(finished.first)
    assert not recwarn
    with pytest.warns(UserWarning, match=f"began with another {next(iter(change))}"):
        assert finished(**change).bound == finished.first.bound


def test_a_changed_setting_loses_no_finished_audit(finished):
    before = finished.path.read_bytes()
    with pytest.raises(ValueError, match="leaves none of the budget"):
        finished(target=0.05)
    assert finished.path.read_bytes() == before
    finished(budget=600)
    assert finished(oracle=None).bound == finished.first.bound


def test_topping_up_says_how_much_delta_was_spent(finished):
    assert "at least 95%" in str(finished.first)
    finished(budget=600)
    sentence = str(finished(budget=800))
    assert "at least 85%" in sentence and "a delta of 0.15 in all" in sentence


def test_two_calls_on_one_file_lose_no_label(tmp_path):
    def call(oracle):
        return hcnb.label_pool(
            least_squares, oracle, SIZE, 600, seed=0, path=tmp_path / "labels", ids=FILES
        )

    def overtaken(indices):
        call(TRUTH.take)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call(overtaken)
    assert len(call(None).bought) == 600


def test_a_step_that_someone_else_took_first_is_dropped(tmp_path):
    def pool(fit):
        return hcnb.Pool(fit, SIZE, 600, seed=0, path=tmp_path / "labels", ids=FILES)

    theirs = []
    other = pool(lambda *given: -(least_squares(*given) ** 2))
    slow = pool(lambda *given: theirs.extend(other.next()) or least_squares(*given))
    slow.add({index: TRUTH[index] for index in slow.next()})
    assert slow.next() == theirs


@pytest.mark.parametrize("limits", [{"budget": 400}, {"target": 0.1}])
def test_the_file_holds_the_plan_and_not_only_its_seed(limits, tmp_path, monkeypatch):
    path = tmp_path / "labels.json"
    pool = hcnb.Pool(least_squares, SIZE, seed=0, path=path, ids=FILES, **limits)
    while not json.loads(path.read_text())["runs"][0]["audit"]:
        pool.add({index: TRUTH[index] for index in pool.next()})
    whole = hcnb.label_pool(least_squares, TRUTH.take, SIZE, seed=0, **limits)
    monkeypatch.setattr(
        np.random, "default_rng", lambda _: np.random.Generator(np.random.MT19937())
    )
    resumed = hcnb.label_pool(least_squares, TRUTH.take, SIZE, path=path, ids=FILES, **limits)
    assert resumed.bought.tolist() == whole.bought.tolist()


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
    with warnings.catch_warnings(action="ignore"):  # that the fit may be another
        resumed = hcnb.label_pool(**calls, size=SIZE, budget=400, seed=0, path=path)
    whole = hcnb.label_pool(least_squares, TRUTH.take, SIZE, 400, seed=0)
    assert oracle == resumed.bought.tolist() == whole.bought.tolist()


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
        ({"oracle": lambda indices: {indices[0]: 1}}, "oracle gives no label for item"),
        ({"oracle": lambda indices: ["a"] * 44, "classes": ["b"]}, r"one of the classes \['b'\]"),
        ({"batch": 0}, "batch=0"),
        ({"target_of": "model"}, "'classifier', 'labels'"),
        ({"known": {SIZE: 0}}, "at most 2,999"),
    ],
)
def test_bad_input_is_named(change, message, tmp_path):
    usual = {"fit": least_squares, "oracle": TRUTH.take, "size": SIZE, "budget": 200}
    with pytest.raises(ValueError, match=message):
        hcnb.label_pool(**usual | change, path=tmp_path / "labels.json", ids=FILES)


@pytest.mark.parametrize(
    "limits", [{"budget": 1600}, pytest.param({"target": 0.05}, marks=pytest.mark.slow)]
)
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
            resumed = run(flaky, path=tmp_path / "labels.json", ids=FILES)
    for result in resumed, run(None, path=tmp_path / "labels.json", ids=FILES):
        assert (result.bound, result.bought.tolist()) == (whole.bound, whole.bought.tolist())
    assert oracle == whole.bought.tolist()


def test_an_oracles_series_is_read_by_its_index_and_one_bad_label_loses_no_other(tmp_path):
    series = pd.Series(TRUTH)
    result = hcnb.label_pool(least_squares, lambda i: series[series.index.isin(i)], SIZE, 200)
    assert np.array_equal(result.labels[result.bought], TRUTH[result.bought])
    with pytest.raises(ValueError, match="gives the label None") as caught:
        hcnb.label_pool(None, lambda i: [None, *TRUTH[i[1:]]], SIZE, 200, path=tmp_path / "f")
    assert len(caught.value.bought) == 43


def test_integer_ids_are_never_guessed_to_be_indices_or_the_reverse(recwarn):
    ids = np.arange(1, SIZE + 1)
    by_id = pd.Series(TRUTH, ids)
    result = hcnb.label_pool(least_squares, lambda i: by_id[i[::-1] + 1], SIZE, 200, ids=ids)
    assert np.array_equal(result.labels[result.bought], TRUTH[result.bought]) and not recwarn
    with pytest.raises(ValueError, match="may be indices from 0, or may be the pool's ids"):
        hcnb.Pool(least_squares, SIZE, 200, ids=ids, known=by_id[:50].to_dict())


@pytest.mark.filterwarnings("ignore:.*began with another fit")
def test_a_file_with_no_ids_takes_the_first_that_it_is_given(tmp_path):
    file = tmp_path / "labels"
    with pytest.raises(ValueError, match="needs ids="):
        hcnb.Pool(least_squares, SIZE, 200, path=file)
    assert not file.exists()
    first = hcnb.Pool(None, SIZE, 200, ids=range(SIZE), path=file).next()
    assert hcnb.Pool(least_squares, SIZE, 200, ids=FILES, path=file).next() == first
    with pytest.raises(ValueError, match="the same in another order"):
        hcnb.Pool(least_squares, SIZE, 200, ids=FILES[::-1], path=file)


def test_texts_that_were_taken_for_class_names_can_be_corrected():
    pool = hcnb.Pool(least_squares, SIZE, 200)
    truth = {index: TRUTH[index] for index in pool.next()}
    with pytest.raises(ValueError, match=r"gives the label '\?'"):
        pool.add(truth | dict.fromkeys(list(truth)[:30], "?"))
    assert set(pool.answers.values()) == {0, 1}
    pool = hcnb.Pool(least_squares, SIZE, 200)
    truth = {index: TRUTH[index] for index in pool.next()}
    pool.add(dict.fromkeys(truth, "timeout"))
    with pytest.raises(ValueError, match="has the label 'timeout'"):
        pool.add(truth)
    pool.add(truth, correct=True)
    assert pool.answers == truth


def test_a_misspelt_name_in_an_audit_is_refused():
    pool = hcnb.Pool(least_squares, SIZE, 300, rule="random")
    pool.add({index: ["cold", "warm"][TRUTH[index]] for index in pool.next()})
    with pytest.raises(ValueError, match="has the label 'Warm'"):
        pool.add({pool.next()[0]: "Warm"})


def test_classes_may_mix_numbers_and_names():
    names = np.array([0, "other"], object)
    mixed = hcnb.label_pool(least_squares, names[TRUTH].take, SIZE, 300, seed=0, classes=names)
    plain = hcnb.label_pool(least_squares, TRUTH.take, SIZE, 300, seed=0)
    assert mixed.bound == plain.bound and mixed.labels.tolist() == names[plain.labels].tolist()


def test_a_pool_without_its_fit_says_when_it_needs_one():
    pool = hcnb.Pool(None, SIZE, 200)
    pool.add({index: TRUTH[index] for index in pool.next()})
    with pytest.raises(ValueError, match="fit must be a function"):
        pool.next()


def test_a_misnumbered_batch_is_refused_whole_even_if_the_classes_are_listed():
    truth = np.arange(900) % 3
    pool = hcnb.Pool(lambda *_: np.eye(3)[truth], 900, 200, classes=range(3), seed=0)
    while indices := pool.next():
        before = pool.answers
        with pytest.raises(ValueError, match="none of them was taken"):
            pool.add({index: truth[index] + 1 for index in indices})
        assert pool.answers == before
        pool.add({index: truth[index] for index in indices})
    assert pool.result.labels.tolist() == truth.tolist()
